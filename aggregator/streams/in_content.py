"""What a reply's content holds that is not its answer: the prompt, echoed, and reasoning between tags."""

import re

from aggregator.model.reply import Choice, Reply
from aggregator.model.usage import whole_number
from aggregator.streams.dialect import Json

_OPEN, _CLOSE = "<think>", "</think>"
_OPENS = re.compile(rf"\s*{_OPEN}")
_BLANK = re.compile(r"\s*")
_BOS_CHARS = 32  # a server may echo the text of its beginning-of-sequence token too


def remove_echo(reply: Reply, body: Json) -> None:
    prompt, messages = body.get("prompt"), body.get("messages")
    if isinstance(messages, list) and messages and isinstance(last := messages[-1], dict):
        prompt = last.get("content") if last.get("role") == "assistant" else ""
    prompts = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
    for index, choice in reply.choices.items():
        sent = prompts[index // (whole_number(body.get("n")) or 1) % len(prompts)]
        if not isinstance(sent, str):
            reply.has_text &= bool(choice.ids)  # where the text of those ids ends is not known
        elif sent and (at := choice.content.joined().find(sent, 0, len(sent) + _BOS_CHARS)) >= 0:
            choice.content = choice.content.after(at + len(sent))


def thought(content: str) -> tuple[str, int] | None:
    """Return the reasoning that a content begins with, and where its answer starts.

    Some templates put the opening tag in the prompt, so the closing one is enough.
    """
    if (first := content.find("<")) < 0:  # one character is found far faster than a tag
        return None
    opening, close = _OPENS.match(content), content.find(_CLOSE, first)
    if not opening and (close < 0 or _OPEN in content[:close]):
        return None
    start = opening.end() if opening else 0
    return (content[start:], len(content)) if close < 0 else (content[start:close], close + len(_CLOSE))


def answer_ns(choice: Choice, content: str, start: int | None) -> int | None:
    """Return when the answer began. `start` is its place after any reasoning, and white space there is not yet it."""
    times = [part.times[0] for part in choice.answers()[1:] if part.times] if choice.calls else []
    if start is None:
        times += choice.content.times[:1]
    elif (blank := _BLANK.match(content, start)) and (time := choice.content.time_of(blank.end())) is not None:
        times.append(time)
    return min(times, default=None)
