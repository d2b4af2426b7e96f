"""From a file of request records to its report, on one core, start-up aside."""

import functools
import gc
import itertools
from statistics import median

import pytest

from bench import workloads
from bench.sides import ROUNDS, baseline, seeds, timed, tokenlane

# Each workload, its requests in a round, and how many of them the baseline takes, since it is slow.
WORKLOADS = {
    "chat": (workloads.chat, 4000, 100),
    "text": (workloads.text, 3000, 100),
    "agent": (workloads.agent, 2000, 5),  # spread evenly: of turns 3, 8, 13, 18 and 23
    "multilingual": (workloads.multilingual, 1200, 40),
    **{f"long {seen}%": (functools.partial(workloads.long, seen=seen), 100, 1) for seen in (0, 90)},
}


def one_round(workload, folder, seed):
    """Return the microseconds a request of the baseline and of Tokenlane."""
    (make, count, sample), ours, theirs = WORKLOADS[workload], tokenlane("qwen3"), baseline("qwen3")
    records, step = make(count, seed), count // sample
    some = workloads.write(folder / "some.jsonl", records[step // 2 :: step])
    every = workloads.write(folder / "requests.jsonl", records)
    del records
    gc.collect()
    gc.freeze()  # no side pays for collecting what the other has loaded
    slow, expected = timed(theirs.count, some)
    fast, run = timed(ours.report, every)
    rows = run.query("select id, isl, osl from requests")
    assert {row["id"]: [row["isl"], row["osl"]] for row in rows if row["id"] in expected} == expected
    return slow / sample * 1e6, fast / count * 1e6


@pytest.mark.parametrize("workload", WORKLOADS)
def test_file(tmp_path, show, hold, workload):
    """The sides take turns, each round on new text. The first round only warms them."""
    _, *rounds = (one_round(workload, tmp_path, seed) for seed in itertools.islice(seeds, 1 + ROUNDS))
    slow, fast = map(median, zip(*rounds, strict=True))
    times = {"Baseline (µs)": f"{slow:,.0f}", "Tokenlane (µs)": f"{fast:,.0f}"}
    show("qwen3: from a file", {"Workload": workload, **times, "Against the baseline": f"{slow / fast:.1f}×"})
    hold({f"a file of {workload}": slow / fast})
