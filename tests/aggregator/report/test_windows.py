"""After a warm-up, a rate counts all that arrives in its window."""

import random

import pytest

from tests.support import MS, record
from tokenlane import compare

USERS, TOKENS, STEP_MS = 16, 20, 50
# Each user gets a token at every step, so these hold at any time but the ramps.
TRUE = {"output_tokens_per_s": USERS * 1000 / STEP_MS, "requests_per_s": USERS * 1000 / STEP_MS / TOKENS}


def steady(seed, seconds=12, begin_ms=0, **fields):
    """A closed loop whose users are out of step. The runner cancels what is in flight at the end, so it has no ramp."""
    chance, lines, stop = random.Random(seed), [], (begin_ms + 1000 * seconds) * MS
    for user in range(USERS):
        now = begin_ms + (user + chance.random()) * TOKENS * STEP_MS / USERS
        while now * MS < stop:
            line = record(f"{user}-{now}", now, STEP_MS, STEP_MS, TOKENS, **fields)
            if line["end_ns"] > stop:
                line |= {"end_ns": stop, "cancelled": True, "chunks": [c for c in line["chunks"] if c["t_ns"] <= stop]}
            lines.append(line)
            now += TOKENS * STEP_MS
    return lines


def is_true(rates):
    return {name: rates[name] for name in TRUE} == pytest.approx(TRUE, rel=0.01)


@pytest.mark.parametrize("warmup", ["2s", "3500ms", 40])
def test_a_steady_loop_has_its_true_rate_after_a_warmup(report_of, warmup):
    data = report_of(steady(1), warmup=warmup, slo="ttft_ms:60", definition="all")
    assert is_true(data["throughput"]) and is_true(data["steady_state"])
    assert data["goodput"]["requests_per_s"] == data["throughput"]["requests_per_s"]
    assert all(is_true(entry["throughput"]) for entry in data["definitions"].values())
    assert data["throughput"]["concurrency"] == pytest.approx(USERS)
    assert [part["output_tokens_per_s"] for part in data["slices"]] == pytest.approx([320] * len(data["slices"]), 0.01)
    assert data["metrics"]["ttft_ms"]["count"] == data["goodput"]["good"] == data["requests"]["ok"]
    assert data["requests"]["warmup"] + data["requests"]["total"] == len(steady(1))


def test_groups_and_levels_each_have_their_true_rate(run_of):
    together = run_of([*steady(1, tags={"pool": "a"}), *steady(2, tags={"pool": "b"})]).report(by="pool", warmup="2s")
    assert together.throughput.output_tokens_per_s == pytest.approx(640, rel=0.01)
    sweep = run_of([*steady(1, tags={"load": 1}), *steady(2, tags={"load": 2})]).report(warmup="2s")
    apart = run_of([*steady(1), *steady(2, begin_ms=3_600_000)]).report(warmup="2s")
    parts = [*together.to_dict()["groups"], *sweep.to_dict()["levels"], *apart.to_dict()["levels"]]
    assert len(parts) == 6 and all(is_true(part["throughput"]) and is_true(part["steady_state"]) for part in parts)


def test_a_warmup_changes_no_rate_in_a_comparison(run_of):
    run = run_of(steady(1))
    change = compare(run.report(warmup="2s"), run.report(warmup="7s")).changes["throughput.output_tokens_per_s"]
    assert (change.a, change.b) == pytest.approx((320, 320), rel=0.01) and change.verdict == "within noise"


def test_only_what_arrives_in_the_window_counts(report_of):
    whole = {"response": {"choices": [{"message": {"content": " a" * 30}}]}, "chunks": []}
    early = [
        record("over", 0, 100, 100, 10),  # its last token comes as the window opens
        record("across", 0, 500, 500, 4),
        record("outlasts", 0, 1500, 1000, 9),
        record("unstreamed", 0, end_ns=1500 * MS, **whole),
        record("fails", 0, 1500, tokens=1, error="x"),
    ]
    data = report_of([*early, record("kept", 1000, 100, 100, 20)], warmup="1s", slo="ttft_ms:500")
    isl, rates = data["metrics"]["isl"]["total"], data["throughput"]
    assert (rates["duration_s"], rates["requests_per_s"] * 2) == (2, 3)
    assert (rates["output_tokens_per_s"] * 2, rates["input_tokens_per_s"] * 2) == (20 + 2 + 2 + 10, 3 * isl)
    assert (data["goodput"]["requests_per_s"] * 2, data["goodput"]["output_tokens_per_s"] * 2) == (2, 22)
    assert [sum(part[name] for part in data["slices"]) for name in ("output_tokens", "failed")] == [34, 1]
    assert (data["requests"]["total"], data["metrics"]["e2e_ms"]["max"]) == (1, 2000)
