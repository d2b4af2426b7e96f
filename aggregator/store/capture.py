"""Turn the values that a runner or a file gives into those that a record may keep."""

import sys
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from aggregator.model.record import Folded, Record, as_sent, as_text
from aggregator.model.wire import BLOCK, Fold, Wire
from aggregator.store import credentials, echoes
from shards.chat.messages import is_plain
from shards.text import dumps, mend

# Runners pass their client's keyword arguments as the body. These are the types of "not given" in openai and anthropic.
_NOT_GIVEN = frozenset({"NotGiven", "Omit"})


def as_json(value: Any) -> bytes:
    """Capture a value that may be JSON already."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    return mend(value).encode() if isinstance(value, str) else dumps(value)


def body_json(body: Any) -> bytes:
    if not isinstance(body, dict | Mapping):
        return as_json(body)
    sent = as_sent(dict(body))
    try:
        return dumps(sent)
    except TypeError:
        shape = sent.get("response_format")
        openai = sys.modules.get("openai")
        if openai and isinstance(shape, type):
            schema = openai.pydantic_function_tool(shape)["function"]["parameters"]  # as its `parse` sends it
            described = {"schema": schema, "name": shape.__name__, "strict": True}
            sent["response_format"] = {"type": "json_schema", "json_schema": described}
        # What is not JSON, such as a timeout, is for the client itself, unless it is part of the prompt.
        return dumps(
            {key: value for key, value in _given(sent).items() if key in credentials.PROMPT_FIELDS or _is_json(value)}
        )


def beside_messages(body: Any) -> bytes | None:
    """Return the JSON of a plain chat's other fields. Only they can hold what is not kept."""
    messages = body.get("messages") if type(body) is dict else None
    if type(messages) is not list or not is_plain(messages):
        return None
    return body_json(body | {"messages": []})


def is_given(value: Any) -> bool:
    return value is not None and type(value).__name__ not in _NOT_GIVEN


def _given(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _given(item) for key, item in value.items() if type(item).__name__ not in _NOT_GIVEN}
    return list(map(_given, value)) if isinstance(value, list | tuple) else value


def _is_json(value: Any) -> bool:
    try:
        return bool(dumps(value))
    except TypeError:
        return False


def as_tags(tags: Mapping[Any, Any] | None) -> dict[str, str]:
    given = ((as_text(key), as_text(value)) for key, value in dict(tags or {}).items() if value is not None)
    return {name: credentials.from_tag(name, value) for name, value in given}


def remove_credentials(record: Record, secrets: list[str]) -> None:
    """From all that came back, and cut long errors short. `secrets` were sent with the body, which is clean.

    Its raw reads are folded already.
    """
    body = record.request if type(record.request) is bytes else b""
    clean = partial(echoes.from_reply, secrets=secrets, body=body, refused=(record.status or 0) >= 400)
    record.error = record.error and echoes.from_text(record.error, secrets)
    record.response = record.response and clean(record.response, [])[0]
    if record.folded and any(clean(data, [])[0] != data for data in _blocks(Wire(record.folded))):
        wire = Wire(record.folded)
        folding = Fold()
        for data in _blocks(wire):
            times, sizes = wire.reads(wire.at - len(data))
            kept, ends = clean(data, list(accumulate(sizes)))
            folding._feed_all(times, [kept[start:end] for start, end in pairwise([0, *ends])])
        record.folded = Folded(*folding._folded())


def _blocks(wire: Wire) -> Iterator[bytes]:
    """A stream comes a few events at a time, and any other reply whole."""
    data = wire.read(BLOCK)
    if not echoes.is_stream(data):
        data += wire.read(wire.left)
    while data:
        yield data
        data = wire.read(BLOCK)
