"""GuideLLM's file as each release writes it."""

import gzip
import json

import pytest
from pytest import approx

from tests.aggregator.readers import samples
from tests.aggregator.readers.samples import EPOCH_S, benchmark, guidellm_request, load, rows
from tests.models import shared
from tests.support import chat, codes
from tokenlane import open_run


def flat(n, **more):
    offsets = {"start_time": 0, "first_token_time": 0.1, "last_token_time": 0.14, "end_time": 0.15}
    about = {"request_id": f"r{n}", "request_type": "chat_completions", "prompt": "Hi", "output": " a" * 5}
    return (
        about | {name: EPOCH_S + n + s for name, s in offsets.items()} | {"prompt_tokens": 9, "output_tokens": 5} | more
    )


def test_release_0_3(tmp_path, tiny):
    late = flat(0, scheduler_info={"targeted_start_time": EPOCH_S - 0.5})
    never = {"first_token_time": None, "last_token_time": None, "output": "", "output_tokens": 128}
    lists = {"incomplete": [flat(2, **never)], "errored": [flat(3, error="gone", **never)]}
    level = {
        "args": {"strategy": {"type_": "constant", "rate": 2.0}},
        "run_stats": {},
        "metrics": {"time_per_output_token_ms": {"successful": {"mean": 8.0}}},
        "request_totals": {"successful": 2, "total": 4},
        "requests": {"successful": [late, flat(1, request_type="text_completions")], **lists},
    }
    run = load(tmp_path, [{"benchmarks": [level]}], tiny)
    assert rows(run, "status, osl, server_osl, tags['rate']") == [
        *[("ok", 5, 5, "2.0")] * 2,
        ("unfinished", 0, None, "2.0"),
        ("failed", 0, None, "2.0"),
    ]
    assert run.get("r0").isl > run.get("r1").isl > 0
    data = run.report().to_dict()
    assert data["complete"] and "summary_differs" not in codes(data)
    assert [data["metrics"][name]["mean"] for name in ("tpot_ms", "send_delay_ms")] == approx([10, 500], rel=1e-4)
    assert run.report(definition="guidellm").metrics.tpot_ms.mean == approx(8, rel=1e-4)


def test_releases_0_4_and_0_5_print_a_requests_arguments_as_python(tmp_path, tiny):
    printed = str({"method": None, "stream": True, "body": chat(max_tokens=7, stop=None)})
    code = f"{{'body': open({str(tmp_path / 'ran')!r}, 'w')}}"
    requests = [guidellm_request(0), *(guidellm_request(1, request_args=text) for text in (printed, code))]
    unanswered = guidellm_request(2, request_args="method=None stream=True body={'prompt': 'Hi'}", output=None)
    run = load(tmp_path, [samples.guidellm(benchmark(requests, incomplete=[unanswered]))], tiny)
    expected = [(None, "client"), (7, "client"), (None, "server"), (None, "file")]
    assert rows(run, "max_tokens, isl_source") == expected and not (tmp_path / "ran").exists()
    assert run.report().complete and "no_prompt_text" in codes(run.report().to_dict())


@pytest.mark.parametrize(("release", "count"), [("0.5.3", 2), ("0.7.0", 2), ("0.7.4", 1), ("0.8.1", 1)])
def test_older_releases_keep_a_first_token_from_the_warm_up(tmp_path, tiny, release, count):
    level = benchmark([guidellm_request(n) for n in range(2)], window=(0.12, 9))
    run = load(tmp_path, [{"metadata": {"guidellm_version": release}, "benchmarks": [level]}], tiny)
    assert run.report(definition="guidellm").metrics.ttft_ms.count == count


@pytest.mark.parametrize(("tokenized", "counts"), [(True, "client"), (True, "server"), (False, "server")])
def test_reasoning_that_it_passed_over_is_no_part_of_tpot(tmp_path, tiny, tokenized, counts):
    level = benchmark([guidellm_request(0, output_metrics={"total_tokens": 500})])
    data = load(tmp_path, [samples.guidellm(level)], tiny if tokenized else None, counts=counts).report().to_dict()
    assert data["metrics"]["tpot_ms"]["mean"] == approx(10, rel=1e-4) and "unseen_tokens" in codes(data)


def test_chunks_of_several_tokens_are_not_taken_for_missing_reasoning(tmp_path):
    level = benchmark([guidellm_request(0, output=" word" * 21, output_metrics={"total_tokens": 21})])
    assert rows(load(tmp_path, [samples.guidellm(level)], counts="server"), "tpot_ms") == [approx((2,), rel=1e-4)]


def test_counts_that_it_took_from_the_dataset_are_not_the_servers(tmp_path, tiny):
    level = benchmark([guidellm_request(0)]) | {"config": {"prefer_response_metrics": False}}
    assert rows(load(tmp_path, [samples.guidellm(level)], tiny), "osl, server_osl, file_osl") == [(5, None, 6)]


def test_embeddings_have_no_osl(tmp_path, tiny):
    request = guidellm_request(0, request_args='{"body": {"input": "Hi"}}', output=None, output_metrics={})
    request["info"]["timings"] = {"request_start": EPOCH_S, "request_end": EPOCH_S + 1}
    level = benchmark([request]) | {"config": {"backend": {"request_format": "/v1/embeddings"}}}
    run = load(tmp_path, [samples.guidellm(level)], tiny)
    assert rows(run, "status, osl") == [("ok", None)] and run.report().complete


@pytest.mark.parametrize("name", ["guidellm-0.3.json.gz", "guidellm-0.6-dev.json.gz"])
def test_a_published_file_gives_its_own_summary(name):
    path = shared(f"public/{name}")
    run = open_run(path, counts="server", shards=0)
    data = run.report(definition="guidellm", by=["run"]).to_dict()
    assert data["complete"] and not {"summary_differs", "no_prompt_text"}.intersection(codes(data))
    names = {"isl": "prompt_token_count", "osl": "output_token_count", "ttft_ms": "time_to_first_token_ms"}
    for ours, theirs in zip(data["groups"], json.loads(gzip.decompress(path.read_bytes()))["benchmarks"], strict=True):
        assert ours["requests"]["ok"] == len(theirs["requests"]["successful"])
        for metric, tag in (names | {"tpot_ms": "time_per_output_token_ms"}).items():
            assert ours["metrics"][metric]["mean"] == approx(theirs["metrics"][tag]["successful"]["mean"], rel=1e-6)
