"""What the runner feels."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict

import pytest

from bench import workloads
from tests.models import ROOT, model
from tokenlane import Aggregator


def python(*arguments):
    """Run as a user would, with bytecode, and without the thread counts that this suite sets."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith(("_THREADS", "BYTECODE"))}
    return json.loads(subprocess.check_output([sys.executable, *arguments], cwd=ROOT, env=environment))


def test_each_call(benchmark, all_cores, show, hold):
    bodies, took, now = [record["request"] for record in workloads.agent(500, 1)], defaultdict(list), time.perf_counter
    frame = b'data: {"choices":[{"index":0,"delta":{"content":" a"}}]}\n\n'

    def record(aggregator):
        for number, body in enumerate(bodies):
            start = now()
            request = aggregator.request(body)
            name, part = ("feed", frame) if number % 2 else ("chunk", " a")
            call, started = getattr(request, name), now()
            for _ in range(250):
                call(part)
            fed = now()
            request.finish(finish_reason="stop")
            took["finish"].append(now() - fed)
            took["request"].append(started - start)
            took[name].append((fed - started) / 250)

    with Aggregator(model("qwen3")) as aggregator:
        benchmark.pedantic(record, (aggregator,), rounds=3)
    medians = {name: statistics.median(took[name]) * 1e6 for name in ("request", "feed", "chunk", "finish")}
    show("a call on `agent`, with 250 chunks", {f"`{name}` (µs)": f"{value:.2f}" for name, value in medians.items()})
    hold("feed or chunk (µs)", max(medians["feed"], medians["chunk"]))


@pytest.mark.parametrize("workload", ["wire", "agent", "conversations"])
def test_heartbeat(all_cores, show, hold, workload):
    modes = ("none", "thread", "shard", "off") if workload == "wire" else ("none", "thread")
    rounds = [{live: python("-m", "bench.heartbeat", workload, live) for live in modes} for _ in range(2)]
    # A virtual machine that is paused makes any heartbeat late, so each mode keeps its better round.
    runs = {live: min((each[live] for each in rounds), key=lambda run: run["p99_ms"]) for live in modes}
    alone = runs.pop("none")
    for live, run in runs.items():
        added = {f"Added p{rank} (ms)": f"{run[f'p{rank}_ms'] - alone[f'p{rank}_ms']:.2f}" for rank in (50, 99)}
        worst = {"Worst (ms)": f"{run['p100_ms']:.1f}", "Drain (s)": f"{run['drain_s']:.2f}"}
        show("a 1 ms heartbeat's lateness", {"Workload": workload, "`live`": live, **added, **worst})
    hold(f"{workload}: added p99 lateness (ms)", runs["thread"]["p99_ms"] - alone["p99_ms"])
    hold("drain after the run (s)", runs["thread"]["drain_s"])


@pytest.mark.parametrize("statement", ["import tokenlane", "from tokenlane import Aggregator"])
def test_import(tmp_path, show, hold, statement):
    code = f"from time import perf_counter as now; start = now(); {statement}; print(now() - start)"
    milliseconds = min(python("-X", f"pycache_prefix={tmp_path}", "-c", code) for _ in range(9)) * 1e3
    show("ratios", {"Figure": f"`{statement}` (ms)", "Value": f"{milliseconds:.0f}"})
    hold(f"{statement} (ms)", milliseconds)
