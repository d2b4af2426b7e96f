"""`TokenCounter` alone, on one core."""

import statistics

import pytest

from bench import corpus
from bench.baseline import Baseline
from bench.sides import seeds, timed
from tests.models import model
from tokenlane import TokenCounter


def new_texts(count, chars):
    seed = next(seeds)
    return [corpus.prose(chars, [seed, number]) for number in range(count)]


def test_kimi_text_against_the_wrappers_loop(benchmark, show, hold):
    counter, wrapper, ratios = TokenCounter(model("kimi-k3")), Baseline("kimi-k3-code"), []

    def both(texts):
        (ours, counts), (theirs, expected) = timed(counter.count, texts), timed(wrapper.texts, texts)
        assert counts == expected
        ratios.append(theirs / ours)

    # Some are long enough for each of Kimi's cuts.
    benchmark.pedantic(both, setup=lambda: ((new_texts(300, 12_000) + new_texts(2, 450_000),), {}), rounds=5)
    name = "Kimi text: against the wrapper's loop"
    show("ratios", {"Figure": name, "Value": f"{statistics.median(ratios):.1f}"})
    hold(name, statistics.median(ratios))


@pytest.mark.parametrize("chars", [4000, 12_000, 560_000])
def test_what_the_cache_costs_on_new_text(benchmark, show, hold, chars):
    counter, ratios = TokenCounter(model("qwen3")), []
    cache, batch = counter._cache, max(1, 128_000 // chars)

    def both(texts):
        seconds = [0.0, 0.0]
        for turn, start in enumerate(range(0, len(texts), batch)):
            counter._cache = cache if turn % 2 else None
            seconds[turn % 2] += timed(counter.count, texts[start : start + batch])[0]
        ratios.append(seconds[1] / seconds[0])

    benchmark.pedantic(both, setup=lambda: ((new_texts(batch * 60, chars),), {}), rounds=7)
    show(
        "ratios",
        {"Figure": f"cache on new texts of {chars:,}: times no cache", "Value": f"{statistics.median(ratios):.3f}"},
    )
    hold("cache on new text: times no cache", statistics.median(ratios))
