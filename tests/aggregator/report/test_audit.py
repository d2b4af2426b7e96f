import pytest

from tests.aggregator.report.records import audited, message, usage
from tests.fixtures import fixture
from tests.models import model
from tests.support import MS, codes, read_lines, write_lines
from tokenlane import open_run

CAPTURE = "runs/llama-server/requests.jsonl"


def causes(data, side):
    return {cause["cause"]: cause["requests"] for cause in data["audit"][side]["causes"]}


def test_the_real_capture_agrees_with_its_own_tokenizer():
    data = open_run(fixture(CAPTURE), tokenizer=model("smollm2"), shards=0).report().to_dict()
    assert codes(data) == ["few_requests"]
    assert data["audit"]["isl"]["equal"] == data["audit"]["isl"]["compared"] == 20
    assert causes(data, "osl") == {"end_of_sequence": 7, "retokenization_drift": 1}


def test_the_real_capture_disagrees_with_another_tokenizer_in_any_part(tmp_path):
    records = [line | {"tags": {"at": at}} for at, line in enumerate(read_lines(fixture(CAPTURE)))]
    run = open_run(write_lines(tmp_path / "r.jsonl", records), tokenizer=model("qwen3"), shards=0)
    data = run.report().to_dict()
    assert codes(data)[0] == "count_mismatch" and data["complete"]
    assert "Likely cause: the wrong tokenizer" in message(data, "count_mismatch")
    assert "r14 (52 against 111)" in message(data, "count_mismatch")
    # The short prompts differ by 21 to 23 tokens, which is nearly the default system prompt's offset.
    for where in ("server_isl - isl between 21 and 23", "server_isl - isl = 23", "at=19"):
        assert "count_mismatch" in codes(run.report(where=where).to_dict())


@pytest.mark.parametrize(
    "name", ["aiperf/profile_export_raw.jsonl", "aiperf/profile_export.jsonl", "guidellm", "inference-perf"]
)
def test_other_real_runs_raise_no_alarm_under_any_definition(name):
    run = open_run(fixture(f"runs/{name}"), tokenizer=model("smollm2"), shards=0, definition="all")
    audits = [run.report(definition=definition).to_dict() for definition in ("default", "aiperf", "vllm")]
    assert all("count_mismatch" not in codes(data) and data["audit"] == audits[0]["audit"] for data in audits)


def test_one_more_token_on_every_natural_stop_is_the_end_of_sequence(report_of):
    data = report_of([audited(n, osl=5 + n, more_out=1, finish_reason="stop") for n in range(100)])
    assert data["warnings"] == []
    assert data["audit"]["osl"]["causes"] == [
        {"cause": "end_of_sequence", "requests": 100, "tokens": 100, "examples": ["0", "1", "2", "3", "4"]}
    ]
    assert data["audit"]["osl"]["server_tokens"] - data["audit"]["osl"]["client_tokens"] == 100


def test_a_gross_mismatch_is_the_first_warning_and_stands_out(run_of):
    report = run_of([audited("big", isl=7140, more_in=35921 - 7140)]).report()
    first = report.to_dict()["warnings"][0]
    assert first["code"] == "count_mismatch"
    assert "big (7,140 against 35,921)" in first["message"] and "wrong tokenizer" in first["message"]
    assert "COUNT MISMATCH" in str(report)


@pytest.mark.parametrize(
    ("offsets", "expected", "seen"),
    [
        ([25] * 3, {"template_offset": 3}, "3 of 3 prompts are exactly 25 tokens longer on the server"),
        ([0, 0, -1, -1], {"template_offset": 2}, "2 of 4 prompts are exactly 1 token shorter"),
        ([2000] * 9, {"template_offset": 9}, "exactly 2,000 tokens longer"),
        ([0, 0, 9], {"unexplained": 1}, "the prompt of request 2 (12 against 21) is 9 tokens longer"),
        ([21, 22, 23] * 3, {"unexplained": 9}, "9 of 9 prompts are from 21 tokens longer to 23 tokens longer"),
        ([29] * 118 + [0, 5000], {"template_offset": 118, "unexplained": 1}, "118 of 120 prompts are exactly 29"),
    ],
)
def test_the_warning_says_what_was_seen(report_of, offsets, expected, seen):
    data = report_of([audited(n, 10 + n, more_in=more) for n, more in enumerate(offsets)])
    assert causes(data, "isl") == expected and seen in message(data, "count_mismatch")


@pytest.mark.parametrize(("more", "cause"), [(4, "template_offset"), (13, "unexplained")])
def test_replies_may_have_only_a_small_offset(report_of, more, cause):
    data = report_of([audited(n, osl=8, more_out=more) for n in range(5)])
    assert causes(data, "osl") == {cause: 5} and ("count_mismatch" in codes(data)) == (cause == "unexplained")


@pytest.mark.parametrize(("drifting", "warned"), [(2, False), (9, True)])
def test_drift_is_a_warning_only_if_it_adds_up(report_of, drifting, warned):
    data = report_of([audited(n, osl=100, more_out=(6 + n) * (n < drifting)) for n in range(10)])
    assert causes(data, "osl") == {"retokenization_drift": drifting} and ("count_mismatch" in codes(data)) == warned


def test_each_reply_gets_its_own_cause(report_of):
    call = {"index": 0, "function": {"name": "f", "arguments": '{"x": 1}'}}
    thought = [{"t_ns": 10 * MS, "reasoning": " a" * 10}, {"t_ns": 20 * MS, "content": " a" * 10}]
    data = report_of(
        [
            audited("same", osl=300),
            audited("hidden", more_out=501, hidden=500, finish_reason="stop"),
            audited("summary", more_out=190, hidden=200, chunks=thought),
            audited("markers", more_out=5, chunks=thought, finish_reason="stop"),
            audited("call", chunks=[{"t_ns": MS, "tool_calls": [call]}], usage=usage(10, 45)),
            audited("drift", osl=100, more_out=-3),
            audited("far", osl=100, more_out=9),
            *(audited(f"think{n}", osl=10 + n, more_out=5, finish_reason="stop") for n in range(3)),
        ]
    )
    assert "count_mismatch" not in codes(data)
    assert {cause["cause"]: cause["examples"] for cause in data["audit"]["osl"]["causes"]} == {
        "hidden_reasoning": ["hidden", "summary"],
        "reasoning_markers": ["markers"],
        "tool_call_rewriting": ["call"],
        "retokenization_drift": ["far", "drift"],
        "template_offset": ["think0", "think1", "think2"],
    }


@pytest.mark.parametrize(
    ("records", "likely"),
    [
        ([audited(n, osl=100 + 10 * n, more_out=10 + n) for n in range(9)], "generates and does not send"),
        ([audited(0, more_out=900, hidden=500)], "generates and does not send"),
        ([audited(0, more_out=-10)], "text that the stream repeats"),
        ([audited(n, 20 + n, more_in=3 * n + 3) for n in range(9)], "--chat-template"),
        ([audited(n, 60 + n, more_in=-10 - n) for n in range(9)], "cuts prompts at 50 tokens"),
        ([audited(0, more_in=9)], "the wrong tokenizer or chat template"),
    ],
)
def test_a_mismatch_names_its_likely_cause(report_of, records, likely):
    assert likely in message(report_of(records), "count_mismatch")


def test_one_bad_request_among_many_is_named_alone(report_of):
    data = report_of([*(audited(n, 10 + n, more_in=7) for n in range(50)), audited("odd", more_in=90)])
    assert causes(data, "isl") == {"template_offset": 50, "unexplained": 1}
    assert "request odd (10 against 100) is 90 tokens longer" in message(data, "count_mismatch")
    data = report_of([*(audited(n, 10 + n) for n in range(50)), audited("odd", more_in=90)])
    assert "in these requests alone" in message(data, "count_mismatch")


def test_requests_that_did_not_end_well_are_not_compared(report_of):
    data = report_of([audited(0, more_out=99, cancelled=True), audited(1, more_out=99, error="reset")])
    nothing = {"compared": 0, "equal": 0, "client_tokens": None, "server_tokens": None, "causes": []}
    assert data["audit"] == {"isl": nothing, "osl": nothing}


@pytest.mark.parametrize("options", [{}, {"counts": "server"}, {"counts": "server", "tokenizer": None}])
def test_hidden_reasoning_is_flagged_and_leaves_tpot_alone(run_of, options):
    data = run_of([audited(0, osl=10, more_out=500, hidden=500)], **options).report().to_dict()
    assert data["metrics"]["tpot_ms"]["mean"] == pytest.approx(10)
    assert data["metrics"]["osl"]["total"] == (510 if options else 10)
    assert data["metrics"]["hidden_reasoning_tokens"]["total"] == 500
    assert "500 reasoning tokens" in message(data, "hidden_reasoning") and "count_mismatch" not in codes(data)
