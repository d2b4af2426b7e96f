"""Wire traffic from the journal to its report, on one core; and the kernel against fastokens."""

import itertools
import json
import subprocess
import sys
from collections import defaultdict

import pytest

from bench import corpus, wire
from bench.baseline import frame_texts
from bench.sides import seeds, timed, tokenlane
from bench.test_workloads import baseline
from tests.models import model
from tokenlane import Aggregator, TokenCounter


@pytest.mark.parametrize("shape", wire.SHAPES)
def test_wire(tmp_path, show, hold, shape):
    ours, theirs, count, seconds = tokenlane("qwen3"), baseline("qwen3"), 400, defaultdict(list)

    def as_mlperf(exchanges):
        return theirs.exchanges([body for body, _ in exchanges], [frame_texts(frames) for _, frames in exchanges])

    for seed in itertools.islice(seeds, 4):
        exchanges, run = list(wire.traffic(shape, count, seed)), tmp_path / str(seed)
        with Aggregator(model("qwen3"), run, live="off", drain_on_exit=False) as aggregator:
            wire.record(aggregator, exchanges)
        taken, expected = timed(as_mlperf, exchanges[::10])
        seconds["baseline"].append(taken / len(expected))
        taken, opened = timed(ours.report, run)
        seconds["tokenlane"].append(taken / count)
        rows = opened.query("select isl, osl from requests order by id::int")
        assert [list(row.values()) for row in rows[::10]] == expected
    slow, fast = (min(values[1:]) * 1e6 for values in seconds.values())
    stored = sum(path.stat().st_size for path in run.rglob("*") if path.is_file()) / sum(row["osl"] for row in rows)
    times = {
        "Baseline (µs)": f"{slow:,.0f}",
        "Tokenlane (µs)": f"{fast:,.0f}",
        "Against the baseline": f"{slow / fast:.1f}×",
    }
    show(
        "wire: each request", {"Shape": f"`{shape}`", **times, "Run directory (bytes an output token)": f"{stored:.1f}"}
    )
    hold("wire 8k" if "8k" in shape else "wire", slow / fast)
    if "8k" not in shape:
        hold("wire: bytes an output token", stored)


@pytest.mark.parametrize(
    "make", [corpus.random_tokens, corpus.prose, corpus.code, corpus.multilingual], ids=lambda it: it.__name__
)
def test_the_kernel_against_fastokens(show, hold, make):
    engines = {name: TokenCounter(model("qwen3"), backend=name)._backend for name in ("native", "fastokens")}
    assert [engine.name for engine in engines.values()] == list(engines)
    speeds = defaultdict(list)
    for seed in itertools.islice(seeds, 16):
        batches = [[make(4000, [seed, start + number]) for number in range(25)] for start in range(0, 250, 25)]
        size, counts = sum(len(text.encode()) for batch in batches for text in batch), []
        for name, engine in engines.items():
            copies = json.loads(json.dumps(batches))  # a string keeps its UTF-8 once an engine has asked for it
            taken, found = timed(lambda: [engine.count(batch, True) for batch in copies])  # noqa: B023
            speeds[name].append(size / taken / 1e6)
            counts.append(found)
        assert counts[0] == counts[1]
    ours, theirs = (sorted(values[8:])[4] for values in speeds.values())  # both are warm
    name, line = make.__name__.replace("_", " "), {"native (MB/s)": f"{ours:.0f}", "fastokens (MB/s)": f"{theirs:.0f}"}
    show("the kernel", {"Text": name, **line, "Ratio": f"{ours / theirs:.1f}×"})
    hold(f"the kernel on {name}", ours / theirs)


def test_start(show, hold):
    def best(statement):
        peak = "[it for it in open('/proc/self/status') if 'VmHWM' in it][0].split()[1]"
        command = [sys.executable, "-c", f"import sys; {statement}; print({peak})", model("qwen3")]
        seconds, kilobytes = min(timed(subprocess.check_output, command) for _ in range(5))
        return seconds, int(kilobytes) / 1000

    runs = {
        "Load only the reference": best(
            "import tokenizers as t; t.Tokenizer.from_file(sys.argv[1] + '/tokenizer.json')"
        ),
        "Make a `TokenCounter`, and count": best("import tokenlane as t; t.TokenCounter(sys.argv[1]).count(['Hi'])"),
        "Make an `Aggregator`, and close it": best("import tokenlane as t; t.Aggregator(sys.argv[1]).close()"),
    }
    for name, (seconds, megabytes) in runs.items():
        show("a whole process", {"It does": name, "Seconds": f"{seconds:.2f}", "Peak memory (MB)": f"{megabytes:.0f}"})
    reference, counter, _ = runs.values()
    hold("start: times the reference's", counter[0] / reference[0])
    hold("start (MB)", counter[1])
