"""A reply in no API's shape: the texts of each choice with their times, and how it ended."""

import json
from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate, chain
from operator import lt, sub
from typing import Any

import msgspec

from aggregator.model.record import as_text
from aggregator.model.row import SERVER_ERROR
from aggregator.model.usage import Usage
from shards.text import BAD_JSON, mend

# Finish reasons which say that the server gave up. Those of a content filter end a reply, as a stop string does.
_BROKEN_OFF = frozenset(
    {"error", "abort", "aborted", "cancelled", "canceled", "timeout", "insufficient_system_resource", "network_error"}
    | {"malformed_function_call", "unexpected_tool_call", "other"}  # Gemini's
)
# Those which say that it reached the token limit, so that no end-of-sequence token was generated.
AT_LIMIT = ("length", "max_tokens", "max_output_tokens", "MAX_TOKENS", "model_length")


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
        return "".join(self.texts[: self.count_at(time)])

    def count_at(self, time: int) -> int:
        count = 0
        while count < len(self.times) and self.times[count] == time:
            count += 1
        return count

    def time_of(self, offset: int) -> int | None:
        """Return when the character at this place of the joined text came."""
        at = bisect_right(list(accumulate(map(len, self.texts))), offset)
        return self.times[at] if at < len(self.times) else None

    def after(self, offset: int) -> "Channel":
        """Return it without its first characters."""
        ends = list(accumulate(map(len, self.texts)))
        if (at := bisect_right(ends, offset)) == len(ends):
            return Channel()
        return Channel(self.times[at:], [self.texts[at][offset - ends[at] :], *self.texts[at + 1 :]])

    def sizes(self) -> list[int]:
        try:
            return list(map(len, self.texts if self.joined().isascii() else map(str.encode, self.texts)))
        except UnicodeEncodeError:
            return [len(text.encode(errors="surrogatepass")) for text in self.texts]


class Call(msgspec.Struct, gc=False):
    name: Channel = msgspec.field(default_factory=Channel)
    arguments: Channel = msgspec.field(default_factory=Channel)


class Choice:
    __slots__ = (
        "calls",
        "content",
        "empties",
        "finish_ns",
        "finished",
        "ids",
        "proofs",
        "reasoning",
        "running",
        "shown",
    )

    def __init__(self) -> None:
        self.content, self.reasoning = Channel(), Channel()
        self.calls: dict[Any, Call] = {}
        self.proofs: list[int] = []  # the times of chunks that prove a token but carry no text
        self.empties: list[int] = []  # and of those with no text that prove nothing: tokens, or padding
        self.ids: dict[int, int] = {}  # how many token ids came at each time
        self.running: int | None = None  # the output tokens in the latest usage that came with this choice alone
        self.shown: int | None = None  # and in the latest that came with one of its output chunks
        self.finished = False
        self.finish_ns: int | None = None

    def add_ids(self, time: int, count: int) -> None:
        self.ids[time] = self.ids.get(time, 0) + count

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
        """Return the time and byte length of each chunk that has text. Frames with one time are one chunk."""
        return merge_chunks([(part.times, part.sizes()) for part in (self.reasoning, *self.answers()) if part.times])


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
        self.generates = True  # False for a reply that has no output by nature, such as embeddings
        self.summarized = False  # its reasoning is known to be only a summary
        self.api: str | None = None  # the name of the dialect that it came in
        self.foreign: str | None = None  # how the first frame that no dialect knows begins
        self.by_choice = False  # its running usage is for each choice, and no total has come
        self._ran = 0, 0  # the latest choice to bring output with a usage, and that count

    def run_to(self, index: int, tokens: int, carried: bool) -> None:
        """Note a usage that came with one choice. A running total would grow with each choice's output."""
        choice = self.choices[index]
        if carried:
            self.by_choice |= index != self._ran[0] and tokens <= self._ran[1]
            self._ran, choice.shown = (index, tokens), tokens
        choice.running = tokens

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
        if reason.lower() in _BROKEN_OFF:
            self.fail(f"the server's finish reason is {reason!r}")

    def begin(self) -> None:
        if self.done:
            self.problem = "the stream holds several replies, one after another; record each as a request of its own"

    def close(self) -> None:
        self.ended = self.done = True
