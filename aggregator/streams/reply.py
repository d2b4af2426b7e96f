"""A reply in no API's shape: the texts of each choice with their times, and how it ended."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any

import msgspec

from aggregator.record import as_text
from shards.text import BAD_JSON, mend


class Channel(msgspec.Struct, gc=False):
    times: list[int] = []
    texts: list[str] = []

    def add(self, time: int, text: str) -> None:
        self.times.append(time)
        self.texts.append(text)

    def joined(self) -> str:
        return "".join(self.texts)

    def at(self, time: int) -> str:
        """Return the text that came at `time`, which is the reply's earliest."""
        count = 0
        while count < len(self.times) and self.times[count] == time:
            count += 1
        return "".join(self.texts[:count])

    def sizes(self) -> list[int]:
        try:
            return list(map(len, self.texts if self.joined().isascii() else map(str.encode, self.texts)))
        except UnicodeEncodeError:
            return [len(text.encode(errors="surrogatepass")) for text in self.texts]


class Call(msgspec.Struct, gc=False):
    name: Channel = msgspec.field(default_factory=Channel)
    arguments: Channel = msgspec.field(default_factory=Channel)


class Choice:
    __slots__ = ("calls", "content", "proofs", "reasoning")

    def __init__(self) -> None:
        self.content, self.reasoning = Channel(), Channel()
        self.calls: dict[Any, Call] = {}
        self.proofs: list[int] = []  # the times of chunks that prove a token but carry no text

    def add_call(self, time: int, key: Any, name: str | None, arguments: Any) -> bool:
        """Add a fragment to the call that `key` stands for, and tell whether it had any text."""
        if not name and arguments in (None, ""):
            return False
        call = self.calls.setdefault(key, Call())
        if name and name != call.name.joined():  # some servers repeat the name in every fragment
            call.name.add(time, name)
        if arguments not in (None, ""):
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            call.arguments.add(time, text)
        return True

    def answers(self) -> list[Channel]:
        return [self.content, *(part for call in self.calls.values() for part in (call.name, call.arguments))]

    def chunks(self) -> tuple[list[int], list[int]]:
        """Return each output chunk's time and byte length. Frames with one time are one chunk."""
        if not (self.reasoning.times or self.calls or self.proofs):
            times = self.content.times
            if len(times) < 2 or times == sorted(set(times)):
                return times, self.content.sizes()
        channels = [(channel.times, channel.sizes()) for channel in (self.reasoning, *self.answers())]
        return merge_chunks([*channels, (self.proofs, [0] * len(self.proofs))])


def merge_chunks(lists: list[tuple[list[int], list[int]]]) -> tuple[list[int], list[int]]:
    total: dict[int, int] = defaultdict(int)
    for times, sizes in lists:
        for time, size in zip(times, sizes, strict=True):
            total[time] += size
    order = sorted(total)
    return order, [total[time] for time in order]


def whole_number(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 0 <= value < 1 << 40 and value == int(value) else None


class Usage(msgspec.Struct, gc=False):
    input: int | None = None
    output: int | None = None
    reasoning: int | None = None
    cached: int | None = None

    def update(self, usage: Any) -> None:
        """Take the figures of an OpenAI usage object. Later ones replace earlier ones."""
        if not isinstance(usage, dict):
            return
        into = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        out = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
        for name, value in (
            ("input", usage.get("prompt_tokens", usage.get("input_tokens"))),
            ("output", usage.get("completion_tokens", usage.get("output_tokens"))),
            ("reasoning", (out if isinstance(out, dict) else usage).get("reasoning_tokens")),
            ("cached", into.get("cached_tokens") if isinstance(into, dict) else None),
        ):
            if (number := whole_number(value)) is not None:
                setattr(self, name, number)


class Reply:
    __slots__ = ("choices", "ended", "error", "finish_reason", "has_text", "problem", "streamed", "usage")

    def __init__(self) -> None:
        self.choices: defaultdict[int, Choice] = defaultdict(Choice)
        self.usage = Usage()
        self.finish_reason: str | None = None
        self.error: str | None = None
        self.problem: str | None = None  # why its text cannot be trusted to be whole
        self.ended = False  # the stream said that it was over
        self.streamed = True
        self.has_text = True

    def fail(self, error: Any) -> None:
        """Keep the first error, by its message where it has one."""
        if isinstance(error, bytes):
            try:
                error = json.loads(error)
            except BAD_JSON:
                error = as_text(error)
        while isinstance(error, dict) and (inner := error.get("message") or error.get("error")):
            error = inner
        self.error = self.error or as_text(error or "the server sent an error")[:2000]

    def finish(self, reason: str) -> None:
        self.finish_reason, self.ended = mend(reason), True
        if reason == "error":
            self.fail("the server's finish reason is 'error'")
