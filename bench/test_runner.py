"""What the runner feels."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict

import pytest

from bench import wire
from bench.sides import timed
from tests.models import ROOT, model
from tokenlane import Aggregator


def python(*arguments):
    """Run as a user would, with bytecode, and without the thread counts that this suite sets."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith(("_THREADS", "BYTECODE"))}
    return json.loads(subprocess.check_output([sys.executable, *arguments], cwd=ROOT, env=environment))


def test_each_call(all_cores, show, hold):
    """The frames are copied first, since a runner's have just been read, and are in the CPU's cache."""
    took, now = defaultdict(list), time.perf_counter
    with Aggregator(model("qwen3")) as aggregator:
        for number, (body, frames) in enumerate(wire.plain(600, 1)):
            name = ("feed", "feed with a time", "chunk")[number % 3]
            parts = [" a"] * 1000 if name == "chunk" else [bytes(bytearray(frame)) for frame in frames[:1000]]
            start = now()
            request = aggregator.request(body)
            call, started = getattr(request, name.split()[0]), now()
            if name == "feed with a time":
                for part, t_ns in zip(parts, itertools.count(time.monotonic_ns()), strict=False):
                    call(part, t_ns)
            else:
                for part in parts:
                    call(part)
            fed = now()
            request.finish(finish_reason="stop")
            took[f"finish after {name.split()[0]}"].append(now() - fed)
            took["request"].append(started - start)
            took[name].append((fed - started) / len(parts))
    medians = {name: statistics.median(values) * 1e6 for name, values in sorted(took.items())}
    show("a call, with 1,000 frames or chunks", {f"{name} (µs)": f"{value:.3f}" for name, value in medians.items()})
    hold({"feed or chunk (µs)": max(medians["feed"], medians["chunk"])})
    hold({"finish after 1,000 frames (µs)": medians["finish after feed"]})


def test_open_streams(show, hold):
    name, megabytes = "2,000 open streams of 1,000 frames (MB)", python("-m", "bench.memory", "streams")
    show("single figures", {"Figure": name, "Value": f"{megabytes:.0f}"})
    hold({name: megabytes})


@pytest.mark.parametrize("api", ["sglang", "chat"])
def test_cumulative_frames(show, hold, api):
    short, long = (python("-m", "bench.memory", api, str(tokens)) for tokens in (100, 14_000))
    name = "14,000 tokens in cumulative frames (MB)"
    show("single figures", {"Figure": f"{name}, {api}", "Value": f"{long - short:.0f}"})
    hold({name: long - short})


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
    hold({f"{workload}: added p99 lateness (ms)": runs["thread"]["p99_ms"] - alone["p99_ms"]})
    hold({"drain after the run (s)": runs["thread"]["drain_s"]})


@pytest.mark.parametrize("statement", ["import tokenlane", "from tokenlane import Aggregator"])
def test_import(tmp_path, show, hold, statement):
    code = f"from time import perf_counter as now; start = now(); {statement}; print(now() - start)"
    milliseconds = min(python("-X", f"pycache_prefix={tmp_path}", "-c", code) for _ in range(9)) * 1e3
    show("single figures", {"Figure": f"`{statement}` (ms)", "Value": f"{milliseconds:.0f}"})
    hold({f"{statement} (ms)": milliseconds})


def test_start(show, hold):
    def best(statement):
        peak = "[it for it in open('/proc/self/status') if 'VmHWM' in it][0].split()[1]"
        command = [sys.executable, "-c", f"import sys; {statement}; print({peak})", model("qwen3")]
        seconds, kilobytes = min(timed(subprocess.check_output, command, clock=time.perf_counter) for _ in range(5))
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
    hold({"start: times the reference's": counter[0] / reference[0]})
    hold({"start (MB)": counter[1]})
