"""A folder, loaded as vLLM and SGLang load it."""

import shutil
import sys

import pytest
import transformers
from transformers.models.auto import tokenization_auto

from shards.engines import reference
from shards.tokenizers import classes
from shards.tokenizers.loading import Loading
from tests.models import SMALL, configured, model
from tests.shards.folders import bound, variant
from tests.shards.mistral_files import mistral_file

SERVERS = {
    "vllm": Loading(auto_tokenizer=True, mistral_beside_weights=True),
    "sglang": Loading(auto_tokenizer=True, repairs=True),
}


@pytest.mark.parametrize("name", ["qwen3", "gemma-3", "deepseek-v3", "small-nfc"])
def test_a_common_model_needs_no_transformers_and_is_what_transformers_loads(tmp_path, monkeypatch, name):
    folder = model(name) if name in SMALL else configured(name, tmp_path)
    theirs = bound(folder, loader="transformers")
    monkeypatch.setitem(sys.modules, "transformers", None)
    ours = bound(folder, SERVERS["vllm"])
    assert (ours.doubt, ours.leading, ours.trailing) == (None, theirs.leading, theirs.trailing)
    texts = [f" a  12345 cafe\u0301 {name} b\n" for name in theirs.vocabulary.added]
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
