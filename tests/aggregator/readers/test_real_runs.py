"""Real output of eight load testers, against each tool's own summary of it."""

import functools
import json

import pytest

from tests.fixtures import fixture
from tests.models import model
from tests.support import codes, read_lines
from tokenlane import open_run

CLOSE = 1e-4
PERCENTILES = (50, 90, 95, 99)


@functools.cache
def opened(name, loader="transformers", **more):
    return open_run(fixture(f"runs/{name}"), tokenizer=model("smollm2"), loader=loader, shards=0, **more)


def figures(name, definition):
    data = opened(name, definition=definition).report().to_dict()
    assert data["complete"] and not data["requests"]["uncounted"], data["warnings"]
    assert "summary_differs" not in codes(data), data["warnings"]
    return data


def summary(name):
    return json.loads(fixture(f"runs/{name}").read_text())


def check(ours, theirs, scale=1):
    """Counts and totals of tokens are exact."""
    for name, value in theirs.items():
        if name == "count" or (name == "total" and isinstance(ours[name], int)):
            assert ours[name] == value, name
        else:
            assert ours[name] == pytest.approx(value * scale, rel=CLOSE), name


@pytest.mark.parametrize("name", ["mlperf-messages", "mlperf-prompts", "mlperf-tools"])
def test_mlperf(name):
    data = figures(name, "mlperf")
    theirs = {metric["name"]: metric for metric in summary(f"{name}/final_snapshot.json")["metrics"]}
    assert data["requests"]["total"] == theirs["tracked_samples_issued"]["value"]
    assert data["requests"]["failed"] == theirs["tracked_samples_failed"]["value"]
    names = {"isl": "isl", "osl": "osl", "ttft_ms": "ttft_ns", "tpot_ms": "tpot_ns", "e2e_ms": "sample_latency_ns"}
    for ours, tag in (names | {"chunk_gap_ms": "chunk_delta_ns"}).items():
        series = theirs[tag]
        expected = {"count": series["count"]}
        if series["count"]:
            expected |= {key: series[key] for key in ("total", "min", "max")}
            expected |= {f"p{p}": series["percentiles"][f"{p}.0"] for p in PERCENTILES}
        check(data["metrics"][ours], expected, 1e-6 if tag.endswith("_ns") else 1)


@pytest.mark.parametrize("name", ["aiperf", "aiperf/profile_export_raw.jsonl", "aiperf/profile_export.jsonl"])
def test_aiperf(name):
    data, theirs = figures(name, "aiperf"), summary("aiperf/profile_export_aiperf.json")
    assert data["requests"]["ok"] == theirs["request_count"]["avg"]
    assert data["requests"]["failed"] == theirs["error_request_count"]["avg"]
    for ours, tag in {
        "isl": "input_sequence_length",
        "osl": "output_sequence_length",
        "ttft_ms": "time_to_first_token",
        "tpot_ms": "inter_token_latency",
        "e2e_ms": "request_latency",
        "chunk_gap_ms": "inter_chunk_latency",
    }.items():
        series = theirs[tag] | {"total": theirs[tag]["sum"], "mean": theirs[tag]["avg"]}
        keys = ("count", "total", "mean", "min", "max", *(f"p{p}" for p in PERCENTILES))
        check(data["metrics"][ours], {key: series[key] for key in keys})


def test_guidellm():
    data, theirs = figures("guidellm", "guidellm"), summary("guidellm/benchmarks.json")["benchmarks"][0]
    requests = theirs["requests"]["successful"]
    assert data["requests"]["ok"] == len(requests)
    for ours, tag, field in [
        ("isl", "prompt_token_count", "prompt_tokens"),
        ("osl", "output_token_count", "output_tokens"),
        ("ttft_ms", "time_to_first_token_ms", "time_to_first_token_ms"),
        ("tpot_ms", "time_per_output_token_ms", "time_per_output_token_ms"),
    ]:
        series = theirs["metrics"][tag]["successful"]
        total = {"total": series["total_sum"]} if ours in ("isl", "osl") else {}
        check(data["metrics"][ours], {key: series[key] for key in ("mean", "min", "max")} | total)
        ranked = sorted({request[field] for request in requests})
        for p in PERCENTILES:
            rank = ranked.index(series["percentiles"][f"p{p}"])
            near = [pytest.approx(value, rel=CLOSE) for value in ranked[max(0, rank - 1) : rank + 1]]
            assert data["metrics"][ours][f"p{p}"] in near


def test_inference_perf():
    data = figures("inference-perf", "inference-perf")
    theirs = summary("inference-perf/summary_lifecycle_metrics.json")["successes"]
    assert data["requests"]["ok"] == theirs["count"]
    assert data["metrics"]["isl"]["total"] == theirs["prompt_tokens"]["total"]
    assert data["metrics"]["osl"]["total"] == round(theirs["output_len"]["mean"] * theirs["count"])
    for ours, series, scale in [
        ("isl", theirs["prompt_tokens"], 1),
        ("osl", theirs["output_len"], 1),
        ("ttft_ms", theirs["latency"]["time_to_first_token"], 1e3),
        ("tpot_ms", theirs["latency"]["time_per_output_token"], 1e3),
        ("e2e_ms", theirs["latency"]["request_latency"], 1e3),
    ]:
        expected = {key: series[key] for key in ("mean", "min", "max", "p90", "p95", "p99")}
        check(data["metrics"][ours], expected | {"p50": series["median"]}, scale)


def test_evalscope():
    data, theirs = figures("evalscope", "evalscope"), summary("evalscope/benchmark_summary.json")
    assert data["requests"]["ok"] == data["requests"]["total"] == theirs["Success Requests"]
    names = {"isl": "Input Tokens", "osl": "Output Tokens", "ttft_ms": "TTFT (ms)", "tpot_ms": "TPOT (ms)"}
    for ours, name in (names | {"chunk_gap_ms": "ITL (ms)"}).items():
        check(data["metrics"][ours], {"mean": theirs[f"Avg {name}"]})
    check(data["metrics"]["e2e_ms"], {"mean": theirs["Avg Latency (s)"]}, 1e3)
    rates = {"requests_per_s": "Req Throughput (req/s)", "output_tokens_per_s": "Output Throughput (tok/s)"}
    check(data["throughput"], {ours: theirs[name] for ours, name in rates.items()})


def test_genai_bench():
    data = open_run(fixture("runs/genai-bench"), shards=0).report(definition="genai-bench").to_dict()
    theirs = summary("genai-bench/D16_8_text-to-text_num_concurrency_2_time_20s.json")["aggregated_metrics"]
    assert data["complete"] and "summary_differs" not in codes(data)
    assert data["requests"]["ok"] == theirs["num_completed_requests"]
    names = {"isl": "num_input_tokens", "osl": "num_output_tokens", "ttft_ms": "ttft", "tpot_ms": "tpot"}
    for ours, name in (names | {"e2e_ms": "e2e_latency"}).items():
        expected = {key: theirs["stats"][name][key] for key in ("mean", "min", "max", *(f"p{p}" for p in PERCENTILES))}
        check(data["metrics"][ours], expected, 1e3 if ours.endswith("_ms") else 1)
    rates = {"requests_per_s": "requests_per_second", "output_tokens_per_s": "mean_output_throughput_tokens_per_s"}
    check(data["throughput"], {ours: theirs[name] for ours, name in rates.items()})


def levels(name):
    """Yield our figures and the tool's for each run in a file of vLLM or SGLang, which is its own summary."""
    path = fixture(f"runs/{name}")
    run = open_run(path, shards=0)
    for number, theirs in enumerate(read_lines(path), 1):
        data = run.report(definition="vllm", where=f"run={number}").to_dict()
        assert data["complete"] and "summary_differs" not in codes(data), data["warnings"]
        assert (data["requests"]["ok"], data["requests"]["failed"]) == (theirs["completed"], theirs.get("failed", 0))
        assert data["metrics"]["osl"]["total"] == theirs["total_output_tokens"]
        yield data, theirs


def statistics(theirs, tag):
    return {name: theirs[f"{name.replace('p50', 'median')}_{tag}_ms"] for name in ("mean", "p50", "p90", "p99")}


RUST = "vllm-rust/sweep/openai-infqps-concurrency{}-smollm2-20261225-173119.json"


@pytest.mark.parametrize("name", ["vllm/completions-appended.json", *map(RUST.format, (1, 2, 4))])
def test_vllm(name):
    found = list(levels(name))
    assert len(found) == (2 if "appended" in name else 1)
    for data, theirs in found:
        waits = [wait for wait, error in zip(theirs["queue_times"], theirs["errors"], strict=True) if not error]
        assert data["metrics"]["send_delay_ms"]["mean"] == pytest.approx(1e3 * sum(waits) / len(waits), abs=1e-5)
        assert ("behind_schedule" in codes(data)) == (theirs["request_rate"] != "inf")
        assert data["metrics"]["isl"]["total"] == theirs["total_input_tokens"]
        for ours, tag in {"ttft_ms": "ttft", "tpot_ms": "tpot", "chunk_gap_ms": "itl", "e2e_ms": "e2el"}.items():
            check(data["metrics"][ours], statistics(theirs, tag))


@pytest.mark.parametrize("name", ["chat", "chat-usage", "completions-appended", "multiturn", "nostream"])
def test_sglang(name):
    found = list(levels(f"sglang/{name}.jsonl"))
    assert len(found) == (2 if "appended" in name else 1)
    for data, theirs in found:
        # Its `total_input_tokens` is what the dataset asked for, and `input_lens` what the server counted.
        assert data["metrics"]["isl"]["total"] == sum(theirs["input_lens"])
        rates = {"requests_per_s": theirs["request_throughput"], "output_tokens_per_s": theirs["output_throughput"]}
        check(data["throughput"], rates | {"duration_s": theirs["duration"]})
        if name == "nostream":
            check(data["metrics"]["e2e_ms"], statistics(theirs, "e2e_latency"))
            assert data["metrics"]["ttft_ms"]["count"] == data["metrics"]["tpot_ms"]["count"] == 0
            continue
        check(data["metrics"]["ttft_ms"], statistics(theirs, "ttft"))
        check(data["metrics"]["chunk_gap_ms"], statistics(theirs, "itl"))
        # SGLang's clock runs on to the frame that closes the stream, whose time is not in the file.
        for ours, tag in {"tpot_ms": "tpot", "e2e_ms": "e2e_latency"}.items():
            for key, value in statistics(theirs, tag).items():
                assert 0.99 * value < data["metrics"][ours][key] <= value, (ours, key)


@pytest.mark.parametrize("name", ["chat", "completions-appended", "multiturn"])
def test_by_default_sglangs_replies_are_recounted_to_its_own_recount(name):
    rows = opened(f"sglang/{name}.jsonl").query("select osl, osl_source from requests")
    theirs = read_lines(fixture(f"runs/sglang/{name}.jsonl"))
    assert {row["osl_source"] for row in rows} == {"client"}
    assert sum(row["osl"] for row in rows) == sum(run["total_output_tokens_retokenized"] for run in theirs)


def test_by_default_reasoning_and_calls_are_counted():
    run = opened("mlperf-tools", "file")
    events = read_lines(fixture("runs/mlperf-tools/events.jsonl"))
    rich = [e["sample_uuid"] for e in events if e["event_type"] == "sample.complete" and any((e["data"] or [])[2:])]
    assert rich and all(run.get(id).osl and run.get(id).tpot_ms for id in rich)
    assert "no_finish_reason" in codes(run.report().to_dict())


@pytest.mark.parametrize(
    ("name", "source", "has_gaps"),
    [("mlperf-messages", "estimate", False), ("mlperf-prompts", "client", True), ("guidellm", "estimate", False)],
)
def test_by_default_every_reply_has_a_tpot(name, source, has_gaps):
    run = opened(name, "file")
    assert run.query("select distinct tpot_source from requests where status = 'ok'") == [{"tpot_source": source}]
    assert bool(run.report().to_dict()["metrics"]["chunk_gap_ms"]["count"]) == has_gaps


@pytest.mark.parametrize("name", ["aiperf", "guidellm", "inference-perf", "evalscope"])
def test_by_default_a_prompt_is_recounted_to_the_servers_figure(name):
    rows = opened(name, "file").query("select isl, server_isl, isl_source from requests where status = 'ok'")
    assert rows and all(row["isl"] == row["server_isl"] and row["isl_source"] == "client" for row in rows)


def test_aiperfs_folder_needs_no_tokenizer():
    data = open_run(fixture("runs/aiperf")).report(definition="aiperf").to_dict()
    assert data["complete"] and "no_prompt_text" in codes(data)
    assert data["metrics"]["isl"]["total"] == summary("aiperf/profile_export_aiperf.json")["total_isl"]["avg"]


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("aiperf/profile_export_aiperf.json", "--export-level raw"),
        ("inference-perf/summary_lifecycle_metrics.json", "per_request: true"),
        ("mlperf-tools/final_snapshot.json", "events.jsonl"),
        ("evalscope/benchmark_summary.json", "benchmark_data.db"),
        ("evalscope/benchmark_args.json", "benchmark_data.db"),
        ("genai-bench/experiment_metadata.json", "--experiment-folder-name"),
        ("vllm-rust/multiturn.json", "none in multi-turn mode"),
    ],
)
def test_a_summary_names_the_way_to_the_requests(name, option):
    with pytest.raises(ValueError, match=f"is a summary.*{option}"):
        open_run(fixture(f"runs/{name}"))
