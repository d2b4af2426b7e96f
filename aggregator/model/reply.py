"""A reply in no API's shape: the texts of each choice with their times, and how it ended."""

import json
from collections import defaultdict
from itertools import accumulate, chain
from operator import lt, sub
from typing import Any

import msgspec

from aggregator.model.record import as_text
from aggregator.model.row import SERVER_ERROR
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
    __slots__ = ("calls", "content", "finished", "proofs", "reasoning")

    def __init__(self) -> None:
        self.content, self.reasoning = Channel(), Channel()
        self.calls: dict[Any, Call] = {}
        self.proofs: list[int] = []  # the times of chunks that prove a token but carry no text
        self.finished = False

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

    def has_output(self) -> bool:
        return bool(self.content.texts or self.reasoning.texts or self.calls)

    def chunks(self) -> tuple[list[int], list[int]]:
        """Return each output chunk's time and byte length. Frames with one time are one chunk."""
        channels = [(part.times, part.sizes()) for part in (self.reasoning, *self.answers()) if part.times]
        return merge_chunks([(self.proofs, [0] * len(self.proofs)), *channels] if self.proofs else channels)


def merge_chunks(lists: list[tuple[list[int], list[int]]]) -> tuple[list[int], list[int]]:
    """Return the distinct times in order, and the sum of the sizes at each."""
    if len(lists) == 1:
        times, sizes = lists[0]
    else:
        times, sizes = [], []
        for more_times, more_sizes in lists:
            times += more_times
            sizes += more_sizes
    if all(map(lt, times, times[1:])):
        return times, sizes
    if times != (ordered := sorted(times)):
        times, sizes = ordered, list(map(sizes.__getitem__, sorted(range(len(times)), key=times.__getitem__)))
    totals = dict(zip(times, accumulate(sizes), strict=True))  # each time keeps its last running total
    return list(totals), list(map(sub, totals.values(), chain((0,), totals.values())))


def text_of(holder: dict[str, Any], name: str) -> str:
    """Return a field that is text or absent."""
    if not isinstance(text := holder.get(name), str | None):
        raise TypeError(f"its {name} is not text")
    return text or ""


def whole_number(value: Any) -> int | None:
    if type(value) is str and value.isdecimal() and len(value) < 13:  # as protobuf's JSON has 64-bit numbers
        value = int(value)
    return int(value) if type(value) in (int, float) and 0 <= value < 1 << 40 and value == int(value) else None


class Usage(msgspec.Struct, gc=False):
    input: int | None = None
    output: int | None = None
    reasoning: int | None = None
    cached: int | None = None

    def update(self, usage: Any) -> None:
        """Take the figures of a usage object of any known API. Later ones replace earlier ones."""
        if not isinstance(usage, dict):
            return
        into = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        out = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
        into, out = into if isinstance(into, dict) else usage, out if isinstance(out, dict) else usage
        prompt = usage.get("prompt_tokens")
        if prompt is None and (prompt := whole_number(usage.get("input_tokens"))) is not None:
            # Anthropic's `input_tokens` is only the part of the prompt that met no cache.
            prompt += sum(whole_number(usage.get(f"cache_{use}_input_tokens")) or 0 for use in ("read", "creation"))
        for name, value in (
            ("input", prompt),
            ("output", usage.get("completion_tokens", usage.get("output_tokens"))),
            ("reasoning", out.get("reasoning_tokens", out.get("thinking_tokens"))),
            ("cached", into.get("cached_tokens", usage.get("cache_read_input_tokens"))),
        ):
            if (number := whole_number(value)) is not None:
                setattr(self, name, number)


class Reply:
    def __init__(self) -> None:
        self.choices: defaultdict[int, Choice] = defaultdict(Choice)
        self.usage = Usage()
        self.finish_reason: str | None = None
        self.error: str | None = None
        self.error_code: str | None = None
        self.problem: str | None = None  # why its text cannot be trusted to be whole
        self.ended = False  # the stream gave a finish reason, or is done
        self.done = False  # the stream's closing frame came
        # When a summary of hidden reasoning began. It is output to wait for, but none of the model's tokens.
        self.summary_ns: int | None = None
        self.streamed = True
        self.has_text = True

    def add_audio(self, choice: Choice, time: int) -> None:
        """Audio has tokens that only the server can count."""
        choice.proofs.append(time)
        self.has_text = False

    def fail(self, error: Any, code: str = SERVER_ERROR) -> None:
        """Keep the first error, by its message where it has one."""
        if isinstance(error, bytes):
            try:
                error = json.loads(error)
            except BAD_JSON:
                error = as_text(error)
        while isinstance(error, dict) and (inner := error.get("message") or error.get("error") or error.get("detail")):
            error = inner
        if not self.error:
            self.error, self.error_code = as_text(error or "the server sent an error")[:2000], code

    def finish(self, reason: str) -> None:
        self.finish_reason, self.ended = mend(reason), True
        if reason == "error":
            self.fail("the server's finish reason is 'error'")

    def close(self) -> None:
        self.ended = self.done = True
