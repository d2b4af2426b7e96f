"""Replies of odd shapes, after public bug reports and the APIs' own sources, each with its right result."""

import pytest
from pytest import approx

from tests.aggregator.counting.test_faults import opened, reported, rows
from tests.aggregator.report.records import message
from tests.fixtures import fixture
from tests.models import model
from tests.support import codes, frame, record, write_lines
from tokenlane import Aggregator, open_run

TEN = approx(10)
PACED = {"status": "ok", "osl": 10, "osl_source": "client", "tpot_ms": TEN, "tpot_source": "client"}
FAILED = {"status": "failed"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("burst", [{"osl": 30, "tpot_ms": None, "caveats": "buffered_chunks"}]),
        ("cumulative-deltas", [PACED]),
        ("choice-index-drifts", [PACED | {"choices": 1}]),
        ("other-think-tags", [{"first_answer_ms": 320, "reasoning_tokens": 20}] * 2),
        ("empty-200", [PACED, FAILED]),
        ("native-finish-error", [PACED, FAILED]),
        ("vendor-error-body", [PACED, FAILED]),
        ("cached-apart", [{"server_isl": 200, "cached_tokens": 180}]),
        ("cache-write", [{"server_isl": 200, "server_osl": 10, "server_reasoning_tokens": None}]),
        ("ollama-cached", [{"cached_tokens": 150}]),
        ("finish-reasons-gemini", [{"status": "ok", "osl": 20}, FAILED, FAILED, FAILED]),
        ("native-apis", [PACED | {"ttft_ms": 50}] * 3),
    ],
)
def test_rows(name, expected):
    assert [{key: row[key] for key in right} for row, right in zip(rows(name), expected, strict=True)] == expected


@pytest.mark.parametrize("name", ["empty-200", "native-finish-error", "vendor-error-body"])
def test_a_failure_with_status_200_is_in_no_statistic(name):
    data = reported(name)
    assert data["complete"] and [data["metrics"][it]["mean"] for it in ("osl", "e2e_ms")] == [10, 190]


@pytest.mark.parametrize(("name", "rate"), [("cached-apart", 0.9), ("ollama-cached", 0.75)])
def test_the_cache_hit_rate(name, rate):
    data = reported(name)
    assert data["cache_hit_rate"] == rate and "count_mismatch" not in codes(data)


def test_tokens_written_to_the_cache_are_no_reasoning():
    assert "hidden_reasoning" not in codes(reported("cache-write", counts="server"))


def test_a_fast_server_and_a_repeated_word_are_left_alone(tiny, tmp_path):
    line = record("a", ttft_ms=5, tpot_ms=0.3, tokens=30)
    line["chunks"] = [{"t_ns": it["t_ns"], "sse": frame(content=" a").decode()} for it in line["chunks"]]
    line["chunks"].append({"t_ns": line["end_ns"], "sse": frame("stop").decode()})
    row = open_run(write_lines(tmp_path / "r.jsonl", [line]), tokenizer=tiny, shards=0).get("a")
    assert (row.osl, row.tpot_ms, row.tpot_source) == (30, approx(0.3), "client")


def test_a_reply_with_usage_of_an_api_that_is_not_known_has_not_failed():
    data = reported("unknown-usage")
    assert (data["requests"]["ok"], data["complete"]) == (5, False)


def test_a_finish_reason_that_no_api_has_is_never_ok_in_silence(tiny, tmp_path):
    assert [row["status"] for row in rows("finish-reasons-unknown")] == ["ok", "failed"]
    run = open_run(write_lines(tmp_path / "r.jsonl", [record("a", finish_reason="tired")]), tokenizer=tiny, shards=0)
    assert "'tired'" in message(run.report().to_dict(), "unknown_finish_reason")
    assert run.get("a").osl_source == "estimate"


def test_a_full_context_window_is_a_limit():
    data = reported("finish-reasons-anthropic", counts="server", by="reason")
    assert [group["metrics"]["tpot_ms"]["mean"] for group in data["groups"]] == [approx(9)] * 2
    assert "end_of_sequence" not in [cause["cause"] for cause in data["audit"]["osl"]["causes"]]


def test_a_calls_namespace_is_part_of_its_name():
    run = open_run(fixture("faults/responses-namespace.jsonl"), tokenizer=model("qwen3"), server="vllm", shards=0)
    assert run.query("select isl, osl from requests") == [{"isl": 49, "osl": 25}] * 2


def test_a_body_may_begin_with_a_byte_order_mark():
    with Aggregator(model("smollm2"), live="off", shards=0) as agg:
        agg.request(fixture("faults/bom-body.json").read_bytes(), id="a").finish()
        assert agg.drain().metrics.isl.mean == 31


def test_a_runners_own_record_gets_no_warning_about_a_file():
    assert "GuideLLM" not in str(reported("unseen-tokens")["warnings"])


def test_show_says_that_nothing_was_cached():
    missed, unsaid = (str(opened("show-cached-zero").show(id)) for id in ("miss", "unsaid"))
    assert "0 from the server's cache" in missed and "the server's cache" not in unsaid
