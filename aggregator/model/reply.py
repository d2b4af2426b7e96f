"""A reply in no API's shape: the texts of each choice with their times, and how it ended."""

import json
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import MutableSequence, Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import lt
from typing import Any, cast

import msgspec

from aggregator.model import finish_reasons
from aggregator.model.codes import Code
from aggregator.model.record import as_text
from aggregator.model.usage import Usage
from shards.text import BAD_JSON, Json, mend

# Lists, or arrays once a run of frames has been added to them.
Numbers = MutableSequence[int]
FEWEST_STEPS = 3  # of a text that grows; "a" and then "an" may be two tokens
# Cumulative pieces take memory by the square of their number, so past about this many characters they are cut at once.
_CUMULATIVE_CHARS = 1 << 21


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


class Channel(msgspec.Struct, gc=False):
    """A text that came in pieces, each at a time."""

    times: Numbers = []
    texts: list[str] = []  # one for each piece, unless there are `packed` sizes: then several may be joined
    packed: Numbers | None = None  # the bytes of each piece
    so_far: str | None = None  # once pieces are long: the last as it came if they are cumulative, or else empty

    def add(self, time: int, text: str | None) -> None:
        """An empty text is no piece."""
        if text and self.so_far:
            whole = text
            text = "" if self.so_far.startswith(whole) else whole.removeprefix(self.so_far)
            self.so_far = whole
        if not text:
            return
        self.times.append(time)
        self.texts.append(text)
        if self.packed is not None:
            self.packed.append(_size(text))
        if self.so_far is None and len(text) * len(self.times) > _CUMULATIVE_CHARS:
            self.so_far = ""
            if self.is_cumulative():
                self.keep_only_new()
                self.so_far = text

    def is_cumulative(self) -> bool:
        """Tell whether each piece has all the text so far."""
        pieces = self.pieces()
        if not all(later.startswith(earlier) for earlier, later in pairwise(pieces)):
            return False
        steps = len(set(pieces))
        return steps >= FEWEST_STEPS and 2 * steps > len(pieces)

    def keep_only_new(self) -> None:
        """Its pieces are cumulative."""
        new = Channel(so_far="")
        for time, (earlier, later) in zip(self.times, pairwise(["", *self.pieces()]), strict=True):
            new.add(time, later[len(earlier) :])
        self.times = new.times
        self.texts = new.texts
        self.packed = None

    def add_packed(self, text: str, times: bytes, sizes: bytes) -> None:
        """Add pieces that are joined already. Each has an int64 in `times` and in `sizes`."""
        if self.packed is None:
            self.times = array("q", self.times)
            self.packed = array("q", self.sizes())
        cast("array[int]", self.times).frombytes(times)
        cast("array[int]", self.packed).frombytes(sizes)
        self.texts.append(text)

    def pieces(self, most: int | None = None) -> list[str]:
        if self.packed is None or most in (0, 1):  # the first is never part of a run
            return self.texts[:most]
        data = self.joined().encode(errors="surrogatepass")
        ends = accumulate(self.packed[:most], initial=0)
        return [data[start:stop].decode(errors="surrogatepass") for start, stop in pairwise(ends)]

    def joined(self) -> str:
        return "".join(self.texts)

    def at(self, time: int) -> str:
        """Return the text that came at `time`, which is the reply's earliest."""
        return "".join(self.pieces(self.count_at(time)))

    def count_at(self, time: int) -> int:
        count = 0
        while count < len(self.times) and self.times[count] == time:
            count += 1
        return count

    def time_of(self, offset: int) -> int:
        """Return when the character at this place of the joined text came."""
        before = _size(self.joined()[:offset])
        return self.times[bisect_right(list(accumulate(self.sizes())), before)]

    def after(self, offset: int) -> "Channel":
        """Return it without its first characters."""
        rest = Channel()
        for time, piece in zip(self.times, self.pieces(), strict=True):
            rest.add(time, piece[offset:])
            offset = max(offset - len(piece), 0)
        return rest

    def sizes(self) -> Numbers:
        return self.packed or list(map(len if all(map(str.isascii, self.texts)) else _size, self.texts))


class Call(msgspec.Struct, gc=False):
    name: Channel = msgspec.field(default_factory=Channel)
    arguments: Channel = msgspec.field(default_factory=Channel)
    id: Any = None

    def texts(self) -> tuple[str, str]:
        return self.name.joined(), self.arguments.joined()


class Choice(msgspec.Struct, eq=False, gc=False):
    content: Channel = msgspec.field(default_factory=Channel)
    with_echo: Channel | None = None  # the content as it came, where an echoed prompt was taken out of it
    reasoning: Channel = msgspec.field(default_factory=Channel)
    calls: dict[Any, Call] = {}
    silent_tokens: list[int] = []  # the times of chunks that prove a token but carry no text
    empty_chunks: list[int] = []  # and of those with no text that prove nothing: tokens, or padding
    ids: dict[int, int] = msgspec.field(default_factory=partial(defaultdict, int))  # how many came at each time
    running: int | None = None  # the output tokens in the latest usage that came with this choice alone
    shown: int | None = None  # and in the latest that came with one of its output chunks
    finish_ns: int | None = None  # None while it goes on

    def add_call(self, time: int, key: Any, name: str | None, arguments: Any, id: Any = None) -> bool:
        """Add a fragment to the call that `key` stands for, and tell whether it had any text."""
        if not isinstance(arguments, str | None):
            arguments = json.dumps(arguments, ensure_ascii=False)
        if not (name or arguments):
            return False
        call = self.calls.setdefault(key, Call())
        call.id = call.id or id
        if name != call.name.joined():  # some servers repeat the name in every fragment
            call.name.add(time, name)
        call.arguments.add(time, arguments)
        return True

    def channels(self) -> list[Channel]:
        """Return those that have text."""
        return [part for part in (self.reasoning, self.content, *self.call_parts()) if part.texts]

    def call_parts(self) -> list[Channel]:
        return [part for call in self.calls.values() for part in (call.name, call.arguments)] if self.calls else []

    def size(self) -> int:
        """Return the bytes of all its text."""
        return sum(map(_size, map(Channel.joined, self.channels())))

    def has_output(self) -> bool:
        return bool(self.content.texts or self.reasoning.texts or self.calls)

    def chunks(self) -> tuple[Numbers, Numbers]:
        """Return the time and byte length of each chunk that has text. Frames with one time are one chunk."""
        return merge_chunks([(part.times, part.sizes()) for part in self.channels()])


def _is_rising(times: Numbers) -> bool:
    if type(times) is list:
        return all(map(lt, times, times[1:]))
    import numpy as np  # which `import tokenlane` must not load

    found = np.asarray(times)
    return not np.count_nonzero(found[1:] <= found[:-1])


def merge_chunks(lists: Sequence[tuple[Numbers, Numbers]]) -> tuple[Numbers, Numbers]:
    """Return the distinct times in order, and the sum of the sizes at each."""
    if len(lists) == 1 and _is_rising(lists[0][0]):
        return lists[0]
    import numpy as np

    times = array("q")
    sizes = array("q")
    for each_times, each_sizes in lists:
        times.extend(each_times)
        sizes.extend(each_sizes)
    if _is_rising(times):
        return times, sizes
    order = np.argsort(times, kind="stable")
    distinct, starts = np.unique(np.asarray(times)[order], return_index=True)
    sums = np.add.reduceat(np.asarray(sizes)[order], starts)
    return array("q", distinct.tobytes()), array("q", sums.tobytes())


def text_of(holder: Json, name: str) -> str:
    """Return a field that is text or absent."""
    text = holder.get(name)
    if not isinstance(text, str | None):
        raise TypeError(f"its {name} is not text")
    return text or ""


def under(value: Any, *keys: str) -> Any:
    """Return what nested objects have under these keys, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


class Account(msgspec.Struct, gc=False):
    """What the server says of a request, beside its usage."""

    id: str | None = None
    model: str | None = None
    queue_ms: float | None = None
    prefill_ms: float | None = None
    drafted: int | None = None  # speculative tokens
    accepted: int | None = None


class Reply(msgspec.Struct, gc=False):
    choices: defaultdict[int, Choice] = msgspec.field(default_factory=partial(defaultdict, Choice))
    usage: Usage = msgspec.field(default_factory=Usage)
    account: Account = msgspec.field(default_factory=Account)
    finish_reason: str | None = None
    error: str | None = None
    error_code: str | None = None
    problem: str | None = None  # why its text cannot be trusted to be whole
    unread_ns: int | None = None  # when the first came of what could not be read
    ended: bool = False  # the stream gave a finish reason, or is done
    done: bool = False  # the stream's closing frame came
    # When a summary of hidden reasoning began. It is output to wait for, but none of the model's tokens.
    summary_ns: int | None = None
    streamed: bool = True
    has_text: bool = True
    generates: bool = True  # False for a reply that has no output by nature, such as embeddings
    summarized: bool = False  # its reasoning is known to be only a summary
    api: str | None = None  # the name of the dialect that it came in
    foreign: str | None = None  # how the first frame that no dialect knows begins
    by_choice: bool = False  # its running usage is for each choice, and no total has come
    _last_count: tuple[int, int] = 0, 0  # the latest choice to bring output with a usage, and that count

    def has_output(self) -> bool:
        return any(choice.has_output() for choice in self.choices.values())

    def run_to(self, index: int, tokens: int, carried: bool) -> None:
        """Note a usage that came with one choice. A running total would grow with each choice's output."""
        choice = self.choices[index]
        if carried:
            last_index, last_tokens = self._last_count
            self.by_choice |= index != last_index and tokens <= last_tokens
            self._last_count = index, tokens
            choice.shown = tokens
        choice.running = tokens

    def add_audio(self, choice: Choice, time: int) -> None:
        """Audio has tokens that only the server can count."""
        choice.silent_tokens.append(time)
        self.has_text = False

    def fail(self, error: Any = None, code: Code = Code.SERVER_ERROR) -> None:
        """Keep the first error, by its message where it has one."""
        if isinstance(error, bytes):
            try:
                error = json.loads(error)
            except BAD_JSON:
                error = as_text(error)
        while inner := under(error, "message") or under(error, "error") or under(error, "detail"):
            error = inner
        if not self.error:
            self.error = as_text(error or code.message)[:2000]
            self.error_code = code

    def cannot_read(self, time: int, why: str) -> None:
        if self.unread_ns is None:
            self.unread_ns = time
            self.problem = why

    def finish(self, reason: str) -> None:
        self.finish_reason = mend(reason)
        self.ended = True
        if finish_reasons.is_broken_off(reason):
            self.fail(f"the server's finish reason is {reason!r}")

    def finish_choice(self, choice: Choice, time: int, reason: str | None) -> None:
        """Without a reason, the choice goes on."""
        if reason:
            choice.finish_ns = time
            self.finish(reason)

    def begin(self) -> None:
        if self.done:
            self.problem = "the stream holds several replies, one after another; record each as a request of its own"

    def close(self) -> None:
        self.ended = self.done = True
