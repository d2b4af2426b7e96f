"""llama.cpp's own `/completion`."""

import msgspec

from aggregator.model.reply import text_of, under
from aggregator.model.usage import count_of
from aggregator.streams.dialect import Dialect, choices_of_a_prompt, total
from aggregator.streams.unread import layout
from shards.text import Json


class Completion(Dialect):
    name = "llama.cpp"
    paths = ("/completion",)
    limit_fields = (("n_predict",),)
    fields = layout("content prompt generation_settings stopping_word completion_probabilities")

    _latest: dict[int, Json] = msgspec.field(default_factory=dict)  # each choice's frame

    @staticmethod
    def owns(frame: Json) -> bool:
        return isinstance(frame.get("stop"), bool) and isinstance(frame.get("content"), str)

    def add(self, time: int, frame: Json) -> None:
        index = count_of(frame, "index")
        choice = self.reply.choices[index]
        self._latest[index] = frame
        choice.content.add(time, frame["content"])
        # A token that ends within a character gets no frame, so `tokens` may lack it, and the running count does not.
        before = choice.running or 0
        so_far = count_of(frame, "tokens_predicted")
        if frame.get("tokens") and so_far > before:
            choice.ids[time] += so_far - before
            choice.running = so_far
        if frame["stop"]:
            older_reason = "limit" if frame.get("stopped_limit") else "stop"
            self.reply.finish_choice(choice, time, text_of(frame, "stop_type") or older_reason)

    def close(self) -> None:
        latest = list(self._latest.values())
        copies = min(choices_of_a_prompt(self.body), len(latest))  # each repeats the prompt's length
        cached = under(latest[0], "timings", "cache_n") if len(latest) == 1 else None
        self.reply.usage.take(
            total(latest, "tokens_evaluated") // copies, total(latest, "tokens_predicted"), None, cached
        )
