"""The shapes of frames that carry only text for one channel. `repeats.py` takes runs of them at once.

Each shape is a type that refuses any frame to which the general path would do more than append the text. A run starts
only after the general path has read a frame like its own, so whatever such a frame sets is set already.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec

from aggregator.streams import account
from aggregator.streams.unread import is_about_output
from shards.text import Json

_Text = Annotated[str, msgspec.Meta(min_length=1)]
_NoText = Literal[""] | None
_Nothing = _NoText | bool | int | float | tuple[()]
_Count = Annotated[int, msgspec.Meta(ge=1, lt=1 << 40)]


class Shape(msgspec.Struct, frozen=True):
    decode: Callable[[bytes], Any]
    text: Callable[[Any], str]  # of what `decode` gives
    channel: str
    has_usage: bool = False


class _Usage(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    prompt_tokens: _Count
    completion_tokens: _Count
    total_tokens: Any = None


def _struct(required: Json, optional: Json, closed: bool = False) -> Any:
    """`closed` refuses any other field."""
    rest = [(name, kind, None) for name, kind in optional.items() if name not in required]
    return msgspec.defstruct("Plain", [*required.items(), *rest], gc=False, forbid_unknown_fields=closed)


def _without_text(names: tuple[str, ...]) -> Json:
    return {name: Any if is_about_output(name) else _Nothing for name in names if name.isidentifier()}


@lru_cache(256)
def chat(field: str, has_usage: bool, in_choice: tuple[str, ...], in_delta: tuple[str, ...]) -> Shape:
    """`in_choice` and `in_delta` name the fields of the frame before. A frame with any other may hold more text."""
    delta = _without_text(in_delta)
    delta |= dict.fromkeys(("content", "reasoning", "reasoning_content", "reasoning_text", "refusal"), _NoText)
    delta |= dict.fromkeys(("tool_calls", "reasoning_details", "executed_tools"), tuple[()] | None)
    delta |= {"function_call": None, "audio": None}
    if field == "reasoning_content":
        delta["reasoning"] = str | None  # the same text under its other name
    choice = _without_text(in_choice)
    choice |= {"index": Literal[0] | None, "finish_reason": _NoText, "text": _NoText}
    choice |= dict.fromkeys(("delta", "message", "token_ids", "usage", "error", "native_finish_reason"))
    envelope: Json = dict.fromkeys(("usage", "error", "x_groq", "base_resp", *sorted(account.FIELDS)))
    envelope["modality"] = Literal["text"] | None
    carrier = {"text": _Text} if field == "text" else {"delta": _struct({field: _Text}, delta, closed=True)}
    required: Json = {"choices": tuple[_struct(carrier, choice, closed=True)]}  # type: ignore[misc]
    if has_usage:
        required["usage"] = _Usage
    text = attrgetter(field if field == "text" else f"delta.{field}")
    decode = msgspec.json.Decoder(_struct(required, envelope)).decode
    channel = "reasoning" if field.startswith("reasoning") else "content"
    return Shape(decode, lambda frame: text(frame.choices[0]), channel, has_usage)


@cache
def event(kind: str, field: str | None, channel: str) -> Shape:
    delta = _struct({"type": Literal[f"{field}_delta"], field: _Text}, {}, closed=True) if field else _Text
    frame = _struct(
        {"type": Literal[kind], "delta": delta}, dict.fromkeys(("choices", "error", *sorted(account.FIELDS)))
    )
    return Shape(msgspec.json.Decoder(frame).decode, attrgetter(f"delta.{field}" if field else "delta"), channel)
