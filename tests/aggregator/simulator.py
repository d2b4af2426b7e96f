"""A server that knows when it made each token, and streams them in any dialect."""

import json
from dataclasses import dataclass, field
from itertools import accumulate

from tests.support import MS

DIALECTS = ("chat", "completions", "ids", "responses", "messages", "gemini", "ollama", "sglang")
CHOICES = ("chat", "completions", "ids", "gemini", "sglang")  # these can have several
REASONS = ("chat", "responses", "messages", "gemini", "ollama")
WORDS = (" a", " b", " c")  # each is one token


@dataclass
class Chunk:
    ms: int
    choice: int
    kind: str  # content or reasoning
    text: str
    tokens: int


@dataclass
class Reply:
    dialect: str
    start_ms: int
    pace_ms: int
    usage: str  # none, final or running
    ending: str  # length, stop, abort, error, cut or cancel
    chunks: list[Chunk] = field(default_factory=list)
    settings: dict = field(default_factory=dict)
    made: list[int] = field(default_factory=list)  # the tokens of each choice, sent or not
    visible: int = 0  # the tokens that have text
    thoughts: int = 0
    summarized: bool = False

    @property
    def status(self):
        return {"length": "ok", "stop": "ok", "cancel": "unfinished"}.get(self.ending, "failed")


def generate(rng, start_ms):
    """Each choice makes a token every `pace_ms`, and sends those that it has after every `step` of them."""
    dialect = rng.choice(DIALECTS)
    ending = rng.choices(["length", "stop", "abort", "error", "cut", "cancel"], [8, 8, 1, 1, 1, 1])[0]
    usage = rng.choice(["none", "final", "running"] if dialect in ("chat", "completions") else ["final"])
    reply = Reply(dialect, start_ms, rng.randint(5, 40), usage, ending)
    step, count = rng.choice([1, 1, 1, 2, 5]), rng.choice([1, 1, 2, 3]) if dialect in CHOICES else 1
    thinking = rng.choice(["no", "no", "sent", "hidden", "summary"]) if dialect in REASONS and count == 1 else "no"
    thinking = "summary" if (dialect, thinking) == ("gemini", "sent") else thinking
    if (thinking, usage) == ("summary", "none") or (thinking, dialect) == ("summary", "ollama"):
        thinking = "sent"  # nothing in such a stream could show that it is a summary
    blank = (
        rng.choice(["no", "no", "tail", "middle", "held", "padding"])
        if dialect in DIALECTS[:3] + DIALECTS[-1:]
        else "no"
    )
    blank = (
        "no"
        if (blank == "held" and thinking != "no") or (blank == "padding" and dialect in ("ids", "sglang"))
        else blank
    )
    reply.settings = {"n": count} | {
        "tail": {"ignore_eos": True},
        "middle": {"ignore_eos": True},
        "held": {"stop": ["END"]},
    }.get(blank, {})
    reply.summarized = thinking == "summary"
    for choice in range(count):
        now = start_ms + rng.randint(300, 900)
        reply.thoughts = thoughts = 0 if thinking == "no" else step * rng.randint(60, 90)
        for at in range(0, thoughts, step):
            if thinking == "sent" or (thinking == "summary" and at % (step * 20) == 0):
                text = "".join(rng.choices(WORDS, k=step if thinking == "sent" else 1))
                reply.chunks.append(Chunk(now + (at + step) * reply.pace_ms, choice, "reasoning", text, step))
        now += thoughts * reply.pace_ms
        texts = ["".join(rng.choices(WORDS, k=step)) for _ in range(rng.randint(12, 30))]
        if blank == "tail":
            texts += [""] * rng.randint(1, 40)
        elif blank == "middle":
            texts[5:5] = [""] * rng.randint(1, 40)
        elif blank == "held":
            held = rng.randint(1, 4)
            texts = [""] * held + texts[: -held - 1] + ["".join(texts[-held - 1 :])]
        for at, text in enumerate(texts, 1):
            reply.chunks.append(Chunk(now + at * step * reply.pace_ms, choice, "content", text, step))
            if blank == "padding" and at < len(texts) and rng.random() < 0.3:
                reply.chunks.append(Chunk(reply.chunks[-1].ms + 1, choice, "content", "", 0))
        if blank == "padding":
            reply.chunks.append(Chunk(start_ms + 1, choice, "content", "", 0))
        reply.made.append(thoughts + step * len(texts) + (ending == "stop" and dialect not in ("ids", "sglang")))
    reply.chunks.sort(key=lambda chunk: chunk.ms)
    reply.visible = sum(len(chunk.text) // 2 for chunk in reply.chunks)
    return reply


def _sse(value):
    return f"data: {json.dumps(value)}\n\n"


def _openai(reply):
    so_far, hidden = [0] * len(reply.made), reply.thoughts * all(chunk.kind == "content" for chunk in reply.chunks)
    for chunk in reply.chunks:
        so_far[chunk.choice] += chunk.tokens + (hidden if chunk.tokens and not so_far[chunk.choice] else 0)
        key = "content" if chunk.kind == "content" else "reasoning_content"
        item = {"delta": {key: chunk.text}} if reply.dialect == "chat" else {"text": chunk.text}
        if reply.dialect == "ids":
            item = {"token_ids": [7] * chunk.tokens}
        usage = {"prompt_tokens": 1, "completion_tokens": so_far[chunk.choice]} if reply.usage == "running" else None
        yield chunk, _sse({"choices": [{"index": chunk.choice, **item}], "usage": usage})
    last = "".join(_sse({"choices": [{"index": at, "finish_reason": reply.ending}]}) for at in range(len(reply.made)))
    usage = {"prompt_tokens": 1, "completion_tokens": sum(reply.made)}
    usage["completion_tokens_details"] = {"reasoning_tokens": reply.thoughts}
    yield None, last + (_sse({"choices": [], "usage": usage}) if reply.usage != "none" else "") + "data: [DONE]\n\n"


def _responses(reply):
    reasoning = "reasoning_summary_text" if reply.summarized else "reasoning_text"
    for chunk in reply.chunks:
        kind = "output_text" if chunk.kind == "content" else reasoning
        yield chunk, _sse({"type": f"response.{kind}.delta", "delta": chunk.text})
    usage = {
        "input_tokens": 1,
        "output_tokens": reply.made[0],
        "output_tokens_details": {"reasoning_tokens": reply.thoughts},
    }
    status = {"stop": "completed", "length": "incomplete"}.get(reply.ending, "failed")
    details = {"reason": "max_output_tokens"} if reply.ending == "length" else None
    yield None, _sse({"type": f"response.{status}", "response": {"usage": usage, "incomplete_details": details}})


def _messages(reply):
    for chunk in reply.chunks:
        name = "text" if chunk.kind == "content" else "thinking"
        yield (
            chunk,
            _sse({"type": "content_block_delta", "index": 0, "delta": {"type": f"{name}_delta", name: chunk.text}}),
        )
    reason = {"stop": "end_turn", "length": "max_tokens"}.get(reply.ending, reply.ending)
    usage = {"input_tokens": 1, "output_tokens": reply.made[0]}
    yield (
        None,
        _sse({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage})
        + _sse({"type": "message_stop"}),
    )


def _gemini(reply):
    for chunk in reply.chunks:
        part = {"text": chunk.text, "thought": chunk.kind == "reasoning"}
        yield chunk, _sse({"candidates": [{"index": chunk.choice, "content": {"parts": [part]}}]})
    reason = {"stop": "STOP", "length": "MAX_TOKENS"}.get(reply.ending, "OTHER")
    usage = {
        "promptTokenCount": 1,
        "candidatesTokenCount": sum(reply.made) - reply.thoughts,
        "thoughtsTokenCount": reply.thoughts,
    }
    ends = [{"index": at, "finishReason": reason} for at in range(len(reply.made))]
    yield None, _sse({"candidates": ends, "usageMetadata": usage})


def _ollama(reply):
    for chunk in reply.chunks:
        key = "content" if chunk.kind == "content" else "thinking"
        yield chunk, json.dumps({"message": {key: chunk.text}, "done": False}) + "\n"
    yield (
        None,
        json.dumps({"message": {}, "done": True, "done_reason": reply.ending, "eval_count": reply.made[0]}) + "\n",
    )


def _sglang(reply):
    texts, tokens = [""] * len(reply.made), [0] * len(reply.made)

    def frame(at, reason=None):
        facts = {"prompt_tokens": 1, "completion_tokens": tokens[at], "finish_reason": reason}
        return _sse({"text": texts[at], "index": at, "meta_info": facts})

    for chunk in reply.chunks:
        texts[chunk.choice] += chunk.text
        tokens[chunk.choice] += chunk.tokens
        yield chunk, frame(chunk.choice)
    yield None, "".join(frame(at, {"type": reply.ending}) for at in range(len(texts))) + "data: [DONE]\n\n"


def _request(reply):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    return {
        "completions": {"prompt": "Hi", **reply.settings},
        "ids": {"token_ids": [1], "sampling_params": reply.settings},
        "responses": {"input": "Hi"},
        "gemini": {"contents": [{"parts": [{"text": "Hi"}]}], "generationConfig": {"candidateCount": len(reply.made)}},
        "sglang": {"text": "Hi", "sampling_params": reply.settings},
    }.get(reply.dialect, chat | reply.settings)


def as_record(reply, rng):
    """Return the request record of what a client would have read, with some frames cut across two reads."""
    writers = {"responses": _responses, "messages": _messages, "gemini": _gemini, "ollama": _ollama, "sglang": _sglang}
    end_ms = reply.chunks[-1].ms + reply.pace_ms
    frames = [(chunk.ms if chunk else end_ms, text) for chunk, text in writers.get(reply.dialect, _openai)(reply)]
    if reply.ending in ("error", "cut", "cancel"):
        error = {"error": {"message": "out of memory"}}
        failure = json.dumps(error) + "\n" if reply.dialect == "ollama" else _sse(error)
        frames[-1:] = [(end_ms, failure)] if reply.ending == "error" else []
    reads = []
    for before, (ms, text) in zip(accumulate([reply.start_ms, *(ms for ms, _ in frames)], max), frames, strict=False):
        cut = rng.randrange(20) if rng.random() < 0.1 else 0
        reads += [{"t_ns": time * MS, "sse": part} for time, part in ((before, text[:cut]), (ms, text[cut:])) if part]
    times = {"start_ns": reply.start_ms * MS, "end_ns": end_ms * MS}
    return {**times, "request": _request(reply), "chunks": reads, "cancelled": reply.ending == "cancel"}
