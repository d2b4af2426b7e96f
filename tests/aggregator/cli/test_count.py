"""`tokenlane count`, run as users run it."""

import io
import json
import os
import subprocess

import pytest

from aggregator.drain import lines as counting
from aggregator.model.options import with_defaults
from shards.counter import Recipe
from shards.options import CountOptions, filled
from shards.pool import cores, scheduler
from shards.pool.processes import Pool
from tests.fixtures import fixture
from tests.models import HUB, model
from tests.shards.folders import variant
from tests.support import COMMAND, chat, read_lines, tokenlane, write_lines
from tokenlane import SetupError, TokenCounter


def answers(done):
    """Return each line's count, or its error's code."""
    lines = map(json.loads, done.stdout.splitlines())
    return [line["tokens"] if "tokens" in line else line["error"]["code"] for line in lines]


def test_each_kind_of_line_from_standard_input(tiny):
    items = [{"text": "Hi a"}, {"token_ids": [1, 2, 3]}, {"segments": [["<|im_end|>", True]]}, chat(model="m")]
    done = tokenlane("count", "-t", tiny, input="\n".join(map(json.dumps, items)))
    assert done.stdout.startswith('{"tokens": 2}\n')
    assert (answers(done), done.stderr) == ([2, 3, 1, 9], "")


def test_vectors_from_a_hub_id():
    model("smollm2")
    cases = read_lines(fixture("vectors/smollm2.jsonl"))
    done = tokenlane("count", "-t", HUB["smollm2"], input="".join(json.dumps(case["input"]) + "\n" for case in cases))
    assert answers(done) == [case["tokens"] for case in cases]


BAD = {
    b'{"text": "cut sho': "invalid_json",
    b'{"text": "caf\xe9"}': "invalid_json",
    b'"Hi"': "invalid_input",
    b'{"txt": "Hi"}': "invalid_input",
    b'{"tools": ' + b"[" * 100_000 + b"]" * 100_000 + b"}": "too_deep",
    json.dumps(chat(chat_template="{{ raise_exception('no') }}")).encode(): "template_error",
    json.dumps(chat(chat_template="{{ 'x' * 10 ** 10 }}")).encode(): "template_limit",
}


@pytest.mark.parametrize("shards", [0, 2])
def test_answers_keep_their_order_and_a_bad_line_costs_only_itself(tiny, tmp_path, shards):
    good = [json.dumps({"text": " a" * n}).encode() for n in range(2000)]  # several batches
    (tmp_path / "in").write_bytes(b"\n".join([*good[:1500], b"", *BAD, *good[1500:], rb'{"text": "\ud800"}']))
    done = tokenlane("count", "-t", tiny, tmp_path / "in", "--shards", shards, status=3)
    assert answers(done) == [*range(1500), *BAD.values(), *range(1500, 2000), 3]
    assert json.loads(done.stdout.splitlines()[1500])["error"]["message"].startswith("line 1502: ")
    assert "7 of 2,008 lines could not be counted; the first is line 1502" in done.stderr


def test_a_line_that_kills_its_shard_costs_only_itself(tmp_path):
    code = (
        "import os, transformers\n"
        "class Fatal(transformers.PreTrainedTokenizerFast):\n"
        "    def apply_chat_template(self, *args, **kwargs):\n"
        "        os._exit(9)\n"
    )
    config = {"auto_map": {"AutoTokenizer": [None, "fatal.Fatal"]}, "tokenizer_class": "Fatal"}
    folder = variant(tmp_path / "model", config=config, files={"fatal.py": code})
    lines = write_lines(tmp_path / "in", [{"text": "Hi"}, chat(), {"text": "Hi a"}])
    done = tokenlane("count", "-t", folder, lines, "--shards", 1, "--trust-remote-code", status=3)
    assert answers(done) == [1, "engine_failed", 2]


def test_a_shard_refuses_a_tokenizer_that_has_changed(tmp_path):
    recipe = Recipe(str(variant(tmp_path)), filled(CountOptions, {}), TokenCounter(tmp_path).digest)
    assert recipe.load().count(["Hi"]) == [1]
    variant(tmp_path, config={"chat_template": "other"})
    with pytest.raises(SetupError, match="has changed"):
        recipe.load()


@pytest.mark.parametrize(
    ("size", "backend", "options", "expected"),
    [
        (0, "reference", {}, []),
        (50 << 20, "fastokens", {}, []),
        (50 << 20, "reference", {}, [2]),
        (1 << 30, "fastokens", {}, [2]),
        (0, "fastokens", {"cpus": "0-1"}, [1]),
    ],
)
def test_only_a_large_file_starts_shards(tiny, monkeypatch, size, backend, options, expected):
    loaded, pools, block = TokenCounter(tiny, backend=backend), [], cores.Block((cores.allowed()[0],), 1)
    monkeypatch.setattr(cores, "blocks", lambda *_: [block] * 2)
    monkeypatch.setattr(scheduler, "_MEMORY_A_SHARD", 1)
    monkeypatch.setattr(counting, "Pool", lambda blocks, *rest: pools.append(len(blocks)) or Pool(blocks, *rest))
    file = io.BufferedReader(io.BytesIO(b'{"text": "Hi a"}'))
    assert list(counting.answers(loaded, file, size, with_defaults(options))) == [[(1, 2)]]
    assert pools == expected


def test_a_line_past_the_limit_is_skipped_unread(tiny, monkeypatch):
    monkeypatch.setattr(counting, "MAX_BYTES", 100)
    monkeypatch.setattr(counting, "_BATCH_BYTES", 30)
    lines = [json.dumps({"text": " a" * n}) for n in (1, 500, 40, 500)]
    batches = counting._batches(io.BufferedReader(io.BytesIO("\n".join(lines).encode())))
    results = [pair for batch in batches for pair in counting.answer(TokenCounter(tiny), batch)]
    expected = [(1, 1), (2, "too_large"), (3, 40), (4, "too_large")]
    assert [(number, getattr(result, "code", result)) for number, result in results] == expected


def test_a_program_can_write_a_line_and_wait_for_its_answer(tiny):
    with subprocess.Popen([*COMMAND, "count", "-t", tiny], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for n in (1, 2):
            os.write(process.stdin.fileno(), json.dumps({"text": " a" * n}).encode() + b"\n")
            assert json.loads(process.stdout.readline()) == {"tokens": n}
    assert process.returncode == 0


def test_files_saved_on_windows(tiny, tmp_path):
    for name, text in {"in": '{"text": "Hi"}\n\n' + json.dumps(chat()), "template": "Hi a\n", "config": "{}\n"}.items():
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    flags = "--chat-template", tmp_path / "template", "--config", tmp_path / "config"
    assert answers(tokenlane("count", "-t", tiny, tmp_path / "in", *flags)) == [1, 2]
    (tmp_path / "in").write_text('{"text": "Hi"}\n', encoding="utf-16")
    assert "UTF-16" in tokenlane("count", "-t", tiny, tmp_path / "in", status=2).stderr


def test_a_flag_beats_the_environment_which_beats_the_config_file(tiny, tmp_path):
    (tmp_path / "config").write_text(json.dumps({"tokenizer": tiny, "date": "2001-01-01"}))
    line = json.dumps(chat(chat_template="{{ ' a' * strftime_now('%d') | int }}"))
    environment = os.environ | {"TOKENLANE_DATE": "2001-01-02"}

    def day(*flags, env=None):
        return answers(tokenlane("count", "--config", tmp_path / "config", *flags, input=line, env=env))

    assert [day(), day(env=environment), day("--date", "2001-01-03", env=environment)] == [[1], [2], [3]]


def test_a_backend_that_gives_way_says_why():
    done = tokenlane("count", "-t", model("bert"), "--backend", "basetenkenizer", input='{"text": "Hi"}')
    assert answers(done) == [1]
    assert "warning: basetenkenizer cannot load this model" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "name the model's with -t"),
        (("-t", "./absent"), "no such folder"),
        (("-t", "./absent", "--backend", "fast"), "unknown backend 'fast'"),
        (("-t", "./absent", "--special-token", "literal"), "No such option"),
        (("-t", "./absent", "absent.jsonl"), "absent.jsonl"),
    ],
)
def test_bad_usage(arguments, cause):
    done = tokenlane("count", *arguments, input="", status=2)
    assert (cause in done.stderr, done.stdout) == (True, "")
