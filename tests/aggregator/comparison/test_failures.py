"""A gate fails when failures rose beyond noise."""

import numpy as np
import pytest

from aggregator.comparison import failures
from tests.aggregator.comparison.simulated import records
from tests.support import record, write_lines
from tokenlane import compare, open_run

GATES = ["requests_per_s:5%", "ttft_ms.p50:5%"]


@pytest.fixture
def gated(tiny, tmp_path):
    def comparison(a, b, **options):
        runs = (open_run(write_lines(tmp_path / n, it), tokenizer=tiny, shards=0) for n, it in (("a", a), ("b", b)))
        return compare(*runs, fail_on=GATES, **options)

    return comparison


def and_instant(lines, every, **ending):
    """Add requests that end at once, and so cost the others nothing."""
    return lines + [
        record(f"x{n}", line["start_ns"] / 1e6, tokens=0, **ending) for n, line in enumerate(lines[::every])
    ]


@pytest.mark.parametrize(("kind", "ending"), [("failed", {"status": 503}), ("cancelled", {"cancelled": True})])
def test_a_fifth_that_fails_at_once_fails_every_gate(gated, tmp_path, kind, ending):
    comparison = gated(records(1, 100), and_instant(records(1, 100), 4, **ending))
    assert [(gate.result, gate.failed_by, gate.verdict) for gate in comparison.gates] == [
        ("failed", ["failures"], "within noise")
    ] * 2
    assert not comparison.passed and comparison.to_dict()["failures"][kind] == {"a": 0, "b": 0.2, "rose": True}
    comparison.write_html(tmp_path / "page")
    for text in (" ".join(str(comparison).split()), (tmp_path / "page").read_text()):
        assert f"{kind} requests rose from 0% to 20.00%, which fails any gate" in text


def test_failures_that_fell_or_barely_rose_fail_nothing(gated):
    lines = records(1, 100)
    assert gated(and_instant(lines, 4, status=503), lines).passed
    assert gated(lines, and_instant(lines, 100, status=503)).passed


def test_requests_that_the_test_s_end_cut_off_are_no_failures(gated):
    lines = records(1, 100, users=20)
    last = max(line["start_ns"] for line in lines)
    comparison = gated(lines, [line | {"cancelled": line["end_ns"] > last} for line in lines])
    assert comparison.b.requests.unfinished > 10 and not comparison.failures.cancelled.rose


def test_each_group_answers_for_its_own_failures(gated):
    good, other = records(1, 60, tags={"pool": "a"}), records(2, 60, tags={"pool": "b"})
    comparison = gated(good + other, good + and_instant(other, 3, status=500, tags={"pool": "b"}), by="pool")
    assert [gate.result for gate in comparison.gates[:3]] == ["failed", "passed", "failed"]


@pytest.mark.parametrize(
    ("share", "clump", "most"), [(0.002, 1, 0.04), (0.05, 1, 0.04), (0.5, 1, 0.04), (0.1, 10, 0.07)]
)
def test_equal_runs_seldom_raise_an_alarm(share, clump, most):
    random = np.random.default_rng(0)
    runs = [failures.count(np.repeat(random.random(1000 // clump) < share, clump)) for _ in range(200)]
    alarms = np.mean([failures.rose(runs[n], runs[n - step]) for n in range(200) for step in range(1, 6)])
    print(f"share {share}, in clumps of {clump}: {alarms:.1%} false alarms")
    assert alarms <= most


def test_one_outage_is_beyond_noise():
    assert failures.rose(failures.count(np.zeros(500, bool)), failures.count(np.arange(500) < 100))
