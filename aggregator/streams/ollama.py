"""Ollama's own API: `/api/chat` and `/api/generate`, whose streams are lines of JSON."""

from typing import Any

from aggregator.model.reply import text_of
from aggregator.streams.dialect import Dialect, Json, inner
from aggregator.streams.unread import layout
from shards.inputs import only_the_server


class Ollama(Dialect):
    name = "ollama"
    paths = ("/api/chat", "/api/generate")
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
        for holder in [body, *(messages if isinstance(messages, list) else ())]:
            for name in ("images", "context", "template", "suffix") if isinstance(holder, dict) else ():
                if holder.get(name):
                    raise only_the_server(f"Ollama's `{name}`")
        if messages is None:
            if body.get("raw") or "prompt" not in body:
                return {"prompt": body.get("prompt")}
            system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
            messages = [*system, {"role": "user", "content": body["prompt"]}]
        chat = {"messages": messages, "tools": body.get("tools")}
        if isinstance(think := body.get("think"), bool):
            return chat | {"chat_template_kwargs": {"enable_thinking": think}}
        return chat | {"reasoning_effort": think}

    @staticmethod
    def token_limit(body: Json) -> Any:
        return inner(body, "options").get("num_predict")

    @staticmethod
    def owns(frame: Json) -> bool:
        return isinstance(frame.get("done"), bool) and ("message" in frame or "response" in frame)

    def add(self, time: int, frame: Json) -> None:
        reply = self._reply
        choice = self._reply.choices[0]
        message = inner(frame, "message")
        thinking = text_of(message, "thinking") or text_of(frame, "thinking")
        content = text_of(message, "content") or text_of(frame, "response")
        for channel, text in ((choice.reasoning, thinking), (choice.content, content)):
            if text:
                channel.add(time, text)
        for call in message.get("tool_calls") or ():
            choice.add_call(
                time, len(choice.calls), text_of(call["function"], "name"), call["function"].get("arguments")
            )
        if frame["done"]:
            cached = frame.get("prompt_eval_cached_count")
            reply.usage.take(frame.get("prompt_eval_count"), frame.get("eval_count"), None, cached)
            choice.finished = True
            choice.finish_ns = time
            reply.finish(text_of(frame, "done_reason") or "stop")
            reply.close()
        elif not (thinking or content or message.get("tool_calls")):
            choice.empty_chunks.append(time)
