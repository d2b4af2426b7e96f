import json
import random

import numpy as np
import pytest

from aggregator.figures.definitions import DEFINITIONS
from aggregator.figures.stats import Histogram, summarize
from aggregator.report import build, groups
from aggregator.report import row_set as frame
from tests.aggregator.readers import samples
from tests.aggregator.report.records import audited, closed_loop, usage
from tests.support import MS, codes, record
from tokenlane import SetupError

PERCENTILES = (50, 90, 95, 99)
EVERYTHING = {"slo": "ttft_ms:1", "by": "source", "warmup": "0s", "slice": 1, "definition": "all", "where": "isl > 0"}


def test_metrics_of_one_request(report_of):
    chunks = [{"t_ns": (100 + 20 * n) * MS, "reasoning" if n < 3 else "content": " a"} for n in range(5)]
    metrics = report_of([record("a", chunks=chunks, end_ns=200 * MS, usage=usage(9, 5, cached=4))])["metrics"]
    means = {name: summary["mean"] for name, summary in metrics.items() if summary["count"] and name != "isl"}
    assert means == pytest.approx(
        {"osl": 5, "ttft_ms": 100, "tpot_ms": 20, "e2e_ms": 200, "chunk_gap_ms": 20, "first_answer_ms": 160}
        | {"tokens_per_s_per_user": 50, "reasoning_tokens": 3, "tool_call_tokens": 0, "cached_tokens": 4}
        | {"reusable_tokens": 0}
    )


def test_statistics_are_of_ok_requests_and_throughput_has_unfinished_tokens(report_of):
    lines = [record("ok", tpot_ms=100, tokens=10), record("cut", tokens=10, cancelled=True), record("bad", error="x")]
    data = report_of(lines)
    assert data["metrics"]["osl"]["total"] == 10 and data["metrics"]["chunk_gap_ms"]["count"] == 9
    assert data["throughput"]["output_tokens_per_s"] == 20 and data["throughput"]["requests_per_s"] == 1
    assert data["throughput"]["concurrency"] == pytest.approx(1 + 0.19 + 0.14)


@pytest.mark.parametrize("options", [{}, EVERYTHING, {"counts": "server"}])
@pytest.mark.parametrize(("lines", "code"), [([], "no_requests"), ([record("a", status=500)] * 6, "none_ok")])
def test_a_run_with_no_success_gives_nulls(run_of, lines, code, options):
    report = run_of(lines, **options).report()
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert codes(data) == [code] and data["complete"] == bool(lines)
    assert {value for summary in data["metrics"].values() for value in summary.values()} == {0, None}
    assert data["metrics"]["osl"]["total"] is data["throughput"]["output_tokens_per_s"] is None
    assert f"{len(lines)} total, 0 ok" in str(report)


def test_chosen_percentiles_apply_everywhere(run_of):
    lines = [record(str(n), ttft_ms=n + 1, tags={"t": "x"}) for n in range(101)]
    data = run_of(lines, definition="all").report(percentiles="25,99.9", by="t").to_dict()
    for part in (data, data["groups"][0], data["definitions"]["vllm"], data["definitions"]["vllm"]["groups"][0]):
        for name, summary in part["metrics"].items():
            assert list(summary)[6:] == ["p25", "p99.9", *["p50", "p10", "p1"] * (name == "tokens_per_s_per_user")]
        assert (part["metrics"]["ttft_ms"]["p25"], part["metrics"]["ttft_ms"]["p99.9"]) == pytest.approx((26, 100.9))


def test_goodput(run_of):
    whole = {"response": {"choices": [{"message": {"content": " a"}}]}, "chunks": []}
    run = run_of(
        [
            record("at both limits", ttft_ms=500, tpot_ms=50, tokens=11),
            record("no tpot", tokens=1),
            record("judged by e2e", end_ns=400 * MS, **whole),
            record("slow whole", end_ns=600 * MS, **whole),
            record("slow first", ttft_ms=501),
            record("slow pace", tpot_ms=51),
            record("failed", status=500),
            record("cancelled", cancelled=True),
        ]
    )
    expected = {
        "slo": {"ttft_ms": 500, "tpot_ms": 50},
        "good": 3,
        "share": 3 / 8,
        "cut_short": 1,
        "attainment": 3 / 7,
        "requests_per_s": 3,
        "output_tokens_per_s": 13,
        "missed": {"ttft_ms": 2, "tpot_ms": 1, "failed": 1, "unfinished": 1},
    }
    for slo in (["ttft_ms:500", "tpot_ms:50"], "ttft_ms:500, tpot_ms:50", {"ttft_ms": 500, "tpot_ms": 50}):
        assert run.report(slo=slo).to_dict()["goodput"] == expected
    assert run.report().to_dict()["goodput"] is None


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"slo": "ttft:500"}, "unknown SLO metric 'ttft'.*known: e2e_ms, first_answer_ms"),
        ({"slo": "ttft_ms"}, "like ttft_ms:500"),
        ({"slo": "ttft_ms:nan"}, "bad SLO"),
        ({"slo": {"ttft_ms": -1}}, "bad SLO"),
        ({"percentiles": "50,101"}, "from 0 to 100"),
        ({"percentiles": []}, "from 0 to 100"),
        ({"percentiles": "high"}, "percentiles"),
        ({"warmup": "soon"}, "like 30s"),
        ({"warmup": -1}, "like 30s"),
        ({"slice": 0}, "above zero"),
        ({"definition": "mine"}, "known: aiperf, all, default"),
        ({"where": "isl >"}, "neither TAG=VALUE nor one SQL condition"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(run_of, options, said):
    with pytest.raises(SetupError, match=said):
        run_of([], tokenizer="not/loaded", **options)


def test_errors_by_kind(report_of):
    errors = [
        *[{"status": 429, "error": f"retry in {n} s"} for n in range(4)],
        *[{"error": f"ReadTimeout: after {n} s"} for n in range(3)],
        *[{"error": f"worker {n} lost request a{n}f"} for n in range(2)],
        {"error": "the connection was reset"},
        {"error": "zebras"},
    ]
    data = report_of([record(str(n), **fields) for n, fields in enumerate(errors)])
    assert [(error["kind"], error["requests"]) for error in data["errors"]] == [
        *[("HTTP 429", 4), ("ReadTimeout", 3), ("other", 2), ("connection", 1), ("other", 1)]
    ]
    assert data["errors"][2] == {
        "kind": "other",
        "requests": 2,
        "message": "worker 0 lost request a0f",
        "examples": ["7", "8"],
    }


def test_errors_of_many_kinds_still_add_up(report_of):
    data = report_of([record("a", error="x" * (n + 1)) for n in range(40)])
    assert len(data["errors"]) == 21 and sum(error["requests"] for error in data["errors"]) == 40


def test_all_definitions_are_each_as_alone(run_of):
    lines = [audited(n, osl=3 + n, more_out=1, finish_reason="stop", ttft_ms=10 * n + 1) for n in range(9)]
    run = run_of([*lines, record("bad", error="x")], definition="all", warmup=2)
    report = run.report()
    data = report.to_dict()
    assert list(data["definitions"]) == list(DEFINITIONS)
    assert data["metrics"] == run.report(definition="default").to_dict()["metrics"]
    for name, entry in data["definitions"].items():
        alone = run.report(definition=name).to_dict()
        assert entry["metrics"].items() <= alone["metrics"].items() and entry["throughput"] == alone["throughput"]
        assert entry["why"] in " ".join(str(report).split())
    counts = {name: entry["metrics"]["ttft_ms"]["count"] for name, entry in data["definitions"].items()}
    assert (counts["default"], counts["mlperf"]) == (7, 8)


def test_a_weight_is_a_value_repeated():
    generator = np.random.default_rng(1)
    values, weights = generator.random(50), generator.integers(0, 30, 50)
    weighted = summarize(values, PERCENTILES, "inverted_cdf", weights=weights.astype(float))
    repeated = summarize(np.repeat(values, weights), PERCENTILES, method="inverted_cdf")
    own = {"count": np.count_nonzero(weights), "total": values[weights > 0].sum()}
    assert weighted == pytest.approx(repeated | own)


def test_guidellm_weighs_tpot_by_tokens(report_of):
    lines = [record("a", ttft_ms=10, tpot_ms=10, tokens=9), record("b", ttft_ms=110, tokens=1)]
    tpot = report_of(lines, definition="guidellm")["metrics"]["tpot_ms"]
    assert (tpot["mean"], tpot["std"], tpot["p50"], tpot["p95"]) == pytest.approx((20, 30, 10, 110))


def test_a_histogram_is_within_its_precision():
    values = np.random.default_rng(2).lognormal(3, 2, 5000)
    histogram = Histogram(0.005)
    for part in np.array_split(values, 7):
        histogram.add(part)
    found, exact = histogram.summarize(PERCENTILES), summarize(values, PERCENTILES, method="nearest")
    assert found == pytest.approx(exact | {"precision": 0.005}, rel=0.005)
    assert found["std"] == pytest.approx(exact["std"])


def test_figures_do_not_depend_on_how_rows_are_batched(run_of, monkeypatch):
    chance = random.Random(3)
    lines = closed_loop(5, 60, request={"prompt": " a" * 15_000})  # enough for several files
    lines = [line | {"tags": {"side": chance.choice("lr")}, "cancelled": chance.random() < 0.1} for line in lines]
    run = run_of(lines, by="side", where="id not like '%7'", warmup=5)
    together = run.report().to_dict()
    monkeypatch.setattr(frame, "_BATCH_ROWS", 1)
    assert run.report().to_dict() == together
    monkeypatch.setattr(groups, "_EXACT_GAPS", 1)
    gaps = run.report().to_dict()["metrics"]["chunk_gap_ms"]
    assert gaps == pytest.approx(together["metrics"]["chunk_gap_ms"] | {"precision": 0.001}, rel=0.001)


def test_a_large_report_is_the_same_from_a_shard(run_of, monkeypatch):
    run = run_of(closed_loop(2, 5, tags={"t": "x"}), shards=None, by="t", where="osl > 1", slo={"e2e_ms": 5})
    here = run.report().to_dict()
    monkeypatch.setattr(build, "_ROWS_IN_PROCESS", 1)
    monkeypatch.setattr(build, "compute", None)
    assert run.report().to_dict() == here
    with pytest.raises(SetupError, match="unknown tag 'u'"):
        run.report(by="u")


def test_a_file_without_start_times_takes_its_own_duration(run_of):
    arrays = {
        "input_lens": 3,
        "output_lens": 3,
        "ttfts": 0.5,
        "itls": [0.25, 0.25],
        "generated_texts": " a a a",
        "errors": "",
    }
    sglang = {"duration": 2.0, "total_output_tokens_retokenized": 12} | {
        name: [value] * 4 for name, value in arrays.items()
    }
    run = run_of([sglang])
    data = run.report().to_dict()
    assert [data["throughput"][name] for name in ("duration_s", "output_tokens_per_s", "concurrency")] == [2, 6, 2]
    assert (data["slices"], data["steady_state"], data["metrics"]["chunk_gap_ms"]["mean"]) == ([], None, 250)
    assert "no_start_times" in codes(data) and "estimates" not in codes(data)
    cut = run.report(warmup=1).to_dict()
    assert (cut["requests"]["ok"], cut["throughput"]["output_tokens_per_s"]) == (3, None)
    with pytest.raises(SetupError, match="needs start times"):
        run.report(warmup="1s")


def test_runs_without_start_times_each_have_their_own_duration(tmp_path):
    run = samples.load(tmp_path, [samples.sglang(2), samples.sglang(2, request_rate=3)], counts="server")
    data = run.report(by="run").to_dict()
    assert [part["throughput"]["duration_s"] for part in (data, *data["groups"])] == [None, 2.5, 2.5]
