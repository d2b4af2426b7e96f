"""A request as it happened, before any parsing. The recorder and every reader make these."""

from typing import Annotated, Any

import msgspec

from shards.errors import describe
from shards.text import Json, dumps, mend

TIME_LIMIT = 1 << 62  # so that any difference of two times fits a 64-bit column
Time = Annotated[int, msgspec.Meta(gt=-TIME_LIMIT, lt=TIME_LIMIT)]
Status = Annotated[int, msgspec.Meta(ge=0, le=999)]


class Folded(msgspec.Struct, array_like=True, gc=False):
    """Raw reads, as `wire.Fold` keeps them."""

    reads: bytes  # their times and sizes
    frames: bytes  # their bytes
    size: int  # of those, unfolded


class Outline(msgspec.Struct, omit_defaults=True, kw_only=True, gc=False):
    """What a tool's file says of a reply whose stream it did not keep. These times replace those of the parts."""

    times: list[Time] = []  # of each output chunk, unless a caveat says that they are just the first and the last
    answer_ns: Time | None = None  # of the first chunk that is not reasoning
    caveats: list[str] = []  # of `model.codes`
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
    folded: Folded | None = None  # the raw bytes and their times, once they are no longer among the parts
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


def as_sent(body: Json) -> Json:
    """Return the body that a client sends for these keyword arguments."""
    extra = body.get("extra_body")
    if isinstance(extra, dict):
        return {key: value for key, value in (body | extra).items() if key != "extra_body"}
    return body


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


def elapsed_ms(since_ns: Any, until_ns: Any) -> Any:
    """TTFT, E2E and every other latency. Times are integers, since a float loses a Unix time's last digits."""
    return (until_ns - since_ns) / 1e6
