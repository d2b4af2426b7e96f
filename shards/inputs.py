"""What may be counted or encoded, and the limits on it."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

import msgspec

from shards.errors import TokenError

# A ten-million-token prompt is about 45 million characters.
MAX_CHARS = 1 << 28
# A JSON line or a recorded request, with its escapes and its reply.
MAX_BYTES = 1 << 29
# Far past any tool schema, and far short of where a JSON encoder overflows the stack.
MAX_DEPTH = 128
MAX_PIECES = 4096

Segment = tuple[str, bool]  # a text, and whether special tokens in it are recognized


class Control(msgspec.Struct, frozen=True):
    """A special token, by name: `Control("<|im_end|>")`."""

    name: str


def too_large(size: int, limit: int, unit: str) -> TokenError:
    return TokenError("too_large", f"the input has {size:,} {unit}; the limit is {limit:,}")


def too_deep() -> TokenError:
    return TokenError("too_deep", f"the input is nested more than {MAX_DEPTH} levels deep")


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


def field(item: Mapping[str, Any], name: str, kind: Any) -> Any:
    try:
        return msgspec.convert(item[name], kind)
    except msgspec.ValidationError as error:
        raise TokenError("invalid_input", f"bad {name}: {error}") from None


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
