"""Do ahead of a test what clients put off until their first reply, where it would pass for the server's time."""

import functools
import gc
from contextlib import suppress
from importlib import import_module
from pkgutil import resolve_name

from shards.text import Json

_MESSAGE = {"type": "message_start", "message": {"content": [{}], "usage": {}}}
# These build a validator for a kind of event when they first meet one, which is between two reads.
_EVENTS: dict[str, Json] = {
    "anthropic": {"types:RawMessageStreamEvent": _MESSAGE, "types.beta:BetaRawMessageStreamEvent": _MESSAGE},
    "openai": {
        "types.chat:ChatCompletionChunk": {"choices": [{"delta": {}}], "usage": {}},
        "types.responses:ResponseStreamEvent": {"type": "response.created", "response": {"output": [{}]}},
    },
}


@functools.cache
def warm_up(package: str) -> None:
    """It uses private names. Where a release lacks one, the first request is only as slow as it would have been."""
    if package in ("httpx", "httpx2"):
        with suppress(ImportError):
            import_module("anyio._backends._asyncio")  # for its first asynchronous connection
    if package not in _EVENTS:
        return
    for name, event in _EVENTS[package].items():
        with suppress(Exception):
            import_module(f"{package}.resources")
            kind = resolve_name(f"{package}.{name}")
            import_module(f"{package}._models").construct_type(type_=kind, value=event)
    gc.collect()  # so many new classes make a full collection due, which takes a third of a second
