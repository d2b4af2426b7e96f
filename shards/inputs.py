"""What may be counted or encoded, and the limits on it."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Annotated, Any

import msgspec

from shards.errors import TokenError
from shards.text import Json

# A ten-million-token prompt is about 45 million characters.
MAX_CHARS = 1 << 28
# A JSON line or a recorded request, with its escapes and its reply.
MAX_BYTES = 1 << 29
# Far past any tool schema, and far short of where a JSON encoder overflows the stack.
MAX_DEPTH = 128
MAX_PIECES = 4096

# A key that marks a body as one of the Messages API, where the caller knows that. It may look like a chat.
MESSAGES = "tokenlane_messages"

_IDS = list[Annotated[int, msgspec.Meta(ge=0)]]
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
    ids: dict[int, list[int]] | None = None

    def add_ids(self, ids: list[int]) -> None:
        """They follow the segments so far."""
        self.ids = self.ids or {}
        self.ids.setdefault(len(self.segments), []).extend(ids)
        self.tokens += len(ids)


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


def converted(value: Any, kind: Any, name: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise TokenError("invalid_input", f"bad {name}: {error}") from None


def checked_ids(ids: Any) -> list[int]:
    found: list[int] = converted(ids, _IDS, "token_ids")
    return found


def of_ids(ids: Any) -> Prompt:
    found = checked_ids(ids)
    return Prompt([], len(found), ids={0: found})


def join_runs(pieces: Iterable[bytes | Control]) -> list[str | Control]:
    """Join adjacent byte runs, and only then decode them: a character may span two."""
    pieces = list(pieces)
    if len(pieces) > MAX_PIECES:
        raise TokenError("too_many_pieces", f"{len(pieces):,} pieces; the limit is {MAX_PIECES:,}")
    joined: list[str | Control] = []
    for is_control, members in groupby(pieces, lambda piece: isinstance(piece, Control)):
        group: list[Any] = list(members)
        if is_control:
            joined += group
            continue
        try:
            run = b"".join(group)
            if len(run) > MAX_CHARS:
                raise too_large(len(run), MAX_CHARS, "bytes")
            joined.append(run.decode())
        except TypeError:
            raise TokenError("invalid_input", "a piece is bytes or a Control") from None
        except UnicodeDecodeError as error:
            raise TokenError("invalid_utf8", f"a run is not UTF-8 at its byte {error.start}: {error.reason}") from None
    return joined
