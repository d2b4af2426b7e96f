"""`tokenlane proxy UPSTREAM -- COMMAND`"""

import ast
import json
import os
import signal

import pytest

from tests.models import HUB, model
from tests.processes import script, started
from tests.support import COMMAND, codes, tokenlane
from tokenlane import open_run

SENDS = """
    import httpx
    url, *models = sys.argv[1:]
    print("the tester's own output")
    for name in models:
        body = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "stream": True}
        httpx.post(url + "/v1/chat/completions", json=body)
"""


@pytest.fixture
def through(server, tmp_path):
    def run(*flags, models=("mine",), status=0, source=SENDS, upstream=""):
        command = [*script(tmp_path, source), "{url}", *models]
        arguments = "proxy", server.url + upstream, "--json", *flags, "--", *command
        done = tokenlane(*arguments, status=status, cwd=tmp_path, env=dict(os.environ))
        return json.loads(done.stdout), done.stderr

    return run


@pytest.mark.parametrize("upstream", ["", "/v1"])
def test_the_official_clients_find_the_proxy_by_themselves(server, through, tiny, upstream):
    source = """
        import anthropic, openai
        asked = {"model": "mine", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "stream": True}
        assert os.environ["TOKENLANE_URL"] == sys.argv[1]
        list(openai.OpenAI(api_key="sk-a-long-secret").chat.completions.create(**asked))
        list(anthropic.Anthropic(api_key="sk-a-long-secret").messages.create(**asked))
        print(os.environ["OPENAI_BASE_URL"].removeprefix(sys.argv[1]) or "bare", "is the path")
    """
    data, errors = through("-t", tiny, source=source, upstream=upstream)
    assert (data["requests"]["ok"], data["metrics"]["osl"]["total"]) == (2, 6)
    assert (data["server"], data["models"]) == (server.url, ["mine"])
    assert f"{'bare' if upstream else '/v1'} is the path" in errors


def test_the_command_gets_its_arguments_and_environment_as_they_were_given(through, tiny):
    source = SENDS + "    print(repr((sys.argv[2:], os.nice(0), started_with)))"
    source = "    import psutil; started_with = sorted(psutil.Process().environ())" + source
    given = ["$HOME; *", "--json", "--", "{other}"]
    _, errors = through("-t", tiny, models=given, source=source)
    assert "the tester's own output" in errors
    names = sorted({*os.environ, "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "TOKENLANE_URL"})
    [seen] = (line for line in errors.splitlines() if line.startswith("(["))
    assert ast.literal_eval(seen) == (given, os.nice(0), names)


def test_a_command_that_fails_still_has_its_report(through, tiny, tmp_path):
    data, errors = through(
        "-t", tiny, "--html", "page.html", "--out", "run", source=SENDS + "    sys.exit(7)", status=3
    )
    assert (data["requests"]["ok"], data["complete"], "command_failed" in codes(data)) == (1, False, True)
    assert "exited with status 7" in errors and "exited with status 7" in (tmp_path / "page.html").read_text()
    assert "command_failed" in tokenlane("report", tmp_path / "run", status=3).stderr


def test_a_command_that_sends_nothing_is_named_and_spoils_no_run(through, tiny, tmp_path):
    through("-t", tiny, "--out", "run")
    assert "sent the proxy no request" in through("--out", "run", models=[], status=3)[1]
    data, _ = through("--out", "run", source="sys.exit(2)", status=3)
    assert codes(data)[:2] == ["command_failed", "no_requests"]
    assert open_run(tmp_path / "run").report().complete


def test_a_mistyped_tag_does_not_cost_the_test(through, tiny):
    data, errors = through("-t", tiny, "--tag", "users=4", "--by", "user", status=3)
    assert data["requests"]["ok"] == 1 and "selection_refused" in codes(data) and "did you mean 'users'" in errors


def test_a_tokenizer_that_was_given_stays(through):
    model("smollm2")
    through("-t", HUB["smollm2"], "--out", "run", models=[HUB["smollm2"]])
    assert through("--out", "run", models=["another"])[0]["tokenizer"]["name"] == HUB["smollm2"]


def test_each_test_of_a_run_keeps_its_own_title_and_no_key(through, tiny, tmp_path):
    for engine in "ab":
        flags = f"--out run --tag engine={engine} --title {engine} --meta api_key=sk-abcdefghijklmnop1234"
        data, _ = through("-t", tiny, *flags.split())
    assert data["title"] == "a / b" and open_run(tmp_path / "run").report(where="engine=a").title == "a"
    assert not any(b"sk-abc" in path.read_bytes() for path in (tmp_path / "run").rglob("*.json"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_reaches_the_command_once_and_the_proxy_outlasts_it(server, tiny, tmp_path, number):
    source = """
    import signal
    heard = []
    signal.signal(int(sys.argv.pop()), lambda *_: heard.append(1))
    print("ready", flush=True)
    while not heard:
        time.sleep(0.01)
    time.sleep(0.3)
    assert len(heard) == 1"""
    tester = [*script(tmp_path, source + SENDS), "{url}", "mine", int(number)]
    with started(*COMMAND, "proxy", server.url, "-t", tiny, "--json", "--", *tester, start_new_session=True) as it:
        assert "listening" in it.stderr.readline() and it.stderr.readline() == "ready\n"
        os.killpg(it.pid, number)  # as a terminal does
        out, errors = it.communicate(timeout=60)
    assert (it.returncode, json.loads(out)["requests"]["ok"]) == (0, 1), errors


def test_the_model_of_the_requests_names_the_tokenizer_while_there_is_one(through, tmp_path):
    model("smollm2")
    for _ in range(2):
        data, errors = through("--out", "run", models=[HUB["smollm2"]])
        assert (data["counts"], data["tokenizer"]["name"]) == ("client", HUB["smollm2"])
        assert data["metrics"]["isl"]["max"] < 50 and f"the tokenizer of {HUB['smollm2']}" in errors
    assert open_run(tmp_path / "run").report().metrics.isl.max < 50
    data, errors = through("--out", "run", models=["another"])
    assert (data["counts"], data["metrics"]["isl"]["min"], data["requests"]["ok"]) == ("server", 777, 3)
    assert "2 models" in errors and "-t" in errors


@pytest.mark.parametrize("kind", ["absolute", "relative", "unknown", "odd"])
def test_a_model_that_is_no_hub_id_gives_the_server_s_counts(through, tiny, tmp_path, kind, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "org").mkdir()
    (tmp_path / "org/tiny").symlink_to(tiny)
    name = {"absolute": tiny, "relative": "org/tiny", "unknown": "my-model", "odd": "~nobody/llama3:8b"}[kind]
    data, errors = through(models=[name])
    assert (data["counts"], data["tokenizer"]["name"], data["metrics"]["isl"]["total"]) == ("server", None, 777)
    assert "using the server's counts" in errors and "with -t" in errors


def test_running_again_adds_a_level_or_a_configuration(through, tiny):
    for engine, users in ("a1", "a2", "b1"):
        chosen = ["-t", tiny] * (engine + users == "a1")
        data, _ = through("--out", "run", *chosen, "--tag", f"engine={engine}", "--tag", f"users={users}")
    assert data["counts"] == "client"
    assert ["".join(level["tags"].values()) for level in data["levels"]] == ["a1", "a2", "b1"]
    assert sorted(sweep["tags"]["engine"] for sweep in data["sweeps"]) == ["a", "b"]


def test_v1_twice_gets_one_hint(through, tiny):
    _, errors = through("-t", tiny, upstream="/v1", models=["lost", "lost"])
    assert errors.count("leave /v1 out of UPSTREAM") == 1
    assert "/v1/v1" not in through("-t", tiny, models=["lost"])[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "./absent"], "cannot run './absent'"),
        (["--tag", "a=1", "b=2"], "after --"),
        (["--no-keep-text", "--", "true"], "a tokenizer is needed"),
    ],
)
def test_a_command_that_cannot_be_meant_is_refused_at_once(server, tmp_path, words, message):
    assert message in tokenlane("proxy", server.url, "--out", "run", *words, status=2, cwd=tmp_path).stderr
    assert not (tmp_path / "run").exists()
