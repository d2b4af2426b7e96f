"""Replies that users of load testers have reported wrong figures for, each with its right result."""

import functools

import pytest
from pytest import approx

from aggregator.api.run import Run
from aggregator.api.sources import Sources
from aggregator.model.options import chosen_options
from tests.aggregator.report.records import message
from tests.fixtures import fixture
from tests.models import model
from tests.shards.folders import counter
from tests.support import codes, record, tokenlane, write_lines

TEN = approx(10)


@functools.cache
def opened(name, tokenizer="smollm2"):
    options = {"tokenizer": model(tokenizer), "shards": 0} if tokenizer else {"counts": "server", "shards": 0}
    loaded = counter(tokenizer) if tokenizer else None
    sources = Sources([fixture(f"faults/{name}.jsonl")], chosen_options(options), loaded=loaded)
    sources.count(temporary=True)
    return Run(sources)


def rows(name, tokenizer="smollm2"):
    return opened(name, tokenizer).query("from requests order by seq")


def reported(name, **options):
    return opened(name).report(**options).to_dict()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("abort", [{"status": "failed", "error_code": "server_error"}, *[{"status": "ok", "osl": 100}] * 3]),
        ("done-only", [{"status": "failed", "error_code": "no_choice"}, {"status": "ok", "e2e_ms": 1001}]),
        ("groq", [{"server_isl": 9, "server_osl": 11}, {"status": "failed", "error": "over_capacity"}]),
        ("llama-timings", [{"server_isl": 9, "cached_tokens": 5, "server_osl": 11}]),
        ("usage-reset", [{"isl": 800, "isl_source": "server", "server_osl": 5}]),
        ("usage-zeros", [{"server_isl": None, "server_osl": None, "osl": 5}]),
        ("choice-usage", [{"status": "unfinished", "server_osl": 10, "tpot_ms": TEN}]),
        ("side-event", [{"osl": 5, "tpot_ms": TEN, "problem": None}]),
        ("audio-in-content", [{"osl": 5, "tpot_ms": TEN}]),
        ("stop-holdback", [{"ttft_ms": 100, "osl": 10, "tpot_ms": TEN}]),
        ("empty-text-tail", [{"osl": 10, "tpot_ms": TEN, "tpot_source": "client", "chunks": 100}]),
        ("whitespace-run", [{"tpot_ms": TEN, "tpot_source": "estimate"}]),
        ("token-ids", [{"isl": 3, "osl": 10, "tpot_ms": TEN, "tpot_source": "client"}] * 2),
        ("echo", [{"osl": 10, "tpot_ms": TEN}]),
        ("additive-reasoning", [{"server_osl": 60, "osl": 60, "tpot_ms": TEN}]),
        ("additive-hidden", [{"server_osl": 510, "osl": 10, "tpot_ms": TEN}]),
        ("summarized-thinking", [{"ttft_ms": 100, "tpot_ms": TEN}]),
        ("reasoning-details", [{"osl": 60, "ttft_ms": 100, "first_answer_ms": 600}]),
        ("inline-think", [{"ttft_ms": 100, "first_answer_ms": 620, "reasoning_tokens": 50}]),
        ("embedding", [{"status": "ok", "isl": 2, "osl": None, "problem": None}]),
        ("gemini", [{"status": "ok", "osl": 2, "ttft_ms": 100, "isl": 1, "isl_source": "server", "server_osl": 2}]),
        ("ollama", [{"status": "ok", "osl": 1, "server_osl": 2, "ttft_ms": 100, "problem": None}]),
        ("sglang-generate", [{"isl": 1, "osl": 10, "tpot_ms": TEN, "max_tokens": 10}]),
        ("unknown-api", [{"status": "ok", "osl": 2, "error": None}]),
    ],
)
def test_rows(name, expected):
    assert [{key: row[key] for key in right} for row, right in zip(rows(name), expected, strict=True)] == expected


@pytest.mark.parametrize("tokenizer", ["smollm2", None])
@pytest.mark.parametrize(
    ("name", "osl"),
    [
        ("empty-text-tail", 100),
        ("additive-reasoning", 60),
        ("additive-hidden", 510),
        ("stop-holdback", 10),
        ("token-ids", 10),
        ("groq", 11),
        ("summarized-thinking", None),
    ],
)
def test_the_servers_count_gives_the_same_pace(name, osl, tokenizer):
    metrics = opened(name, tokenizer).report(counts="server").metrics
    assert metrics.tpot_ms.mean == TEN
    assert osl in (None, metrics.osl.mean)


def test_failures_stay_out_of_the_statistics():
    assert reported("abort")["metrics"]["osl"]["mean"] == 100
    assert reported("done-only")["metrics"]["e2e_ms"]["mean"] == 1001


def test_usage_of_all_zeros_is_no_usage():
    data = reported("usage-zeros", counts="server")
    assert not data["complete"] and "sent no usage" in message(data, "uncounted")


def test_running_usage_of_each_choice_is_added_up():
    assert reported("choice-usage", counts="server")["throughput"]["output_tokens_per_s"] == approx(50)


def test_missing_choices_are_a_warning():
    data = reported("missing-choices")
    assert data["metrics"]["requested_osl"]["mean"] == 20 and "missing_choices" in codes(data)


def test_a_call_whose_index_drifts_is_one_call():
    assert rows("call-index-drifts", "qwen3")[0]["osl"] == 18


def test_tokens_that_merge_are_a_warning():
    assert "run of spaces" in message(reported("whitespace-run"), "estimates")


def test_a_reply_that_stops_under_ignore_eos_is_named():
    assert message(reported("ignore-eos-short"), "stopped_early").startswith("1 request (short)")
    assert "stopped_early" not in codes(reported("empty-text-tail"))


@pytest.mark.parametrize("counts", ["client", "server"])
def test_embeddings_are_complete_without_output(counts):
    assert reported("embedding", counts=counts)["complete"]


def test_an_unknown_api_is_uncounted_and_shown(tiny, tmp_path):
    line = record("a", chunks=[{"t_ns": 1, "sse": 'data: {"piece": {"said": " a"}}\n\n'}])
    done = tokenlane("report", write_lines(tmp_path / "r.jsonl", [line]), "-t", tiny, status=3)
    assert 'its first frame begins: {"piece": {"said"' in done.stderr
