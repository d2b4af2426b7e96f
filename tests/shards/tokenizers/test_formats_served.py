"""A folder, loaded as vLLM and SGLang load it."""

import gzip
import json
import shutil
import sys

import pytest
import transformers
from transformers.models.auto import tokenization_auto

from shards.engines import reference
from shards.tokenizers import classes
from shards.tokenizers.loading import Loading
from tests.models import configured, model, shared
from tests.shards.folders import bound, variant
from tests.shards.mistral_files import mistral_file

SERVERS = {
    "vllm": Loading(auto_tokenizer=True, mistral="with_weights"),
    "sglang": Loading(auto_tokenizer=True, repairs=True),
}
BOTH = ["deepseek-v3", "gemma-3", "gemma-4", "gpt-oss", "granite-4.0", "llama-3.1", "qwen3", "qwen3.5", "smollm3"]
BOTH += ["mistral-tekken"]
PAIRS = [*((server, name) for server in SERVERS for name in BOTH), ("vllm", "deepseek-v4"), ("vllm", "mistral-spm-v3")]


@pytest.mark.parametrize(("server", "name"), PAIRS)
def test_a_completions_text_counts_as_on_the_server(tmp_path, server, name):
    binding = bound(configured(name, tmp_path), SERVERS[server])
    with gzip.open(shared(f"servers/{server}/{name}.jsonl.gz")) as file:
        cases = [case for case in map(json.loads, file) if case["api"] == "completions" and "tokens" in case]
    cases = [case for case in cases if case["case"] in ("text", "text_non_ascii", "text_whitespace")]
    counts = reference.load(binding.vocabulary).count([case["request"]["prompt"] for case in cases], True)
    assert [binding.leading + count + binding.trailing for count in counts] == [case["tokens"] for case in cases]
    assert (len(cases) > 5, binding.doubt) == (True, None)


@pytest.mark.parametrize("name", ["qwen3", "gemma-3", "deepseek-v3", "llama-3.1"])
def test_a_common_model_needs_no_transformers_and_is_what_transformers_loads(tmp_path, monkeypatch, name):
    theirs = bound(configured(name, tmp_path), loader="transformers")
    monkeypatch.setitem(sys.modules, "transformers", None)
    ours = bound(tmp_path, SERVERS["vllm"])
    assert (ours.doubt, ours.leading, ours.trailing) == (None, theirs.leading, theirs.trailing)
    texts = [f" a  12345 cafe\u0301 {token['content']} b\n" for token in theirs.vocabulary.added]
    assert len({str(reference.load(each.vocabulary).encode(texts, True)) for each in (ours, theirs)}) == 1


def test_the_classes_that_transformers_forces_are_known():
    named = tokenization_auto.TOKENIZER_MAPPING_NAMES
    forced = {kind: named[kind] for kind in tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS}
    assert {kind: name for kind, name in forced.items() if name not in classes.GENERIC} == classes.FORCED


def counts(binding, text):
    return reference.load(binding.vocabulary).count([text], True)[0]


def test_a_class_that_rebuilds_the_pipeline_and_sglangs_repair():
    """GPT2Tokenizer drops SmolLM2's step that splits off digits."""
    found = {server: counts(bound(model("smollm2"), loading), "a  12345") for server, loading in SERVERS.items()}
    assert found == {"vllm": 8, "sglang": 7}


@pytest.mark.parametrize(("setting", "leading"), [({}, 1), ({"add_bos_token": False}, 0)])
def test_sglang_puts_back_the_bos_of_a_llama_class(tmp_path, setting, leading):
    variant(tmp_path, config={"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<|im_start|>", **setting})
    assert [bound(tmp_path, loading).leading for loading in SERVERS.values()] == [0, leading]


def test_a_sentencepiece_model_goes_through_transformers(tmp_path):
    shutil.copy(mistral_file("v1"), tmp_path / "tokenizer.model")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    binding = bound(tmp_path, SERVERS["vllm"])
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(" Hello")
    assert binding.leading + counts(binding, " Hello") == len(expected) == 2


def test_without_transformers_the_file_is_loaded_with_a_doubt(monkeypatch):
    folder = model("smollm2")
    monkeypatch.setitem(sys.modules, "transformers", None)
    binding = bound(folder, SERVERS["vllm"])
    assert "'transformers' extra" in binding.doubt
    assert binding.digest() == bound(folder).digest()


@pytest.mark.parametrize(
    ("config", "files", "cause"),
    [
        ({}, {"config.json": "{"}, "config.json is damaged"),
        ({"auto_map": {"AutoTokenizer": ["own.Own", None]}}, {"own.py": "raise SystemExit"}, "--trust-remote-code"),
    ],
)
def test_other_doubts(tmp_path, config, files, cause):
    variant(tmp_path, config=config, files=files)
    assert cause in bound(tmp_path, SERVERS["vllm"]).doubt
    assert bound(tmp_path).doubt is None


def test_when_each_server_prefers_mistrals_own_file(tmp_path):
    def families():
        return [bound(tmp_path, loading).family for loading in (Loading(), *SERVERS.values())]

    variant(tmp_path, config={"tokenizer_class": "TokenizersBackend"})
    (tmp_path / "tekken.json").symlink_to(mistral_file("tekken"))
    assert families() == ["tokenizer.json"] * 3
    (tmp_path / "config.json").write_text('{"model_type": "mistral3"}')
    assert families() == ["tokenizer.json", "tokenizer.json", "tekken"]
    (tmp_path / "consolidated-00001-of-00002.safetensors").touch()
    assert families() == ["tokenizer.json", "tekken", "tekken"]
