"""llama.cpp's own `/completion`."""

from typing import Any

from aggregator.model.reply import Reply, text_of
from aggregator.model.usage import whole_number
from aggregator.streams.dialect import Dialect, Json, choices_of_a_prompt, inner
from aggregator.streams.unread import layout


class Completion(Dialect):
    name = "llama.cpp"
    paths = ("/completion",)
    fields = layout("content prompt generation_settings stopping_word completion_probabilities")

    @staticmethod
    def token_limit(body: Json) -> Any:
        return body.get("n_predict")

    @staticmethod
    def owns(frame: Json) -> bool:
        return isinstance(frame.get("stop"), bool) and isinstance(frame.get("content"), str)

    def __init__(self, reply: Reply, body: Json) -> None:
        super().__init__(reply, body)
        self._latest: dict[int, Json] = {}

    def add(self, time: int, frame: Json) -> None:
        index = whole_number(frame.get("index")) or 0
        choice = self._reply.choices[index]
        self._latest[index] = frame
        if frame["content"]:
            choice.content.add(time, frame["content"])
        # A token that ends within a character gets no frame, so `tokens` may lack it, and the running count does not.
        before = choice.running or 0
        so_far = whole_number(frame.get("tokens_predicted")) or 0
        if frame.get("tokens") and so_far > before:
            choice.add_ids(time, so_far - before)
            choice.running = so_far
        if frame["stop"]:
            choice.finished = True
            choice.finish_ns = time
            self._reply.finish(text_of(frame, "stop_type") or ("limit" if frame.get("stopped_limit") else "stop"))

    def close(self) -> None:
        latest = list(self._latest.values())
        copies = min(choices_of_a_prompt(self._body), len(latest))  # each repeats the prompt's length
        prompt = sum(whole_number(frame.get("tokens_evaluated")) or 0 for frame in latest) // copies
        output = sum(whole_number(frame.get("tokens_predicted")) or 0 for frame in latest)
        cached = inner(latest[0], "timings").get("cache_n") if len(latest) == 1 else None
        self._reply.usage.take(prompt, output, None, cached)
