"""Embeddings, from OpenAI's API and from Ollama's, SGLang's and Gemini's. They have a prompt and no output."""

from aggregator.model.usage import inner
from aggregator.streams.dialect import Dialect
from aggregator.streams.unread import layout
from shards.inputs import only_the_server
from shards.text import Json


class Embeddings(Dialect):
    name = "embeddings"
    paths = ("/embeddings", "/api/embed", ":embedContent", ":batchEmbedContents")
    fields = layout("*")

    @staticmethod
    def prompt(body: Json, answered: bool) -> Json | None:
        """Its `input` is plain text, unlike that of a Responses request."""
        if not (answered or "encoding_format" in body):
            return None
        if "messages" in body:
            return {"add_generation_prompt": False, **body}
        texts = body.get("input") or body.get("prompt") or body.get("text") or body.get("input_ids") or None
        if not isinstance(texts, str | list) or isinstance(texts[0], dict):
            raise only_the_server("an input that is not plain text")
        return body | {"prompt": texts}

    @staticmethod
    def owns(frame: Json) -> bool:
        data = frame.get("data")
        first = data[0] if isinstance(data, list) and data else frame
        return isinstance(first, dict) and ("embedding" in first or "embeddings" in first)

    def add(self, time: int, frame: Json) -> None:
        reply = self.reply
        usage = inner(frame, "usage", "meta_info", "usageMetadata")
        tokens = usage.get("prompt_tokens") or usage.get("total_tokens") or usage.get("promptTokenCount")
        if tokens := tokens or frame.get("prompt_eval_count"):
            reply.usage.take(tokens + (reply.usage.input or 0), None)
        reply.generates = False
        reply.close()
