"""What a reply's content holds that is not its answer: the prompt, text sent before, and reasoning between tags."""

import re

from aggregator.model.reply import FEWEST_STEPS, Channel, Choice, Reply
from aggregator.streams.dialect import choices_of_a_prompt, prompts_in
from shards.text import Json

_OPEN = "<think>"
_CLOSE = "</think>"
# What models put around their reasoning.
_TAGS = {
    _OPEN: _CLOSE,
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel|>analysis<|message|>": "<|end|>",
}
_OPENS = re.compile(rf"\s*({'|'.join(map(re.escape, _TAGS))})")
_NOT_BLANK = re.compile(r"\S")
_BOS_CHARS = 32  # a server may echo the text of its beginning-of-sequence token too


def remove_echo(reply: Reply, body: Json) -> None:
    prompt = body.get("prompt")
    match body.get("messages"):
        case [*_, {"role": "assistant"} as last]:
            prompt = last.get("content")
        case [*_, {}]:
            return
    prompts = prompts_in(prompt)
    for index, choice in reply.choices.items():
        sent = prompts[index // choices_of_a_prompt(body) % len(prompts)]
        if not isinstance(sent, str):
            reply.has_text &= bool(choice.ids)  # where the text of those ids ends is not known
            continue
        at = choice.content.joined().find(sent, 0, len(sent) + _BOS_CHARS)
        if sent and at >= 0:
            choice.with_echo = choice.content
            choice.content = choice.content.after(at + len(sent))


def _ends_with_a_copy(channel: Channel) -> bool:
    """Words that a model says over and over may come so by chance."""
    if len(channel.times) <= FEWEST_STEPS:
        return False
    joined = channel.joined()
    said = joined[: len(joined) // 2]
    if joined != said + said:
        return False
    return channel.pieces()[-1] == said and joined.find(said, 1) == len(said)


def only_new(channel: Channel, server_tokens: int | None) -> Channel:
    """Leave out text that was sent again: all of it in a last piece, or all so far in each piece."""
    texts = channel.texts
    if len(texts) < 2 or channel.so_far:
        return channel
    if _ends_with_a_copy(channel):
        return Channel(list(channel.times[:-1]), channel.pieces()[:-1])
    if not texts[1].startswith(texts[0]) or channel.sizes()[-1] <= channel.sizes()[0] or not channel.is_cumulative():
        return channel
    # One word over and over, in chunks that grow, looks the same. Then the server's count has all of them.
    joined = channel.joined()
    copies = len(joined) // len(texts[0])
    if joined != texts[0] * copies or (server_tokens or 0) < copies:
        channel.keep_only_new()
    return channel


def thought(content: str) -> tuple[str, int] | None:
    """Return the reasoning that a content begins with, and where its answer starts.

    Some templates put `<think>` in the prompt, so its closing tag is enough.
    """
    if opening := _OPENS.match(content):
        start = opening.end()
        closing = _TAGS[opening[1]]
        stop = content.find(closing, start)
        return (content[start:], len(content)) if stop < 0 else (content[start:stop], stop + len(closing))
    if "<" not in content:  # which is found many times as fast as a tag
        return None
    reasoning, closing, _ = content.partition(_CLOSE)
    if not closing or _OPEN in reasoning:
        return None
    return reasoning, len(reasoning + closing)


def answer_ns(choice: Choice, content: str, start: int | None) -> int | None:
    """Return when the answer began. `start` is its place after any reasoning, and white space there is not yet it."""
    times = [part.times[0] for part in choice.call_parts() if part.times] if choice.calls else []
    if start is None:
        times += choice.content.times[:1]
    elif answer := _NOT_BLANK.search(content, start):
        times.append(choice.content.time_of(answer.start()))
    return min(times, default=None)
