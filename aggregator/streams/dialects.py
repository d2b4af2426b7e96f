"""The table of dialects, and what it says of a request."""

from typing import Any

from aggregator.model.record import as_sent
from aggregator.model.reply import under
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
from aggregator.streams.dialect import Dialect
from shards.errors import TokenError, describe
from shards.inputs import Request
from shards.text import ANY, BAD_JSON, Json, loads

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
_CONVERTING = [dialect for dialect in DIALECTS if dialect.prompt is not Dialect.prompt]
_LIMIT_FIELDS = [keys for dialect in reversed(DIALECTS) for keys in dialect.limit_fields]  # the commonest first
ENDINGS = tuple(ending for dialect in DIALECTS for ending in dialect.endings)


def is_generation(path: str, body: bytes | None) -> bool:
    """Tell whether a POST is of a known API. `body` is None where the client streams or compresses it."""
    marks = [mark for dialect in DIALECTS if path.endswith(dialect.paths) for mark in dialect.body_marks]
    return any(body is None or mark in body for mark in marks)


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
    for dialect in _CONVERTING:
        if converted := dialect.prompt(body, api == dialect.name):
            return Request(converted)
    return Request(body)


def token_limit(body: Json) -> int | None:
    for keys in _LIMIT_FIELDS:
        if asked := keys[0] in body and under(body, *keys):
            return whole_number(asked)
    return None
