"""Triton's `generate` and `generate_stream`, with the tensor names of its vLLM and TensorRT-LLM backends."""

from aggregator.model.reply import text_of
from aggregator.model.usage import inner
from aggregator.streams.dialect import Dialect
from aggregator.streams.unread import layout
from shards.text import Json


class Triton(Dialect):
    name = "triton"
    paths = ("/generate_stream",)
    limit_fields = (("parameters", "max_tokens"),)
    fields = layout("text_output model_name")
    has_ending = False

    @staticmethod
    def prompt(body: Json, answered: bool) -> Json | None:
        return {"prompt": body["text_input"]} if "text_input" in body else None

    @staticmethod
    def owns(frame: Json) -> bool:
        return "text_output" in frame

    def add(self, time: int, frame: Json) -> None:
        choice = self.reply.choices[0]
        text = text_of(frame, "text_output")
        # Both backends may begin with the prompt, unless they are told not to.
        excluded = (self.body | inner(self.body, "parameters")).get("exclude_input_in_output")
        if not (choice.has_output() or excluded):
            text = text.removeprefix(text_of(self.body, "text_input"))
        if text:
            choice.content.add(time, text)
        else:
            choice.empty_chunks.append(time)
        reason = text_of(frame, "finish_reason")
        if reason != "None":  # vLLM's backend sends Python's None as text
            self.reply.finish_choice(choice, time, reason)
