"""Ollama's own API: `/api/chat` and `/api/generate`, whose streams are lines of JSON."""

from itertools import product

from aggregator.model.reply import text_of, under
from aggregator.model.usage import inner
from aggregator.streams.dialect import Dialect
from aggregator.streams.unread import layout
from shards.inputs import only_the_server
from shards.text import Json


class Ollama(Dialect):
    name = "ollama"
    paths = ("/api/chat", "/api/generate")
    limit_fields = (("options", "num_predict"),)
    fields = layout(
        "error response thinking remote_host",
        message=layout("content thinking", tool_calls=layout(function=layout("name arguments"))),
    )

    @staticmethod
    def prompt(body: Json, answered: bool) -> Json | None:
        """Unlike a completion's, the prompt of `/api/generate` goes through the model's template."""
        if not answered:
            return None
        messages = body.get("messages")
        holders = [body, *messages] if isinstance(messages, list) else [body]
        for holder, name in product(holders, ("images", "context", "template", "suffix")):
            if under(holder, name):
                raise only_the_server(f"Ollama's `{name}`")
        if messages is None:
            if body.get("raw") or "prompt" not in body:
                return {"prompt": body.get("prompt")}
            messages = [{"role": "user", "content": body["prompt"]}]
            if system := body.get("system"):
                messages.insert(0, {"role": "system", "content": system})
        chat = {"messages": messages, "tools": body.get("tools")}
        think = body.get("think")
        if isinstance(think, bool):
            return chat | {"chat_template_kwargs": {"enable_thinking": think}}
        return chat | {"reasoning_effort": think}

    @staticmethod
    def owns(frame: Json) -> bool:
        return isinstance(frame.get("done"), bool) and ("message" in frame or "response" in frame)

    def add(self, time: int, frame: Json) -> None:
        reply = self.reply
        choice = reply.choices[0]
        message = inner(frame, "message")
        thinking = text_of(message, "thinking") or text_of(frame, "thinking")
        content = text_of(message, "content") or text_of(frame, "response")
        choice.reasoning.add(time, thinking)
        choice.content.add(time, content)
        for call in message.get("tool_calls") or ():
            function = call["function"]
            choice.add_call(time, len(choice.calls), text_of(function, "name"), function.get("arguments"))
        if frame["done"]:
            cached = frame.get("prompt_eval_cached_count")
            reply.usage.take(frame.get("prompt_eval_count"), frame.get("eval_count"), None, cached)
            reply.finish_choice(choice, time, text_of(frame, "done_reason") or "stop")
            reply.close()
        elif not (thinking or content or message.get("tool_calls")):
            choice.empty_chunks.append(time)
