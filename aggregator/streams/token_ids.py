"""vLLM's `/inference/v1/generate`, which takes and returns token ids. Its frames are read as a completion's are."""

from typing import Any

from aggregator.streams.dialect import Dialect, Json, inner
from shards.inputs import only_the_server


class TokenIds(Dialect):
    name = "token_ids"
    paths = ("/inference/v1/generate",)

    @staticmethod
    def prompt(body: Json, answered: bool) -> Json | None:
        if not isinstance(body.get("token_ids"), list):
            return None
        if body.get("content_parts"):
            raise only_the_server("media")
        return {"prompt": body["token_ids"]}

    @staticmethod
    def token_limit(body: Json) -> Any:
        return inner(body, "sampling_params").get("max_tokens")
