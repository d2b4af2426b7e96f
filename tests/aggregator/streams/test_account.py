"""What servers say of a request beside its usage. The shapes are those of each server's source."""

import json

import pytest

from tests.support import MS, chat, record

TEXT = {"id": "resp-1", "model": "served", "choices": [{"delta": {"content": " a"}, "finish_reason": "stop"}]}
VLLM = {
    "queue_time_ms": 12,
    "time_to_first_token_ms": 50.0,
    "speculative_decoding": {"num_draft_tokens": 30, "num_accepted_draft_tokens": 18},
}
SGLANG = {"spec_num_proposed_drafts": 30, "spec_num_correct_drafts": 18}
HALF = {"spec_num_proposed_drafts": 15, "spec_num_correct_drafts": 9}
TIMES = {"queue_time": 0.012, "forward_entry_time": 1000.25, "prefill_finished_time": 1000.3}
MESSAGE = {"type": "message", "content": [{"text": " a"}]}
CASES = {
    "vllm": ([TEXT, {"choices": [], "metrics": VLLM}], (12, 50, 30, 18)),
    "vllm responses": (
        [
            {
                "type": "response.completed",
                "response": {"id": "resp-1", "model": "served", "output": [MESSAGE], "metrics": VLLM},
            }
        ],
        (12, 50, 30, 18),
    ),
    "sglang": ([TEXT, {"choices": [], "sglext": {"spec_tokens_details": SGLANG}}], (None, None, 30, 18)),
    "sglang choices": ([TEXT, {"choices": [], "sglext": {"spec_tokens_details": [HALF, HALF]}}], (None, None, 30, 18)),
    "sglang generate": (
        [{"text": " a", "meta_info": {"id": "resp-1", "finish_reason": "stop", **SGLANG, **TIMES}}],
        (12, 50, 30, 18),
    ),
    "llama.cpp": ([TEXT | {"timings": {"prompt_ms": 50, "draft_n": 30, "draft_n_accepted": 18}}], (None, 50, 30, 18)),
    "ollama": (
        [{"model": "served", "response": " a", "done": True, "prompt_eval_duration": 50 * MS}],
        (None, 50, None, None),
    ),
    "nonsense": (
        [
            TEXT
            | {
                "metrics": {"queue_time_ms": "x", "time_to_first_token_ms": -1},
                "timings": {"draft_n": 1, "draft_n_accepted": 2},
                "sglext": [3],
            }
        ],
        (None,) * 4,
    ),
}


def streamed(id, frames, start_ms=0, **fields):
    chunks = [{"t_ns": (start_ms + 100) * MS, "sse": f"data: {json.dumps(it)}\n\n"} for it in frames]
    return record(id, start_ms, chunks=chunks, **fields)


@pytest.mark.parametrize("name", CASES)
def test_a_servers_figures_are_kept(run_of, name):
    frames, expected = CASES[name]
    row = run_of([streamed("r", frames)]).get("r")
    assert (row.status, row.osl) == ("ok", 1)
    assert (row.queue_ms, row.prefill_ms, row.drafted_tokens, row.accepted_tokens) == pytest.approx(expected)
    assert row.response_id == (None if name == "ollama" else "resp-1")
    assert row.model == (None if name == "sglang generate" else "served")


def test_the_report_and_show_tell_them(run_of):
    frames, _ = CASES["vllm"]
    usage = {"prompt_tokens": 700, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 200}}
    starts = {"early": 0, "before": 150, "it": 200, "during": 250, "late": 300}
    run = run_of(
        [streamed(id, frames, start, usage=usage, request=chat(model="org/m")) for id, start in starts.items()]
    )
    report = run.report(where="model=org/m")
    assert (report.acceptance_rate, report.metrics.queue_ms.mean, report.metrics.accepted_tokens.total) == (0.6, 12, 90)
    assert "60.0% of the drafted tokens" in str(report)
    shown = " ".join(str(run.show("it")).split())
    assert "12.00 ms in the server's queue, 50.00 ms of prefill, 38.00 ms elsewhere" in shown
    assert "2 other prompts, of 1,000 uncached tokens" in shown


def test_a_tag_named_model_still_selects(run_of):
    run = run_of([record(name, tags={"model": name}, request=chat(model="same")) for name in ("a", "b")])
    assert run.report(where="model=a").requests.total == run.report(where="model in ('a')").requests.total == 1
