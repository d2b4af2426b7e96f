"""Tokenlane's side of a comparison, and the clock that all sides share."""

import functools
import itertools
import resource
import time

from aggregator.api.run import Run
from aggregator.api.sources import Sources
from bench.baseline import Baseline
from tests.models import model
from tokenlane import TokenCounter

ROUNDS = 7
seeds = itertools.count(1)


def _cpu():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def timed(function, *arguments, clock=_cpu):
    """Return the seconds and the result. They are of CPU, in every thread and child process, unless `clock` differs."""
    start = clock()
    result = function(*arguments)
    return clock() - start, result


class Tokenlane:
    def __init__(self, name, **options):
        options["trust_remote_code"] = name == "kimi-k3-code"
        self.counter = TokenCounter(model(name), **options)
        self.options = {"tokenizer": model(name), "shards": 0, **options}

    def report(self, path):
        """From a file or a run to its report, with the tokenizer loaded."""
        run = Run(Sources([path], self.options, loaded=self.counter))
        assert run.report().complete
        return run


tokenlane = functools.lru_cache(1)(Tokenlane)
baseline = functools.lru_cache(1)(Baseline)
