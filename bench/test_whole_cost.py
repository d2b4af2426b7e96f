"""The headline: all the CPU from `request` to the finished report, on one core, against both baselines."""

import functools
import gc
import itertools
import random
from collections import defaultdict
from statistics import median

import pyarrow.parquet as pq
import pytest

from aggregator.store.table import HASHES
from bench import wire
from bench.baseline import Script, frame_texts
from bench.sides import ROUNDS, baseline, seeds, timed, tokenlane
from tokenlane import Aggregator, open_run

REQUESTS = 1000
SHAPES = {
    "plain": wire.plain,
    "usage": wire.usage,
    "padded": wire.padded,
    "plain 8k": functools.partial(wire.plain, isl=8192),
    "agents": wire.agents,
    "ragged": wire.plain,
}
script = functools.cache(Script)


def hashes_on_disk(run):
    """Return the bytes that prefix reuse adds to a run. They grow with the prompts, not with the frames."""
    files = map(pq.read_metadata, run.rglob("*.parquet"))
    groups = [group for file in files for group in file.to_dict()["row_groups"]]
    columns = [column for group in groups for column in group["columns"] if column["path_in_schema"] in HASHES.names]
    return sum(column["total_compressed_size"] for column in columns)


def one_round(name, shape, run, seed):
    """Return each side's seconds a request, and the run's bytes for each output token: its hashes, and the rest."""
    ours, theirs, exchanges = tokenlane(name), baseline(name), SHAPES[shape](REQUESTS, seed)
    rng, some = random.Random(seed), exchanges[10::20]  # the baseline is slow
    cut = [(body, wire.ragged(frames, rng)) for body, frames in exchanges] if shape == "ragged" else exchanges
    traffic, found = wire.with_times(cut, seed), {}
    aggregator = Aggregator(run_dir=run, live="off", **ours.options)
    aggregator._folder.counter().tokenizer = ours.counter  # every side's tokenizer has been in use for a while
    gc.collect()
    gc.freeze()  # no side pays for collecting the benchmark's own traffic

    def record():
        wire.record(aggregator, traffic)
        aggregator._recorder.flush()

    def drain():
        with aggregator:
            assert aggregator.drain().complete

    def as_mlperf():
        return theirs.exchanges([body for body, _ in some], [frame_texts(frames) for _, frames in some])

    found["baseline"], expected = timed(as_mlperf)
    found["baseline"] *= len(exchanges) / len(some)
    found["recording"], _ = timed(record)
    found["drain"], _ = timed(drain)
    found["whole"] = found["recording"] + found["drain"]
    counts = [list(row.values()) for row in open_run(run).query("select isl, osl from requests order by id::int")]
    totals = list(map(sum, zip(*counts, strict=True)))
    assert counts[10::20] == expected
    if name == "qwen3":
        found["script"], script_totals = timed(script(name).totals, exchanges)
        assert script_totals == totals
    gc.unfreeze()
    stored = sum(path.stat().st_size for path in run.rglob("*") if path.is_file())
    hashes = hashes_on_disk(run)
    sizes = (stored - hashes) / totals[1], hashes / totals[1]
    return {side: seconds / len(exchanges) for side, seconds in found.items()}, sizes


@pytest.mark.parametrize(
    ("name", "shape"), [*(("qwen3", it) for it in SHAPES), *(("kimi-k3-code", it) for it in ("plain", "agents"))]
)
def test_whole_cost(tmp_path, show, hold, name, shape):
    """The sides take turns, each round on new text. The first round only warms them."""
    seconds = defaultdict(list)
    for seed in itertools.islice(seeds, 1 + ROUNDS):
        found, (stored, hashes) = one_round(name, shape, tmp_path / str(seed), seed)
        for side, taken in found.items():
            seconds[side].append(taken)
    took = {side: median(values[1:]) * 1e6 for side, values in seconds.items()}
    ratios = {side: took[side] / took["whole"] for side in ("baseline", "script") if side in took}
    family = name.partition("-")[0]
    times = {f"{side.capitalize()} (µs)": f"{value:,.0f}" for side, value in took.items()}
    against = {f"Against the {side}": f"{ratio:.2f}×" for side, ratio in ratios.items()}
    sizes = {"Bytes an output token": f"{stored:.1f}", "And of hashes": f"{hashes:.1f}"}
    show(f"{family}: the whole cost", {"Shape": shape, **times, **against, **sizes})
    figures = {f"{family} {shape}: against the {side}": ratio for side, ratio in ratios.items()}
    hold(figures | {f"{family} {shape}: bytes an output token": stored, "bytes of hashes an output token": hashes})
