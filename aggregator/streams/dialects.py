"""The table of dialects, and what it says of a request."""

from typing import Any

from aggregator.model.record import as_sent
from aggregator.model.reply import whole_number
from aggregator.streams import anthropic, openai, responses
from aggregator.streams.dialect import Dialect, Json
from shards.errors import TokenError, describe
from shards.text import ANY, BAD_JSON, loads

# The first that knows a request or a frame takes it.
DIALECTS: tuple[type[Dialect], ...] = (responses.Responses, anthropic.Messages, openai.Chat)
ENDINGS = tuple(ending for dialect in DIALECTS for ending in dialect.endings)


def is_generation(path: str, body: bytes | None) -> bool:
    return any(dialect.is_sent_to(path, body) for dialect in DIALECTS)


def decode_body(request: Any) -> Json:
    if request is None:
        raise TokenError("not_kept", "the input has no prompt text")
    if type(request) is bytes:
        try:
            request = loads(request, ANY)
        except BAD_JSON as error:
            raise TokenError("invalid_input", f"the request's body is not JSON ({describe(error)})") from None
    if type(request) is not dict:
        raise TokenError("invalid_input", "the request's body is not a JSON object")
    return as_sent(request)


def token_limit(body: Json) -> int | None:
    for dialect in DIALECTS:
        if asked := dialect.token_limit(body):
            return whole_number(asked)
    return None
