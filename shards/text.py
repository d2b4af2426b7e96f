"""JSON and strings that servers send or accept, and msgspec refuses: lone surrogates, and a byte order mark."""

import json
import os
from collections import deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

import msgspec

Json = dict[str, Any]  # a JSON object
T = TypeVar("T")

ANY: msgspec.json.Decoder[Any] = msgspec.json.Decoder()
# What `loads` raises for bad bytes, bad syntax, a wrong type and runaway nesting.
BAD_JSON = (ValueError, msgspec.DecodeError, RecursionError)


def mend(text: str) -> str:
    """Join surrogate pairs, and turn each lone surrogate into U+FFFD."""
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def loads(data: bytes | memoryview | str, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        return decoder.decode(data)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeEncodeError):
        text = data if isinstance(data, str) else str(data, "utf-8")
        value = json.loads(text.removeprefix("\ufeff"))
        result: T = msgspec.convert(value, decoder.type, strict=decoder.strict)
        return result


def _plain(value: Any) -> Any:
    """Clients hand over their own message objects, which are pydantic models."""
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(exclude_none=True)
    if hasattr(value, "tolist"):
        return value.tolist()
    match value:
        case Mapping():
            return dict(value)
        case SimpleNamespace():
            return vars(value)
        case deque():
            return list(value)
        case os.PathLike():
            return os.fspath(value)
    raise TypeError(f"{type(value).__name__} is not JSON")


def dumps(value: Any, plain: Callable[[Any], Any] = _plain) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=plain)
    except UnicodeEncodeError:
        return json.dumps(value, default=plain).encode()
