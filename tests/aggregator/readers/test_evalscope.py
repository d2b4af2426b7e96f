"""EvalScope's database, and the pickles in it."""

import base64
import gzip
import json
import os

import pytest
from pytest import approx

from tests.aggregator.readers.samples import evalscope, evalscope_row, pickled, rows
from tests.support import chat, codes
from tokenlane import open_run

TIMES = "status, osl, ttft_ms, tpot_ms, e2e_ms"
HEALTHY = ("ok", 5, approx(100), approx(10), approx(150))


def opened(folder, tiny, *entries):
    evalscope(folder / "benchmark_data.db", entries)
    return open_run(folder, tokenizer=tiny, shards=0)


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields}]}


def test_frames_get_their_times(tmp_path, tiny):
    frames = [delta(role="assistant"), delta(reasoning_content=" a a a"), delta(), delta(content=" a a")]
    run = opened(tmp_path, tiny, evalscope_row(0, response_messages=pickled(frames), inter_token_latencies="[0.04]"))
    expected = (3, 2 + 3, approx(140), approx(20), 6)
    assert rows(run, "reasoning_tokens, osl, first_answer_ms, tpot_ms, server_osl") == [expected]


def test_an_older_release_times_every_frame_and_keeps_it_as_text(tmp_path, tiny):
    frames = pickled([json.dumps(each) for each in [delta(role="assistant"), *[delta(content=" a")] * 5]])
    row = evalscope_row(0, response_messages=frames, first_chunk_latency=0.09, inter_token_latencies=str([0.01] * 5))
    del row["is_stream"]
    assert rows(opened(tmp_path, tiny, row), TIMES) == [HEALTHY]


def test_times_that_fit_no_frames_give_an_estimate(tmp_path, tiny):
    run = opened(tmp_path, tiny, evalscope_row(0, inter_token_latencies="[0.04]"))
    assert rows(run, "osl, tpot_ms, tpot_source") == [(5, approx(10), "estimate")]


def test_a_reply_that_was_not_streamed(tmp_path, tiny):
    whole = pickled([{"choices": [{"message": {"content": " a a"}}]}])
    run = opened(tmp_path, tiny, evalscope_row(0, response_messages=whole, is_stream=0))
    assert rows(run, TIMES) == [("ok", 2, None, None, approx(150))]


def test_counts_are_the_servers_only_if_it_was_asked_for_them(tmp_path, tiny):
    run = opened(tmp_path, tiny, evalscope_row(0), evalscope_row(1, request=json.dumps(chat(stream=True))))
    assert rows(run, "server_osl") == [(6,), (None,)]


def test_a_failure_without_times_does_not_stretch_the_run(tmp_path, tiny):
    failed = {"success": 0, "completed_time": 0.0, "first_chunk_latency": None, "inter_token_latencies": "[]"}
    never = evalscope_row(0, **failed, start_time=0.0, request=None, response_messages=pickled([]))
    run = opened(tmp_path, tiny, never, evalscope_row(0), evalscope_row(0, **failed))
    assert rows(run, "status, ttft_ms") == [("failed", None), ("ok", approx(100)), ("failed", None)]
    assert run.report().complete and run.report().throughput.duration_s == approx(0.15)


class _Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("how", ["reduce", "instance"])
def test_a_pickle_never_runs_code(tmp_path, tiny, how):
    mark = str(tmp_path / "ran")
    packed = pickled([_Runs(mark)]) if how == "reduce" else base64.b64encode(f"(V{mark}\nios\nmkdir\n.".encode())
    run = opened(tmp_path, tiny, evalscope_row(0, response_messages=packed), evalscope_row(1))
    assert not os.path.exists(mark) and rows(run, TIMES) == [HEALTHY]
    (problem,) = run.query("select problem from problems")
    assert problem["problem"].startswith("row 1: ") and "mkdir, and a file's code is never run" in problem["problem"]


def _endless():
    frame = {}
    frame["choices"] = [frame]
    return pickled([frame])


@pytest.mark.parametrize(
    "bad",
    [
        {"response_messages": "not base64!"},
        {"response_messages": pickled([delta()])[:20]},
        {"response_messages": pickled(7)},
        {"response_messages": _endless()},
        {"request": b"\xff"},
        {"request": "[1]"},
        {"inter_token_latencies": '["x"]'},
        {"start_time": None},
        {"completed_time": 1.0},
    ],
)
def test_a_bad_row_costs_only_itself(tmp_path, tiny, bad):
    run = opened(tmp_path, tiny, evalscope_row(0, **bad), evalscope_row(1))
    assert rows(run, TIMES) == [HEALTHY] and "unreadable" in codes(run.report().to_dict())


def test_a_sweeps_folders_give_tags_and_summaries(tmp_path, tiny):
    for n, (name, ttft) in enumerate({"a #1?": 100, "b%20": 200}.items()):
        (folder := tmp_path / name).mkdir()
        evalscope(folder / "benchmark_data.db", [evalscope_row(n)])
        (folder / "benchmark_args.json").write_text(json.dumps({"parallel": n + 1, "rate": -1.0, "api_key": "k"}))
        (folder / "benchmark_summary.json").write_text(json.dumps({"Avg TTFT (ms)": ttft, "Avg TPOT (ms)": 10.0}))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    run = open_run(tmp_path, tokenizer=tiny, shards=0)
    assert [row["tags"] for row in run.query("from requests order by source")] == [{"concurrency": n} for n in "12"]
    (warning,) = (each for each in run.report().warnings if each.code == "summary_differs")
    assert "b%20" in warning.message and before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_a_damaged_file_beside_it_costs_no_request(tmp_path, tiny):
    (tmp_path / "benchmark_summary.json").write_text('{"Avg TTFT')
    run = opened(tmp_path, tiny, evalscope_row(0))
    assert rows(run, TIMES) == [HEALTHY] and "benchmark_summary.json" in str(run.report())


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_database_whole_and_cut_short(tmp_path, tiny, pack):
    data = pack(evalscope(tmp_path / "source", [evalscope_row(n) for n in range(400)]).read_bytes())
    (tmp_path / "whole").write_bytes(data)
    assert open_run(tmp_path / "whole", tokenizer=tiny, shards=0).report().requests.ok == 400
    (tmp_path / "cut").write_bytes(data[: len(data) * 3 // 4])
    result = open_run(tmp_path / "cut", tokenizer=tiny, shards=0).report()
    assert not result.complete and "cut short or damaged" in result.warnings[0].message
