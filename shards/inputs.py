"""What may be counted or encoded, and the limits on it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from shards.errors import TokenError
from shards.text import Json

T = TypeVar("T")

# A ten-million-token prompt is about 45 million characters.
MAX_CHARS = 1 << 28
# A JSON line or a recorded request, with its escapes and its reply.
MAX_BYTES = 1 << 29
# Far past any tool schema, and far short of where a JSON encoder overflows the stack.
MAX_DEPTH = 128
MAX_PIECES = 4096

# A key that marks a body as one of the Messages API, where the caller knows that. It may look like a chat.
MESSAGES = "tokenlane_messages"

Segment = tuple[str, bool]  # a text, and whether special tokens in it are recognized


class Control(msgspec.Struct, frozen=True):
    """A special token, by name: `Control("<|im_end|>")`."""

    name: str


class Note(msgspec.Struct, frozen=True):
    code: str
    message: str


# The codes of notes: the count is right but lacks something that was sent, or it may not be the server's.
DROPPED = "message_dropped"
ESTIMATE = "estimate"


class Noted(int):
    """A count that comes with `notes`. Each has a stable `code` and a `message`."""

    notes: tuple[Note, ...]


class Prompt(msgspec.Struct, gc=False):
    """Its length is that of its segments, each encoded alone, plus `tokens`, and at most `limit`."""

    segments: list[Segment]
    tokens: int = 0
    limit: int | None = None
    notes: tuple[Note, ...] = ()
    # Those of `tokens` whose ids are known, by the number of the segment that they come before. The rest come first.
    ids: dict[int, list[int]] = {}

    def add_ids(self, ids: list[int]) -> None:
        """They follow the segments so far."""
        self.ids.setdefault(len(self.segments), []).extend(ids)
        self.tokens += len(ids)

    def parts(self) -> Iterator[Segment | list[int]]:
        """Yield the segments and the known ids, in order."""
        for place, segment in enumerate([*self.segments, None]):
            yield from filter(None, (self.ids.get(place), segment))

    def truncate(self, length: int) -> int:
        return length if self.limit is None else min(length, self.limit)


class Request(msgspec.Struct, gc=False):
    """A body that was sent to a server, whatever other keys it has."""

    body: Mapping[str, Any]
    server: str | None = None  # count it under this server's rules, and not the counter's own


class Turn(msgspec.Struct, gc=False):
    """A chat that was made up to measure a reply. Only the model's template or code sees it."""

    body: Mapping[str, Any]


class Marked(msgspec.Struct, gc=False):
    """Counting it also hashes its tokens, as `engines.prints` defines, unless it is several prompts or is truncated."""

    item: Request
    link: tuple[int, int, bytes] | None = None


class Printed(msgspec.Struct, gc=False):
    """Counting it also gives its tokens' prints."""

    item: str | Turn
    prints: bytes = b""


class Verbatim(msgspec.Struct, gc=False):
    """What `apply_chat_template` is given. Nothing is changed, and nothing is checked."""

    messages: list[Json]
    arguments: Json


def too_large(size: int, limit: int, unit: str) -> TokenError:
    return TokenError("too_large", f"the input has {size:,} {unit}; the limit is {limit:,}")


def too_deep() -> TokenError:
    return TokenError("too_deep", f"the input is nested more than {MAX_DEPTH} levels deep")


def only_the_server(what: str) -> TokenError:
    return TokenError("not_text", f"the request has {what}, which only the server can count")


def check_depth(value: Any) -> None:
    level = [value] if isinstance(value, dict | list | tuple) else []
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list, tuple))
        ]
        if not level:
            return
    raise too_deep()


def converted(value: Any, kind: type[T], name: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise TokenError("invalid_input", f"bad {name}: {error}") from None


def checked_ids(ids: Any) -> list[int]:
    return converted(ids, list[Annotated[int, msgspec.Meta(ge=0)]], "token_ids")


def of_ids(ids: Any) -> Prompt:
    found = checked_ids(ids)
    return Prompt([], len(found), ids={0: found})


def joined_text(runs: Iterable[Any]) -> str:
    """Join adjacent byte runs, and only then decode them: a character may span two."""
    try:
        run = b"".join(runs)
        if len(run) > MAX_CHARS:
            raise too_large(len(run), MAX_CHARS, "bytes")
        return run.decode()
    except TypeError:
        raise TokenError("invalid_input", "a piece is bytes or a Control") from None
    except UnicodeDecodeError as error:
        raise TokenError("invalid_utf8", f"a run is not UTF-8 at its byte {error.start}: {error.reason}") from None


def in_groups(work: Callable[[list[Any], Any], Iterable[T]], pairs: list[tuple[Any, Any]]) -> Iterator[T]:
    """Each pair is an item and its kind. Call `work(items, kind)` once a kind, and put the results in order."""
    groups = defaultdict(list)
    for item, kind in pairs:
        groups[kind].append(item)
    results = {kind: iter([*work(items, kind)]) for kind, items in groups.items()}
    if len(results) == 1:
        return results[pairs[0][1]]
    return iter([next(results[kind]) for _, kind in pairs])
