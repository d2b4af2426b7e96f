"""A reply in no API's shape: the texts of each choice with their times, and how it ended."""

import json
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import MutableSequence, Sequence
from itertools import accumulate, pairwise
from operator import lt
from typing import Any, cast

import msgspec

from aggregator.model import finish_reasons
from aggregator.model.codes import Code
from aggregator.model.record import as_text
from aggregator.model.usage import Usage
from shards.text import BAD_JSON, mend

_FEW = 200  # chunks, for which NumPy would be slower than Python
# Lists, or arrays once the scanner has added to them.
Numbers = MutableSequence[int]


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


class Channel(msgspec.Struct, gc=False):
    """A text that came in pieces, each at a time."""

    times: Numbers = []
    texts: list[str] = []  # one for each piece, unless there are `packed` sizes: then several may be joined
    packed: Numbers | None = None  # the bytes of each piece

    def add(self, time: int, text: str) -> None:
        self.times.append(time)
        self.texts.append(text)
        if self.packed is not None:
            self.packed.append(_size(text))

    def extend(self, times: list[int], texts: list[str]) -> None:
        self.times.extend(times)
        self.texts += texts
        if self.packed is not None:
            self.packed.extend(map(_size, texts))

    def add_packed(self, text: str, times: bytes, sizes: bytes) -> None:
        """Add pieces that are joined already. Each has an int64 in `times` and in `sizes`."""
        if self.packed is None:
            self.times, self.packed = array("q", self.times), array("q", self.sizes())
        cast("array[int]", self.times).frombytes(times)
        cast("array[int]", self.packed).frombytes(sizes)
        self.texts.append(text)

    def pieces(self, most: int | None = None) -> list[str]:
        if self.packed is None or (most is not None and most <= 1):  # the scanner never reads the first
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

    def time_of(self, offset: int) -> int | None:
        """Return when the character at this place of the joined text came."""
        before = _size(self.joined()[:offset])
        ends = accumulate(self.packed or map(_size, self.texts))
        return next((time for time, end in zip(self.times, ends, strict=True) if end > before), None)

    def after(self, offset: int) -> "Channel":
        """Return it without its first characters."""
        ends = list(accumulate(map(len, pieces := self.pieces())))
        if (at := bisect_right(ends, offset)) == len(ends):
            return Channel()
        return Channel(list(self.times[at:]), [pieces[at][offset - ends[at] :], *pieces[at + 1 :]])

    def sizes(self) -> Numbers:
        if self.packed is not None:
            return self.packed
        try:
            return list(map(len, self.texts if self.joined().isascii() else map(str.encode, self.texts)))
        except UnicodeEncodeError:
            return list(map(_size, self.texts))


class Call(msgspec.Struct, gc=False):
    name: Channel = msgspec.field(default_factory=Channel)
    arguments: Channel = msgspec.field(default_factory=Channel)


class Choice:
    __slots__ = (
        "calls",
        "content",
        "empty_chunks",
        "finish_ns",
        "finished",
        "ids",
        "reasoning",
        "running",
        "shown",
        "silent_tokens",
        "with_echo",
    )

    def __init__(self) -> None:
        self.content = Channel()
        self.with_echo: Channel | None = None  # the content as it came, where an echoed prompt was taken out of it
        self.reasoning = Channel()
        self.calls: dict[Any, Call] = {}
        self.silent_tokens: list[int] = []  # the times of chunks that prove a token but carry no text
        self.empty_chunks: list[int] = []  # and of those with no text that prove nothing: tokens, or padding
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

    def size(self) -> int:
        """Return the bytes of all its text."""
        return sum([_size(part.joined()) for part in (self.reasoning, *self.answers()) if part.texts])

    def has_output(self) -> bool:
        return bool(self.content.texts or self.reasoning.texts or self.calls)

    def chunks(self) -> tuple[Numbers, Numbers]:
        """Return the time and byte length of each chunk that has text. Frames with one time are one chunk."""
        if not (self.reasoning.times or self.calls):
            return merge_chunks([(self.content.times, self.content.sizes())])
        return merge_chunks([(part.times, part.sizes()) for part in (self.reasoning, *self.answers()) if part.times])


def merge_chunks(lists: Sequence[tuple[Numbers, Numbers]]) -> tuple[Numbers, Numbers]:
    """Return the distinct times in order, and the sum of the sizes at each."""
    if not lists:
        return [], []
    if len(lists) == 1 and len(lists[0][0]) < _FEW and all(map(lt, lists[0][0], lists[0][0][1:])):
        return lists[0]
    import numpy as np  # which `import tokenlane` must not load

    if len(lists) == 1 and not np.count_nonzero((times := np.asarray(lists[0][0]))[1:] <= times[:-1]):
        return lists[0]
    times, sizes = (np.concatenate([np.asarray(it, np.int64) for it in side]) for side in zip(*lists, strict=True))
    if not (times[1:] > times[:-1]).all():
        order = times.argsort(kind="stable")
        times, firsts = np.unique(times[order], return_index=True)
        sizes = np.add.reduceat(sizes[order], firsts)
    return array("q", times.tobytes()), array("q", sizes.tobytes())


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
        self.unread_ns: int | None = None  # when the first came of what could not be read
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
            self._ran = (index, tokens)
            choice.shown = tokens
        choice.running = tokens

    def add_audio(self, choice: Choice, time: int) -> None:
        """Audio has tokens that only the server can count."""
        choice.silent_tokens.append(time)
        self.has_text = False

    def fail(self, error: Any, code: Code = Code.SERVER_ERROR) -> None:
        """Keep the first error, by its message where it has one."""
        if isinstance(error, bytes):
            try:
                error = json.loads(error)
            except BAD_JSON:
                error = as_text(error)
        while isinstance(error, dict) and (inner := error.get("message") or error.get("error") or error.get("detail")):
            error = inner
        if not self.error:
            self.error = as_text(error or Code.SERVER_ERROR.message)[:2000]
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

    def begin(self) -> None:
        if self.done:
            self.problem = "the stream holds several replies, one after another; record each as a request of its own"

    def close(self) -> None:
        self.ended = self.done = True
