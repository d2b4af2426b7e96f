"""Embeddings, from OpenAI's API and from Ollama's, SGLang's and Gemini's. They have a prompt and no output."""

from aggregator.streams.dialect import Dialect, Json, inner
from aggregator.streams.unread import layout
from shards.inputs import only_the_server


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
        texts = next((body[name] for name in ("input", "prompt", "text", "input_ids") if body.get(name)), None)
        if not isinstance(texts, str | list) or isinstance(texts[0], dict):
            raise only_the_server("an input that is not plain text")
        return body | {"prompt": texts}

    @staticmethod
    def owns(frame: Json) -> bool:
        first = data[0] if isinstance(data := frame.get("data"), list) and data else frame
        return isinstance(first, dict) and ("embedding" in first or "embeddings" in first)

    def add(self, time: int, frame: Json) -> None:
        reply = self._reply
        usage = inner(frame, "usage", "meta_info", "usageMetadata")
        names = ("prompt_tokens", "total_tokens", "promptTokenCount")
        tokens = next(filter(None, map(usage.get, names)), frame.get("prompt_eval_count"))
        reply.usage.take(tokens and tokens + (reply.usage.input or 0), None)
        reply.generates = False
        reply.close()
