"""Text Generation Inference's own `/generate` and `/generate_stream`. Each frame of a stream is one token."""

from aggregator.model.reply import text_of, under
from aggregator.model.usage import inner
from aggregator.streams.dialect import Dialect
from aggregator.streams.unread import layout
from shards.inputs import only_the_server
from shards.text import Json


class Tgi(Dialect):
    name = "tgi"
    paths = ("/generate_stream",)
    limit_fields = (("parameters", "max_new_tokens"),)
    fields = layout("generated_text details top_tokens", token=layout("text"))

    @staticmethod
    def prompt(body: Json, answered: bool) -> Json | None:
        if not isinstance(body.get("inputs"), str):
            return None
        if under(body, "parameters", "truncate"):
            raise only_the_server("a prompt that is truncated")
        return {"prompt": body["inputs"]}

    @staticmethod
    def owns(frame: Json) -> bool:
        return "generated_text" in frame or "special" in inner(frame, "token")

    def add(self, time: int, frame: Json) -> None:
        reply = self.reply
        choice = reply.choices[0]
        details = inner(frame, "details")
        if reply.streamed:
            text = "" if frame["token"].get("special") else text_of(frame["token"], "text")
            choice.ids[time] += 1
        else:
            text = text_of(frame, "generated_text")
            if under(self.body, "parameters", "return_full_text"):
                text = text.removeprefix(text_of(self.body, "inputs"))
        choice.content.add(time, text)
        reply.usage.take(details.get("input_length"), details.get("generated_tokens"))
        if reason := text_of(details, "finish_reason"):
            reply.finish(reason)
        if frame.get("generated_text") is not None:
            choice.finish_ns = time
            reply.close()
