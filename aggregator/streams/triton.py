"""Triton's `generate` and `generate_stream`, with the tensor names of its vLLM and TensorRT-LLM backends."""

from typing import Any

from aggregator.model.reply import text_of
from aggregator.streams.dialect import Dialect, Json, inner
from aggregator.streams.unread import layout


class Triton(Dialect):
    name = "triton"
    paths = ("/generate_stream",)
    fields = layout("text_output model_name")
    has_ending = False

    @staticmethod
    def prompt(body: Json, answered: bool) -> Json | None:
        return {"prompt": body["text_input"]} if "text_input" in body else None

    @staticmethod
    def token_limit(body: Json) -> Any:
        return inner(body, "parameters").get("max_tokens")

    @staticmethod
    def owns(frame: Json) -> bool:
        return "text_output" in frame

    def add(self, time: int, frame: Json) -> None:
        choice = self._reply.choices[0]
        text = text_of(frame, "text_output")
        # Both backends may begin with the prompt, unless they are told not to.
        excluded = (self._body | inner(self._body, "parameters")).get("exclude_input_in_output")
        if not (choice.has_output() or excluded):
            text = text.removeprefix(text_of(self._body, "text_input"))
        if text:
            choice.content.add(time, text)
        else:
            choice.empty_chunks.append(time)
        reason = text_of(frame, "finish_reason")
        if reason not in ("", "None"):  # vLLM's backend sends Python's None as text
            choice.finished = True
            choice.finish_ns = time
            self._reply.finish(reason)
