"""The table of dialects, and what it says of a request."""

from typing import Any

from aggregator.model.record import as_sent
from aggregator.model.usage import whole_number
from aggregator.streams import (
    anthropic,
    embeddings,
    gemini,
    llama_cpp,
    ollama,
    openai,
    responses,
    sglang,
    tgi,
    token_ids,
    triton,
)
from aggregator.streams.dialect import Dialect, Json
from shards.errors import TokenError, describe
from shards.inputs import Request
from shards.text import ANY, BAD_JSON, loads

# The first that knows a request or a frame takes it.
DIALECTS: tuple[type[Dialect], ...] = (
    responses.Responses,
    anthropic.Messages,
    gemini.Gemini,
    embeddings.Embeddings,
    ollama.Ollama,
    sglang.Generate,
    tgi.Tgi,
    llama_cpp.Completion,
    triton.Triton,
    token_ids.TokenIds,
    openai.Chat,
)
_CONVERTING = [(it.name, it.prompt) for it in DIALECTS if it.prompt is not Dialect.prompt]
_LIMITS = [it.token_limit for it in reversed(DIALECTS) if it.token_limit is not Dialect.token_limit]  # commonest first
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


def prompt(body: Json, api: str | None) -> Request:
    """`api` names the dialect of the reply, since some APIs' requests look alike."""
    for name, convert in _CONVERTING:
        if (converted := convert(body, api == name)) is not None:
            return Request(converted)
    return Request(body)


def token_limit(body: Json) -> int | None:
    for limit in _LIMITS:
        if asked := limit(body):
            return whole_number(asked)
    return None
