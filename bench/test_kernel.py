"""The kernel against fastokens."""

import itertools
import json
from collections import defaultdict

import pytest

from bench import corpus
from bench.sides import seeds, timed
from tests.models import model
from tokenlane import TokenCounter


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
    hold({f"the kernel on {name}": ours / theirs})
