"""vLLM's `/inference/v1/generate`, which takes and returns token ids. Its frames are read as a completion's are."""

from aggregator.streams.dialect import Dialect
from shards.inputs import only_the_server
from shards.text import Json


class TokenIds(Dialect):
    name = "token_ids"
    paths = ("/inference/v1/generate",)
    limit_fields = (("sampling_params", "max_tokens"),)

    @staticmethod
    def prompt(body: Json, answered: bool) -> Json | None:
        if not isinstance(body.get("token_ids"), list):
            return None
        if body.get("content_parts"):
            raise only_the_server("media")
        return {"prompt": body["token_ids"]}
