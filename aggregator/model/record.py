"""A request as it happened, before any parsing. The recorder and every reader make these."""

import io
import sys
from array import array
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from aggregator.model import credentials, echoes
from aggregator.model.reads import Packed
from shards.errors import describe
from shards.text import dumps, mend

# Any difference of two still fits a 64-bit column.
Time = Annotated[int, msgspec.Meta(gt=-(1 << 62), lt=1 << 62)]
Status = Annotated[int, msgspec.Meta(ge=0, le=999)]
# Runners pass their client's keyword arguments as the body. These are the types of "not given" in openai and anthropic.
_NOT_GIVEN = frozenset({"NotGiven", "Omit"})


class Outline(msgspec.Struct, omit_defaults=True, kw_only=True, gc=False):
    """What a tool's file says of a reply whose stream it did not keep. These times replace those of the parts."""

    times: list[Time] = []  # of each output chunk, unless a caveat says that they are just the first and the last
    answer_ns: Time | None = None  # of the first chunk that is not reasoning
    caveats: list[str] = []  # codes of `model.caveats`
    window_ns: Time | None = None
    partial: bool = False  # the parts may lack reasoning and tool calls
    # The tool's own counts.
    isl: int | None = None
    osl: int | None = None
    reasoning: int | None = None
    first_tokens: int | None = None  # in the first chunk
    likely_osl: int | None = None  # from its chunks, where the file's length is more than they can have held


def clearly_more(count: float, than: float) -> bool:
    """Compare two lengths of one reply. The margin is for text that encodes shorter than it was generated."""
    return count > than * 1.1 + 2


class Record(msgspec.Struct, omit_defaults=True, kw_only=True, gc=False):
    start_ns: Time = 0
    end_ns: Time = 0
    id: str | None = None
    request: Any = None  # the body, as JSON bytes or decoded
    # What arrived, and when: raw bytes, a piece of content, or {"content", "reasoning", "tool_calls"}.
    # `parts` is None where the reply was not kept.
    times: list[Time] = []
    parts: list[Any] | None = None
    reads: Packed | None = None  # in place of both, for a long stream of raw bytes
    response: bytes | None = None  # a reply that was not streamed, as JSON
    usage: bytes | None = None  # JSON
    status: Status | None = None
    finish_reason: str | None = None
    error: str | None = None
    cancelled: bool = False
    gave_up: bool = False  # with `cancelled`: the client stopped waiting, and nobody said that this was on purpose
    scheduled_ns: Time | None = None
    late_ns: int = 0  # how long the proxy that recorded it was behind its own clock meanwhile
    tags: dict[str, str] = {}
    outline: Outline | None = None
    summary: str | None = None  # on the first request of a run in a tool's file: see `tool_summary`
    problem: str | None = None  # why its content was not kept
    unreadable: str | None = None  # set alone: this stands for input that is no request, and says why


def as_json(value: Any) -> bytes:
    """Capture a value that may be JSON already."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    return mend(value).encode() if isinstance(value, str) else dumps(value)


def as_sent(body: dict[str, Any]) -> dict[str, Any]:
    """Return the body that a client sends for these keyword arguments."""
    if isinstance(extra := body.get("extra_body"), dict):
        return {key: value for key, value in (body | extra).items() if key != "extra_body"}
    return body


def body_json(body: Any) -> bytes:
    if not isinstance(body, dict | Mapping):
        return as_json(body)
    try:
        return dumps(sent := as_sent(dict(body)))
    except TypeError:
        if isinstance(shape := sent.get("response_format"), type) and (openai := sys.modules.get("openai")):
            schema = openai.pydantic_function_tool(shape)["function"]["parameters"]  # as its `parse` sends it
            described = {"schema": schema, "name": shape.__name__, "strict": True}
            sent["response_format"] = {"type": "json_schema", "json_schema": described}
        return dumps({key: _given(value) for key, value in sent.items() if _is_sent(key, value)})


def is_given(value: Any) -> bool:
    return value is not None and type(value).__name__ not in _NOT_GIVEN


def _given(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _given(item) for key, item in value.items() if type(item).__name__ not in _NOT_GIVEN}
    return list(map(_given, value)) if isinstance(value, list | tuple) else value


def _is_sent(key: str, value: Any) -> bool:
    """What is not JSON, such as a timeout, is for the client itself, unless it is part of the prompt."""
    try:
        return type(value).__name__ not in _NOT_GIVEN and (
            key in credentials.PROMPT_FIELDS or bool(dumps(_given(value)))
        )
    except TypeError:
        return False


def as_text(value: Any) -> str:
    """Return an id, a tag's value or an error as text: a string as it is, anything else as its JSON."""
    try:
        if isinstance(value, str):
            return mend(str.__str__(value))
        if isinstance(value, BaseException):
            return mend(describe(value))
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return dumps(value, str).decode() if isinstance(value, bool | dict | list) else mend(str(value))
    except Exception:
        return f"<{type(value).__name__}>"


def as_tags(tags: Mapping[Any, Any] | None) -> dict[str, str]:
    given = ((as_text(key), as_text(value)) for key, value in dict(tags or {}).items() if value is not None)
    return {name: credentials.from_tag(name, value) for name, value in given}


def remove_credentials(record: Record, secrets: list[str]) -> None:
    """From all that came back, and cut long errors short. `secrets` were sent with the body, which is clean."""
    body, refused = record.request if type(record.request) is bytes else b"", (record.status or 0) >= 400
    record.error = record.error and echoes.from_text(record.error, secrets)
    if record.response:
        record.response, _ = echoes.from_reply(record.response, [], secrets, body, refused)
    if packed := record.reads:
        data, sizes = echoes.from_reply(bytes(packed.data), array("I", packed.sizes), secrets, body, refused)
        record.reads = Packed(packed.steps, array("I", sizes).tobytes(), memoryview(data))
    elif record.parts and (reads := [part for part in record.parts if type(part) is bytes]):
        data, sizes = echoes.from_reply(b"".join(reads), list(map(len, reads)), secrets, body, refused)
        cleaned = map(io.BytesIO(data).read, sizes)
        record.parts = [next(cleaned) if type(part) is bytes else part for part in record.parts]
