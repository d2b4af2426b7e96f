"""The rates that docs/reference/comparing.md states. `pytest -s` prints them."""

import numpy as np
import pytest

from aggregator.comparison import build, noise
from aggregator.report import flow
from tests.aggregator.comparison.simulated import closed_loop, latencies

RUNS, PARTNERS = 400, 5
FIGURES = ("tpot_ms.mean", "tpot_ms.p50", "tpot_ms.p90", "tpot_ms.p99", "throughput.requests_per_s")


def estimates(values, users=8):
    sample, starts = noise.Sample(values), closed_loop(values, users)
    ends = starts + values
    found = [
        sample.mean(values.mean()),
        *(sample.percentile(percent, np.percentile(values, percent)) for percent in (50, 90, 99)),
        noise.rate(len(values) / ends.max(), starts, ends, np.ones(len(values))),
    ]
    return {figure: (estimate.value, estimate) for figure, estimate in zip(FIGURES, found, strict=True)}


def share(verdicts, firsts, seconds):
    pairs = [(a, seconds[at - step]) for at, a in enumerate(firsts) for step in range(1, PARTNERS + 1)]
    return {name: np.mean([build.change(name, *pair).verdict in verdicts for pair in pairs]) for name in FIGURES}


def show(what, rates):
    print(f"\n{what}:", ", ".join(f"{name} {rate:.1%}" for name, rate in rates.items()))


@pytest.mark.parametrize(
    ("count", "spread", "likeness", "users", "detectable"),
    [
        (500, 0.25, 0, 8, True),
        (500, 0.15, 0.5, 8, True),
        (500, 0.1, 0.8, 8, True),
        (500, 0.3, 0, 8, True),
        (500, 1, 0, 8, False),
        (500, 0.6, 0.95, 8, False),
        (500, 0.6, 0.9, 64, False),
        (50, 0.1, 0.5, 50, False),
        (30, 0.5, 0.5, 8, False),
    ],
)
def test_equal_runs_are_seldom_different_and_a_slowdown_is_found(count, spread, likeness, users, detectable):
    random = np.random.default_rng(7)

    def runs(slower):
        return [estimates(slower * latencies(random, count, spread, likeness), users) for _ in range(RUNS)]

    before = runs(1)
    false = share(("better", "worse"), before, before)
    show(f"{count} requests, spread {spread}, likeness {likeness}; called different", false)
    assert max(false.values()) <= 0.05
    if detectable:
        found = share(("worse",), before, runs(1.1))
        show("slowdown found", found)
        assert min(found[name] for name in ("tpot_ms.mean", "tpot_ms.p50", "throughput.requests_per_s")) >= 0.95


def test_an_interval_holds_the_true_change():
    random = np.random.default_rng(1)
    pairs = [[estimates(by * latencies(random, 300, 0.4, 0.7)) for by in (1, 1.5)] for _ in range(300)]
    for figure in FIGURES[:-1]:
        intervals = [build.change(figure, *pair).interval_pct for pair in pairs]
        assert np.mean([low <= 50 <= high for low, high in intervals]) >= 0.95


def test_the_same_values_in_bursts_give_a_wider_interval():
    random = np.random.default_rng(2)
    values = latencies(random, 2000, 0.3, 0.9)
    assert noise.margin(values) > 3 * noise.margin(random.permutation(values))


def test_ties_are_not_taken_for_certainty():
    """Half the values are 10 and half 11, so the median is either by chance."""
    random = np.random.default_rng(3)
    runs = [estimates(random.integers(10, 12, 501).astype(float)) for _ in range(200)]
    assert share(("better", "worse"), runs, runs)["tpot_ms.p50"] <= 0.05


def test_weights_move_an_interval_with_its_figure():
    values = np.random.default_rng(4).uniform(1, 100, 2000)
    estimate = noise.Sample(values, values).percentile(50, 70.7)
    assert 65 < estimate.low < 70.7 < estimate.high < 76


def test_work_done_agrees_with_the_obvious_sum():
    random = np.random.default_rng(5)
    starts, lives, amounts = random.uniform(0.01, 10, (3, 200))
    times = np.linspace(2, 15, 30)
    expected = [(amounts * np.clip((time - starts) / lives, 0, 1)).sum() for time in times]
    found = flow.spread(flow.padded(times), starts, starts + lives, amounts)
    assert found.cumsum()[:-1] == pytest.approx(expected)
