"""File to report through shards that have loaded their tokenizer, on two cores."""

import functools
import time
from collections import defaultdict

import pytest

from aggregator.api.sources import Sources
from aggregator.counting.units import SETUP
from aggregator.drain.backlog import Drain
from aggregator.report import build
from bench import sides, workloads
from bench.sides import seeds, tokenlane
from shards.pool.cores import Block
from shards.pool.processes import Pool

timed = functools.partial(sides.timed, clock=time.perf_counter)


def through(blocks, side, path):
    """Return the seconds, and the report's metrics."""
    reading, sources = timed(lambda: Sources([path], side.options | {"shards": len(blocks)}, loaded=side.counter))
    [source] = sources.sources
    pool = Pool(blocks, SETUP, source.folder.job)
    while pool.idle < len(blocks):
        pool.poll(1)
    counting, _ = timed(Drain(source.folder, source.only, workers=pool).run, lambda: False)
    reporting, report = timed(build.in_this_process, sources.order().pinned())
    assert report.complete
    return reading + counting + reporting, report.metrics


@pytest.mark.parametrize(
    ("name", "backend", "count"),
    [
        ("qwen3", "native", 30_000),
        ("qwen3", "fastokens", 30_000),
        ("qwen3", "reference", 2000),
    ],
)
def test_two_cores(all_cores, tmp_path, show, hold, name, backend, count):
    first, second = all_cores[0], all_cores[-1]
    layouts = {
        "One shard": [Block((first,), 1)],
        "Two shards": [Block((first,), 1), Block((second,), 1)],
        "One shard of two cores": [Block((first, second), 2)],
    }
    side, seconds = tokenlane(name, backend=backend), defaultdict(list)
    path = workloads.write(tmp_path / "requests.jsonl", workloads.chat(count, next(seeds)))

    gated = backend == "native"
    for _ in range(4 if gated else 1):
        results = {layout: through(blocks, side, path) for layout, blocks in layouts.items()}
        for layout, (taken, metrics) in results.items():
            assert metrics == results["One shard"][1]
            seconds[layout].append(taken)
    one = min(seconds.pop("One shard"))
    gains = {layout: one / min(taken) for layout, taken in seconds.items()}
    line = {layout: f"{gain:.2f}×" for layout, gain in gains.items()}
    show("`chat`, against one shard of one core", {"Tokenizer": name, "Backend": backend, **line})
    if gated:
        hold({"two shards against one": gains["Two shards"]})
