"""Where a tokenizer comes from: files, tiktoken's names, transformers and a model's own code."""

import base64
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tests.models import ROOT, model
from tests.shards.folders import HI, bound, original, outcomes, variant
from tokenlane import SetupError, TokenCounter

DAMAGE = {
    "truncated": ("tokenizer.json", lambda: json.dumps(original())[:900].encode(), "not a whole JSON object"),
    "empty": ("tokenizer.json", lambda: b"", "not a whole JSON object"),
    "a pointer": ("tokenizer.json", lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "binary": ("tokenizer.json", lambda: b"GGUF\x03\x00\xff", "not a tokenizer.json"),
    "foreign": ("tokenizer.json", lambda: b'{"architectures": []}', "not a tokenizer"),
    "no vocabulary": ("tokenizer.json", lambda: b'{"model": {"vocab": {}}}', "not a tokenizer"),
    "unknown model": ("tokenizer.json", lambda: b'{"model": {"type": "X", "vocab": {"a": 0}}}', "not a usable"),
    "truncated config": ("tokenizer_config.json", lambda: b'{"eos', "not a whole JSON object"),
    "odd config": ("tokenizer_config.json", lambda: b'{"added_tokens_decoder": {"x": 1}}', "config is damaged"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_is_named_in_one_line(tmp_path, name):
    file, content, cause = DAMAGE[name]
    (variant(tmp_path) / file).write_bytes(content())
    with pytest.raises(SetupError, match=cause) as caught:
        TokenCounter(tmp_path)
    assert str(tmp_path) in str(caught.value)
    assert "\n" not in str(caught.value)


def test_names_that_lead_nowhere(tmp_path):
    for name, cause in (("", "empty"), (tmp_path / "absent", "no such folder"), (tmp_path, "no tokenizer.json")):
        with pytest.raises(SetupError, match=cause):
            TokenCounter(name)


PLUGIN = """
from tiktoken.load import load_tiktoken_bpe

def encoding(file):
    ranks = load_tiktoken_bpe(__file__.replace("local.py", file))
    return {"name": file, "pat_str": r" ?\\p{L}+|[^\\p{L}]", "mergeable_ranks": ranks, "special_tokens": {"<e>": 257}}

ENCODING_CONSTRUCTORS = {"local": lambda: encoding("ranks"), "lost": lambda: encoding("absent")}
"""
BY_NAME = """
from tokenlane import TokenCounter
for backend in ("fastokens", "basetenkenizer", "reference"):
    print(TokenCounter("local", backend=backend).count(["Hi!<e>", {"segments": [["<e>", False]]}]))
print(TokenCounter("local").count([{"messages": [{"role": "user", "content": "Hi"}]}])[0].code)
TokenCounter("lost")
"""


def test_a_tiktoken_encoding_by_name(tmp_path):
    (plugins := tmp_path / "tiktoken_ext").mkdir()
    (plugins / "local.py").write_text(PLUGIN)
    tokens = [*(bytes([byte]) for byte in range(256)), b"Hi"]
    (plugins / "ranks").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), n) for n, t in enumerate(tokens)))
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "TIKTOKEN_CACHE_DIR": "", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", BY_NAME], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "[3, 3]\n" * 3 + "no_template\n", done.stderr
    assert "BadTokenizer: tiktoken cannot download lost" in done.stderr


@pytest.mark.parametrize("name", ["smollm2", "mistral-7b", "gpt2", "bert", "t5"])
def test_the_transformers_loader_counts_as_the_library_with_nothing_added(name):
    library = transformers.AutoTokenizer.from_pretrained(model(name))
    texts = ["Hi", " lead 12345 \n\n1", f"a{library.unk_token}b", "吞吐量"]
    for policy in ("recognize", "literal"):
        options = {"add_special_tokens": False, "split_special_tokens": policy == "literal"}
        expected = [len(library.encode(text, **options)) for text in texts]
        assert TokenCounter(model(name), loader="transformers", special_tokens=policy).count(texts) == expected


@pytest.mark.parametrize("fields", [{"add_generation_prompt": True}, {"continue_final_message": True}])
def test_the_transformers_loader_counts_chats_as_the_library(fields):
    library = transformers.AutoTokenizer.from_pretrained(model("smollm2"))
    messages = [*HI, {"role": "assistant", "content": "It is  2026, "}]
    expected = len(library.apply_chat_template(messages, tokenize=True, **fields)["input_ids"])
    assert TokenCounter(model("smollm2"), loader="transformers").count([{"messages": messages, **fields}]) == [expected]


def test_the_transformers_loader_takes_a_file_that_stands_alone(tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps(original()))
    assert TokenCounter(tmp_path / "mine.json", loader="transformers").count(["Hi a<|im_end|>"]) == [3]


def test_the_transformers_loader_reads_a_format_with_no_tokenizer_json(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncount\n##ing\n")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).tokenize("Counting sheep")
    assert expected == ["count", "##ing", "[UNK]"]
    assert TokenCounter(tmp_path, loader="transformers").count(["Counting sheep"]) == [len(expected)]
    with pytest.raises(SetupError, match="--loader transformers"):
        TokenCounter(tmp_path)
    (tmp_path / "model.gguf").touch()
    assert TokenCounter(tmp_path, loader="transformers").count(["Counting sheep"]) == [len(expected)]


def test_the_transformers_loader_names_its_extra(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SetupError, match="'transformers' extra"):
        TokenCounter(tiny, loader="transformers")


WORDS = '''
import pathlib
from transformers import PreTrainedTokenizer

pathlib.Path({mark!r}).touch()


class Words(PreTrainedTokenizer):
    """One token a word, after a BOS."""

    vocab_size = 2

    def get_vocab(self):
        return {{"<s>": 0, "word": 1}}

    def encode(self, text, add_special_tokens=True):
        return [0] * add_special_tokens + [1] * len(text.split())

    def apply_chat_template(self, messages, tokenize=True, **options):
        return {{"input_ids": [n for m in messages for n in self.encode(m["content"])], "attention_mask": []}}
'''


@pytest.fixture
def with_code(tmp_path):
    """A folder with code of an unknown family, and the file that appears if that code runs."""
    mark = tmp_path / "ran"
    config = {"auto_map": {"AutoTokenizer": ["words.Words", None]}, "tokenizer_class": "Words", "eos_token": "<s>"}
    return variant(tmp_path / "model", config=config, files={"words.py": WORDS.format(mark=str(mark))}), mark


def test_no_model_code_runs_without_the_flag(with_code):
    folder, mark = with_code
    assert outcomes(TokenCounter(folder), ["Hi", {"messages": HI}]) == [1, "needs_model_code"]
    (folder / "tokenizer.json").unlink()
    for loader in ("file", "transformers"):
        with pytest.raises(SetupError, match="--trust-remote-code"):
            TokenCounter(folder, loader=loader)
    assert not mark.exists()


@pytest.mark.parametrize("loader", ["file", "transformers"])
def test_a_wrapper_of_an_unknown_family_counts_through_its_own_encode(with_code, loader, caplog):
    folder, mark = with_code
    (folder / "tokenizer.json").unlink()
    loaded = TokenCounter(folder, loader=loader, trust_remote_code=True)
    items = ["", "one two \ud800", {"messages": HI * 3}, {"segments": [["<s>", False]]}]
    assert outcomes(loaded, items) == [0, 3, 6, "unsupported"]
    assert (loaded.backend, mark.exists()) == ("reference", True)
    assert "wrapper's own encode" in caplog.text
    assert (loaded._binding.leading, loaded._binding.trailing) == (1, 0)


@pytest.mark.parametrize("trust", [False, True])
def test_a_template_file_replaces_code_that_renders(with_code, tmp_path, trust):
    (tmp_path / "mine.jinja").write_text("{{ messages[0].content }} a a a")
    loaded = TokenCounter(with_code[0], chat_template=tmp_path / "mine.jinja", trust_remote_code=trust)
    assert loaded.count([{"messages": HI}]) == [4]


def test_code_that_fails_to_import_costs_only_the_chats_that_need_it(tmp_path):
    """The first Kimi K2 wrapper imports a name that transformers 5 no longer has."""
    shutil.copytree(model("small-kimi-k2"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenization_kimi.py").write_text("from transformers.models.gpt2.tokenization_gpt2 import gone\n")
    inputs = ["Hi there", {"messages": HI}]
    for loader in ("file", "transformers"):
        trusted = TokenCounter(tmp_path, trust_remote_code=True, loader=loader)
        assert trusted.count(inputs) == TokenCounter(model("small-kimi-k2")).count(inputs)
        assert "cannot import name 'gone'" in trusted._binding.code_error


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"architectures": ["A", "B"], "model_type": "a"}', ("A", "a")),
        ('{"architectures": 7, "model_type": null}', ("", "")),
        ('{"architectures": ["A"', ("", "")),
    ],
)
def test_the_models_config_names_its_kind_and_is_not_needed(tmp_path, tiny, text, expected):
    binding = bound(variant(tmp_path, files={"config.json": text}))
    assert (binding.architecture, binding.model_type) == expected
    assert binding.digest() == bound(tiny).digest()


@pytest.mark.parametrize("loader", ["file", "transformers"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [("tiny", (0, 0)), ("small-nfc", (1, 0)), ("bert", (1, 1)), ("t5", (0, 1)), ("llama-3.1", (1, 0))],
)
def test_the_tokens_around_a_text(name, expected, loader):
    binding = bound(model(name), loader=loader)
    assert (binding.leading, binding.trailing) == expected


def test_the_digest_covers_code_that_runs(with_code):
    folder, _ = with_code
    before = TokenCounter(folder, trust_remote_code=True).digest
    Path(folder, "words.py").write_text(Path(folder, "words.py").read_text() + "\nLIMIT = 1\n")
    assert TokenCounter(folder, trust_remote_code=True).digest != before
