"""Prompts under each server's rules, against the counts that the servers' own code gave."""

import gzip
import json
import shutil

import pytest

from shards.inputs import MESSAGES, Marked, Request
from tests.fixtures import fixture
from tests.models import configured, model, shared
from tests.shards.folders import HI, counter, outcomes, rendered, variant
from tests.support import codes, record, report, tokenlane, write_lines
from tokenlane import Noted, SetupError, TokenCounter

BOTH = "qwen3 qwen3.5 deepseek-v3 llama-3.1 gpt-oss gemma-3 gemma-4 smollm3 granite-4.0 mistral-tekken".split()  # noqa: SIM905
MEASURED = [
    *(("vllm", name) for name in [*BOTH, "deepseek-v4", "mistral-spm-v3"]),
    *(("sglang", name) for name in BOTH),
]


def accepted(path):
    with gzip.open(path) if path.suffix == ".gz" else path.open() as file:
        return [case for case in map(json.loads, file) if "tokens" in case]


def as_records(cases):
    usage = [{"prompt_tokens": case["tokens"], "completion_tokens": 5} for case in cases]
    return [record(f"{case['case']}-{n}", request=case["request"], usage=usage[n]) for n, case in enumerate(cases)]


@pytest.mark.parametrize(("server", "name"), MEASURED)
def test_every_request_that_the_server_took_has_its_count(tmp_path, server, name):
    cases = accepted(shared(f"servers/{server}/{name}.jsonl.gz"))
    loaded = TokenCounter(configured(name, tmp_path), server=server)
    counts = loaded.count(Request(case["request"]) for case in cases)
    assert [case["case"] for case, count in zip(cases, counts, strict=True) if count != case["tokens"]] == []
    assert (len(cases) > 150, loaded._binding.doubt) == (True, None)


def test_a_report_has_those_counts_too(tmp_path):
    cases = accepted(shared("servers/vllm/qwen3.jsonl.gz"))
    path = write_lines(tmp_path / "requests.jsonl", as_records(cases))
    data = report(path, "-t", configured("qwen3", tmp_path / "model"), "--server", "vllm", "--shards", 0)
    assert (data["audit"]["isl"]["equal"], data["audit"]["isl"]["causes"]) == (len(cases), [])
    assert data["tokenizer"]["server"] == "vllm"


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """SmolLM2 with a template that shows everything that it is given."""
    folder = shutil.copytree(model("smollm2"), tmp_path_factory.mktemp("smol") / "model")
    shutil.copy(fixture("servers/template.jinja"), folder / "chat_template.jinja")
    return folder


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_all_four_apis_are_counted_as_the_server_counts(smol, server):
    cases = accepted(fixture(f"servers/{server}-smollm2.jsonl"))
    # In a report, the reply shows that this one is no chat.
    marks = {("sglang", "messages_thinking_off"): {MESSAGES: True}}
    counts = TokenCounter(smol, server=server).count(
        [it["request"] | marks.get((server, it["case"]), {}) for it in cases]
    )
    assert [case["case"] for case, count in zip(cases, counts, strict=True) if count != case["tokens"]] == []
    assert {case["api"] for case in cases} == {"chat", "completions", "responses", "messages"}


@pytest.mark.parametrize(("server", "version"), [("vllm", "V4"), ("vllm", "V32"), ("sglang", "V32")])
def test_deepseek_prompts_are_the_servers_to_the_character(tmp_path, server, version):
    config = json.dumps({"architectures": [f"Deepseek{version}ForCausalLM"]})
    loaded = TokenCounter(
        variant(tmp_path, config={"chat_template": None}, files={"config.json": config}), server=server
    )
    cases = accepted(fixture(f"servers/{server}-deepseek-{version.lower()}.jsonl"))
    cases = [case for case in cases if "truncate_prompt_tokens" not in case["request"]]
    assert [case["case"] for case in cases if rendered(loaded, case["request"]) != case["prompt"]] == []
    assert len(cases) > 50


@pytest.mark.parametrize("name", ["deepseek-v4", "mistral-spm-v3"])
def test_a_model_with_only_an_encoder_needs_no_server_and_no_config(name):
    simple = ("user", "multi_turn", "call", "tools", "calls_several", "effort_low")
    cases = [case for case in accepted(shared(f"servers/vllm/{name}.jsonl.gz")) if case["case"] in simple]
    assert counter(name).count([case["request"] for case in cases]) == [case["tokens"] for case in cases]


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("gpt-oss", "openai_harmony", "harmony"), ("mistral-spm-v3", "mistral_common", "mistral")],
)
def test_a_missing_encoder_names_its_extra_and_costs_only_chats(tmp_path, monkeypatch, name, module, extra):
    (tmp_path / f"{module}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    lines = json.dumps({"messages": HI}) + '\n{"prompt": "Hi"}\n'
    done = tokenlane("count", "-t", model(name), "--server", "vllm", input=lines, status=3)
    chat, text = map(json.loads, done.stdout.splitlines())
    assert chat["error"]["code"] == "missing_package" and f"'{extra}' extra" in chat["error"]["message"]
    assert text["tokens"] > 0


@pytest.mark.parametrize("server", [None, "vllm", "sglang"])
def test_kimi_k3_takes_the_thinking_switch_under_each_name(server):
    loaded = TokenCounter(model("kimi-k3-code"), trust_remote_code=True, server=server)
    own = "thinking" if server == "sglang" else "enable_thinking"
    ways = [
        {"chat_template_kwargs": {"thinking": False}},
        {"chat_template_kwargs": {own: False}},
        {"reasoning_effort": "none"},
    ]
    thinking, *without = loaded.count([{"messages": HI, **fields} for fields in [{}, *ways]])
    assert len(set(without)) == 1 and without[0] < thinking - 50


def test_a_prompt_of_which_sglang_counts_only_a_part_is_counted_but_not_hashed():
    loaded = TokenCounter(model("small-kimi-k3-code"), trust_remote_code=True, server="sglang")
    marked = Marked(Request({"messages": HI}))
    assert (loaded.count([marked]), marked.link) == (loaded.count([marked.item]), None)


@pytest.mark.parametrize("family", ["Inkling", "Qwen4Moe"])
def test_a_model_whose_encoder_is_not_followed_is_an_estimate(tmp_path, family):
    config = f'{{"architectures": ["{family}ForConditionalGeneration"]}}'
    folder = variant(tmp_path / "model", files={"config.json": config})
    [count] = TokenCounter(folder, server="vllm").count([{"messages": HI}])
    assert isinstance(count, Noted) and [note.code for note in count.notes] == ["estimate"]


def test_a_report_marks_an_estimate(tmp_path):
    folder = variant(tmp_path / "model", files={"config.json": '{"architectures": ["InklingForCausalLM"]}'})
    run = tmp_path / "run"
    data = report(write_lines(tmp_path / "r.jsonl", [record("a")]), "-t", folder, "--server", "vllm", "--out", run)
    assert "prompt_estimated" in codes(data)
    assert "estimate" in tokenlane("query", run, "select isl_source from requests").stdout


@pytest.mark.parametrize("server", [None, "vllm", "sglang", "llama.cpp"])
@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"messages": []}, "invalid_input"),
        ({"messages": ["Hi"]}, "invalid_input"),
        ({"messages": [{"role": "user", "content": 7}]}, "invalid_input"),
        ({"messages": HI, "tools": "f"}, "invalid_input"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "not_text"),
        ({"prompt": [1, -2]}, "invalid_input"),
        ({"prompt": 7}, "invalid_input"),
        ({"input": "Hi", "previous_response_id": "r"}, "held_by_server"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "not_text"),
    ],
)
def test_a_bad_request_costs_only_itself(server, body, code):
    assert outcomes(counter("tiny", server=server), ["Hi", body, "Hi"]) == [1, code, 1]


def test_each_prompt_of_a_list_is_truncated_alone():
    body = {"prompt": [" a" * 9, " a" * 2, " a" * 7], "truncate_prompt_tokens": 4}
    assert counter("tiny", server="vllm").count([body, " a"]) == [10, 1]
    assert counter("tiny").count([body]) == [18]


def test_a_run_keeps_its_server_until_it_is_counted_again(tmp_path, tiny):
    request = {"prompt": " a" * 9, "truncate_prompt_tokens": 4}
    path, run = write_lines(tmp_path / "r.jsonl", [record("a", request=request)]), tmp_path / "run"
    report(path, "-t", tiny, "--server", "vllm", "--out", run)
    assert report(run)["metrics"]["isl"]["total"] == 4
    assert "server vllm, not sglang" in tokenlane("report", run, "--server", "sglang", status=2).stderr
    assert report(run, "--server", "none", "--recount")["metrics"]["isl"]["total"] == 9


def test_an_unknown_server_is_refused(tiny):
    with pytest.raises(SetupError, match="did you mean 'vllm'"):
        TokenCounter(tiny, server="vlm")


@pytest.mark.parametrize(("server", "loader"), [("vllm", "transformers"), ("sglang", "file")])
def test_the_audit_names_the_server_whose_rules_agree(smol, tmp_path, server, loader):
    cases = [case for case in accepted(fixture(f"servers/{server}-smollm2.jsonl")) if case["case"].startswith("call")]
    data = report(write_lines(tmp_path / "r.jsonl", as_records(cases)), "-t", smol, "--loader", loader)
    [cause] = data["audit"]["isl"]["causes"]
    assert cause["cause"] == "server_rules"
    assert cause["advice"] == f"`--server {server}` makes all {cause['requests']} agree"
    assert "server_rules" in codes(data) and "count_mismatch" not in codes(data)


def test_the_audit_of_a_long_run_checks_every_prompt(tmp_path, tiny):
    request = {"prompt": " a" * 9, "truncate_prompt_tokens": 4}
    records = [record(str(n), request=request, usage={"prompt_tokens": 4}) for n in range(600)]
    isl = report(write_lines(tmp_path / "r.jsonl", records), "-t", tiny)["audit"]["isl"]
    assert [(cause["cause"], cause["requests"]) for cause in isl["causes"]] == [("server_rules", 600)]
    assert isl["causes"][0]["advice"] == "`--server vllm` makes all 600 agree"
