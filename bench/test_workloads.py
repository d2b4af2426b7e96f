"""File to report on one core, start-up aside, beside the baseline and the engine alone."""

import functools
import itertools
from collections import defaultdict

import msgspec
import pytest

from aggregator.counting import units
from aggregator.streams.openai import Frame
from bench import workloads
from bench.baseline import Baseline
from bench.sides import Tokenlane, seeds, timed, tokenlane

ROUNDS = 5
# Each workload, and its requests in a round: about half a second of Tokenlane's time.
WORKLOADS = {
    "chat": (workloads.chat, 4000),
    "text": (workloads.text, 3000),
    "agent": (workloads.agent, 2000),
    "agent on code": (workloads.agent_on_code, 2000),
    "random": (workloads.random, 600),
    "multilingual": (workloads.multilingual, 1200),
    "stream": (workloads.stream, 300),
    **{f"long {seen}%": (functools.partial(workloads.long, seen=seen), 250) for seen in (0, 90, 99)},
}
KIMI = ("chat", "agent", "random", "long 90%")
baseline = functools.lru_cache(1)(Baseline)


def bare_decode(records):
    decode = msgspec.json.Decoder(Frame).decode
    frames = [chunk["sse"][6:].encode() for record in records for chunk in record["chunks"][:-1]]

    def loop():
        for frame in frames:
            decode(frame)

    return timed(loop)[0]


def measure(benchmark, tmp_path, name, workload, rounds=ROUNDS, share=1, **options):
    """Return each side's microseconds a request, in its best round. The sides take turns, each round on new text."""
    make, count = WORKLOADS[workload]
    count //= share
    ours, theirs = tokenlane(name, **options), baseline(name)
    seconds, expected, runs = defaultdict(list), [], []

    def prepare():
        records = make(count, next(seeds))
        # The baseline is slow, so it takes some requests, spread evenly: on `agent`, of turns 3, 8, 13, 18 and 23.
        step = count // {"agent": 5, "long": 1, "chat": 40, "text": 40}.get(workload.split()[0], 15)
        some = records[step // 2 :: step]
        taken, counts = timed(theirs.count, workloads.write(tmp_path / "some.jsonl", some))
        seconds["baseline"].append(taken / len(some))
        expected.append(counts)
        others = make(count // 4 // 25 * 25 or max(count // 4, 1), next(seeds))
        seconds["engine"].append(ours.engine_alone(others) / len(others))
        if workload == "stream":
            seconds["decode"].append(bare_decode(others) / len(others))
        return (workloads.write(tmp_path / "requests.jsonl", records),), {}

    def whole_path(path):
        before = ours.engine_s
        taken, run = timed(ours.report, path)
        seconds["tokenlane"].append(taken / count)
        seconds["in engine"].append((ours.engine_s - before) / count)
        runs.append(run)

    benchmark.pedantic(whole_path, setup=prepare, rounds=rounds, warmup_rounds=1)
    for counts, run in zip(expected, runs, strict=True):
        rows = run.query("select id, isl, osl from requests")
        assert {row["id"]: [row["isl"], row["osl"]] for row in rows if row["id"] in counts} == counts
    return {side: min(values[1:]) * 1e6 for side, values in seconds.items()}


def line(took):
    return {
        "Baseline (µs)": f"{took['baseline']:,.0f}",
        "Tokenlane (µs)": f"{took['tokenlane']:,.0f}",
        "Engine alone (µs)": f"{took['engine']:,.0f}",
        "Against the baseline": f"{took['baseline'] / took['tokenlane']:.1f}×",
        "Engine's share": f"{took['in engine'] / took['tokenlane']:.0%}",
    }


@pytest.fixture(scope="module")
def known():
    return {}


@pytest.mark.parametrize(
    ("family", "workload"), [*(("qwen3", name) for name in WORKLOADS), *(("kimi", name) for name in KIMI)]
)
def test_workload(benchmark, tmp_path, show, hold, known, family, workload):
    name, rounds = ("qwen3", ROUNDS) if family == "qwen3" else ("kimi-k3-code", 2)
    took = known[family, workload] = measure(benchmark, tmp_path, name, workload, rounds, 1 if family == "qwen3" else 4)
    show(f"{family}: each request", {"Workload": f"`{workload}`", **line(took)})
    figures = {f"{family} {workload}": took["baseline"] / took["tokenlane"]}
    if family == "qwen3":
        if workload in ("random", "multilingual"):
            figures[f"{workload}: share of the engine's speed"] = took["engine"] / took["tokenlane"]
        elif workload == "stream":
            figures["stream: times a bare decode"] = took["tokenlane"] / took["decode"]
        elif workload == "long 99%" and (family, "long 0%") in known:
            figures["long: 99% seen against 0%"] = known[family, "long 0%"]["tokenlane"] / took["tokenlane"]
    for figure in list(figures)[1:]:
        show("ratios", {"Figure": figure, "Value": f"{figures[figure]:.2f}"})
    for figure, value in figures.items():
        hold(figure, value)


@pytest.mark.parametrize("workload", ["chat", "agent"])
def test_what_a_servers_rules_cost(tmp_path, show, hold, workload):
    (make, count), seconds = WORKLOADS[workload], defaultdict(list)
    sides = tokenlane("qwen3"), Tokenlane("qwen3", server="vllm")
    for side in sides * 8:
        path = workloads.write(tmp_path / "requests.jsonl", make(count // 2, next(seeds)))
        seconds[side].append(timed(side.report, path)[0])
    plain, served = map(min, seconds.values())
    show("ratios", {"Figure": f"{workload} under `--server vllm`: times no server", "Value": f"{served / plain:.2f}"})
    hold("under --server vllm: times no server", served / plain)


def test_what_skipping_a_known_prefix_saves_in_parsing(tmp_path, monkeypatch, show, hold):
    ours, seconds = tokenlane("qwen3"), defaultdict(list)
    for parser in (units.SharedPrefixes, lambda: None) * 4:
        monkeypatch.setattr(units, "SharedPrefixes", parser)
        path = workloads.write(tmp_path / "requests.jsonl", workloads.long(250, next(seeds), 90))
        seconds[parser].append(timed(ours.report, path)[0])
    skipping, whole = map(min, seconds.values())
    name = "long 90%: gain from not parsing a known prefix"
    show("ratios", {"Figure": name, "Value": f"{whole / skipping:.2f}"})
    hold(name, whole / skipping)


@pytest.mark.parametrize(
    ("backend", "cache", "seen"),
    # The default, native with the cache, is among the workloads above.
    list(itertools.product(("native", "fastokens", "reference"), ("on", "off"), (0, 90)))[2:],
)
def test_long_on_each_backend(benchmark, tmp_path, show, backend, cache, seen):
    share = {"native": 4, "fastokens": 4, "reference": 50}[backend]
    took = measure(benchmark, tmp_path, "qwen3", f"long {seen}%", 1, share, backend=backend, no_cache=cache == "off")
    show("long, on qwen3: each request", {"Backend": backend, "Cache": cache, "Seen": f"{seen}%", **line(took)})
