"""A file's figure keeps its own name, and a file is held to its own summary."""

import base64
import json
import pickle
import shutil
import sqlite3
from contextlib import closing

import pytest
from pytest import approx

from tests.aggregator.readers import samples
from tests.aggregator.readers.samples import load, rows
from tests.fixtures import fixture
from tests.models import model
from tests.support import codes
from tokenlane import TokenCounter, open_run

# How a file may be counted.
WAYS = {"tokenizer": (True, "client"), "no tokenizer": (False, "client"), "server": (False, "server")}
every_way = pytest.mark.parametrize("way", [*WAYS, "both"])


def fault(name, way="tokenizer", **options):
    tokenized, counts = WAYS.get(way, (True, "server"))
    tokenizer = model("smollm2") if tokenized else None
    run = open_run(fixture(f"faults/{name}"), tokenizer=tokenizer, counts=counts, shards=0, **options)
    return run, run.report().to_dict()


def means(data, *names):
    return tuple(data["metrics"][name]["mean"] for name in names)


def message(data, code):
    (found,) = (warning["message"] for warning in data["warnings"] if warning["code"] == code)
    return found


@every_way
def test_vllm_text_that_lacks_the_reasoning(way):
    _, data = fault("vllm-reasoning.json", way)
    assert means(data, "osl", "tpot_ms") == approx((100, 10)) and data["complete"]


def test_vllm_whose_first_gap_is_the_ttft():
    _, data = fault("vllm-ttft-in-itls.json")
    assert means(data, "ttft_ms", "tpot_ms", "e2e_ms") == approx((500, 10, 590))
    assert "summary_differs" not in codes(data)


def test_vllm_without_usage_whose_length_lacks_the_reasoning_too(tmp_path, tiny):
    run = load(tmp_path, [samples.vllm(1, output_lens=[5], itls=[[0.01] * 40])], tiny)
    assert rows(run, "tpot_ms, tpot_source") == [(approx(10), "estimate")]
    assert "partial_reply_text" in codes(run.report().to_dict())


@every_way
def test_sglang_slot_with_no_first_token(way):
    run, data = fault("sglang-no-first-token.jsonl", way)
    assert rows(run, "osl, e2e_ms, server_osl") == [(10, approx(990), None), (None, None, None)]
    assert means(data, "osl", "e2e_ms") == approx((10, 990)) and "no chunk and no text" in message(data, "uncounted")


@every_way
def test_sglang_length_that_was_only_requested(way):
    run, data = fault("sglang-requested-length.jsonl", way)
    source = "client" if way in ("tokenizer", "both") else "estimate"
    assert set(rows(run, "server_osl, file_osl, osl_source")) == {(None, 500, source)}
    assert means(data, "osl", "tpot_ms") == approx((10, 10)) and "fewer_tokens_than_listed" in codes(data)


@pytest.mark.parametrize(("length", "expected"), [(20, (20, "file")), (500, (20, "estimate"))])
def test_sglang_chunks_of_several_tokens(tmp_path, length, expected):
    run = load(tmp_path, [samples.sglang(1, output_lens=[length], total_output_tokens_retokenized=20)])
    assert rows(run, "osl, osl_source") == [expected]


@every_way
def test_sglang_gaps_that_were_split_evenly(way):
    _, data = fault("sglang-split-gaps.jsonl", way)
    assert means(data, "osl", "tpot_ms") == approx((41, 10)) and data["metrics"]["chunk_gap_ms"]["count"] == 0


def test_sglang_native_gaps_tell_the_first_chunks_tokens(tmp_path):
    run = load(tmp_path, [samples.sglang(1, backend="sglang", output_lens=[8])])
    assert rows(run, "server_osl, first_chunk_tokens, tpot_ms, tpot_source") == [(8, 4, approx(10), "server")]


@every_way
def test_sglang_embeddings(way):
    run, data = fault("sglang-embedding.jsonl", way)
    assert rows(run, "status, isl, osl, e2e_ms") == [("ok", 9, None, None)]
    assert data["complete"] and data["throughput"]["requests_per_s"] == 1


@pytest.mark.parametrize(("length", "expected"), [(5, (None, 100)), (1, (100, 100))])
def test_sglang_without_gaps_was_not_streamed_unless_it_asked_for_one_token(tmp_path, length, expected):
    run = load(tmp_path, [samples.sglang(1, output_lens=[length], itls=[[]])])
    assert rows(run, "ttft_ms, e2e_ms") == [approx(expected)]


def test_guidellm_sample_has_no_throughput():
    _, data = fault("guidellm-sampled.json")
    assert data["throughput"]["requests_per_s"] is None and not data["slices"]
    assert means(data, "ttft_ms", "e2e_ms") == approx((100, 1000))
    assert "sampled_requests" in codes(data) and "keeps 2 of its 10" in message(data, "unreadable")


def test_aiperf_counts_the_system_text_of_a_messages_body():
    system = json.loads(fixture("faults/aiperf-messages.jsonl").read_text())["payload"]["system"]
    _, data = fault("aiperf-messages.jsonl", definition="aiperf")
    assert list(means(data, "isl")) == TokenCounter(model("smollm2")).count([f"{system} Hi"])


@pytest.mark.parametrize(
    ("stated", "differs"),
    [
        ({"mean_ttft_ms": 100.9, "mean_tpot_ms": 8.0, "total_output_tokens": 18}, None),
        ({"mean_ttft_ms": 101.2}, "mean TTFT (ms) is 101.2 in the summary but 100.0 from the requests"),
        ({"mean_tpot_ms": 10}, "mean TPOT (ms) is 10.00 in the summary but 8.00"),
        ({"total_output_tokens": 19}, "total OSL is 19 in the summary but 18"),
        ({"completed": 4}, "successful requests is 4 in the summary but 3"),
        ({"mean_ttft_ms": float("nan"), "mean_tpot_ms": None, "mean_e2el_ms": "slow"}, None),
    ],
)
def test_a_summary_is_recomputed_under_its_tools_definition(tmp_path, tiny, stated, differs):
    data = load(tmp_path, [samples.vllm(**stated)], tiny).report().to_dict()
    assert data["complete"] and means(data, "tpot_ms") == approx((10,))
    assert differs in message(data, "summary_differs") if differs else "summary_differs" not in codes(data)


def test_each_run_that_a_report_covers_is_checked_whole(tmp_path):
    (tmp_path / "a.json").write_bytes(samples.lines([samples.vllm(2, mean_ttft_ms=100)]))
    (tmp_path / "b.json").write_bytes(samples.lines([samples.vllm(), samples.vllm(mean_ttft_ms=50), samples.vllm()]))
    run = open_run(tmp_path, shards=0)
    for options in ({}, {"where": "run=2", "warmup": 1}, {"definition": "guidellm", "counts": "server"}):
        found = message(run.report(**options).to_dict(), "summary_differs")
        assert "b.json" in found and found.count("in the summary") == 1 and "in run 2, mean TTFT" in found
    assert "summary_differs" not in codes(run.report(where="run!=2").to_dict())


def test_a_damaged_file_is_not_held_to_its_summary(tmp_path):
    data = load(tmp_path, [samples.vllm(itls=["x", [], []])]).report().to_dict()
    assert "unreadable" in codes(data) and "summary_differs" not in codes(data)


def test_vllm_metadata_becomes_tags(tmp_path):
    run = load(tmp_path, [samples.vllm(1, date="20260101", backend="openai", tp="8", gpu="H100", run="nightly")])
    tags = {"tp": "8", "gpu": "H100", "metadata_run": "nightly", "run": "1", "request_rate": "inf"}
    assert rows(run, "tags") == [(tags,)]


@pytest.mark.parametrize("counts", ["client", "server"])
def test_vllm_embeddings(tmp_path, counts):
    about = {"model_id": "m", "duration": 2.0, "completed": 1, "total_token_throughput": 4.5}
    arrays = {"input_lens": [9, 9], "latencies": [0.2, 0.0], "errors": ["", "Bad Gateway"]}
    run = load(tmp_path, [about | arrays], counts=counts)
    assert rows(run, "status, isl, osl, e2e_ms") == [("ok", 9, None, 200), ("failed", 9, None, 0)]
    assert run.report().complete and run.report().throughput.requests_per_s == 0.5


def test_aiperfs_total_shows_reasoning_that_was_counted_apart():
    assert means(fault("aiperf-additive-reasoning.jsonl", "server")[1], "osl", "tpot_ms") == (60, approx(10))


def test_aiperfs_errors_have_their_http_status():
    assert {error["kind"] for error in fault("aiperf-status.jsonl")[1]["errors"]} == {"HTTP 429", "HTTP 503"}


def test_a_stream_of_only_an_error_is_no_success_though_guidellm_lists_it_so():
    data = fault("guidellm-error-as-success.json")[1]
    assert (data["metrics"]["osl"]["total"], *means(data, "e2e_ms")) == (10, approx(190, abs=0.01))


def test_the_lengths_that_guidellm_asked_for_are_not_the_servers():
    run, data = fault("guidellm-requested.json")
    assert "count_mismatch" not in codes(data) and "requested_lengths" in codes(data)
    assert set(rows(run, "server_isl, server_osl, file_isl, file_osl")) == {(None, None, 64, 32)}


@pytest.mark.parametrize("name", ["inference-perf-0.4.json", "inference-perf-0.5.json", "evalscope-0.17.db"])
def test_the_files_of_older_releases(name):
    data = fault(name)[1]
    assert means(data, "osl", "ttft_ms", "tpot_ms") == (10, approx(100, abs=0.01), approx(10, abs=0.01))
    assert data["complete"] and "no_output_times" not in codes(data)
    assert "evalscope" not in name or means(data, "isl") == (31,)


def test_a_pickled_request_is_data_and_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    path = shutil.copy(fixture("faults/evalscope-0.17.db"), tmp_path)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("update result set request = ?", [base64.b64encode(pickle.dumps(Trap())).decode()])
    data = open_run(path, tokenizer=model("smollm2"), shards=0).report().to_dict()
    assert "never run" in str(data["warnings"]) and not (tmp_path / "ran").exists()
