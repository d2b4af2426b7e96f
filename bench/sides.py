"""Tokenlane's whole path, and its engine alone."""

import functools
import itertools
import time

from aggregator.api.run import Run
from aggregator.api.sources import Sources
from bench.baseline import chunk_texts
from tests.models import model
from tokenlane import TokenCounter

seeds = itertools.count(1)


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


class Tokenlane:
    def __init__(self, name, **options):
        options["trust_remote_code"] = name == "kimi-k3-code"
        self.counter = TokenCounter(model(name), **options)
        self.options = {"tokenizer": model(name), "shards": 0, **options}
        self.engine_s = 0.0
        engine = self.counter._backend.fast or self.counter._backend.reference
        self._count, engine.count = engine.count, self._timed_count

    def _timed_count(self, texts, special):
        seconds, counts = timed(self._count, texts, special)
        self.engine_s += seconds
        return counts

    def report(self, path):
        """From a file to its report, with the tokenizer loaded."""
        run = Run(Sources([path], self.options, loaded=self.counter))
        assert run.report().complete
        return run

    def engine_alone(self, records):
        """Return the seconds that the engine takes on each prompt and reply, already rendered, with no cache."""
        seconds = 0.0
        for start in range(0, len(records), 16):
            segments = [
                segment
                for record in records[start : start + 16]
                for item in (record["request"].get("prompt", record["request"]), "".join(chunk_texts(record)))
                for prompt in self.counter._prompts(item)
                for segment in prompt.segments
            ]
            for special in (False, True):
                seconds += timed(self._count, [text for text, kind in segments if kind == special], special)[0]
        return seconds


tokenlane = functools.lru_cache(1)(Tokenlane)
