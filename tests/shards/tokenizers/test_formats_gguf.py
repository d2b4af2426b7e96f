"""GGUF files: llama.cpp's own test vectors, and files written here. tests/e2e compares with llama.cpp itself."""

import codecs
import os
import struct

import gguf
import psutil
import pytest

from shards.tokenizers.loading import Loading
from tests.models import CHATML, more
from tests.shards import ggufs
from tests.shards.folders import HI, bound, rendered
from tokenlane import Control, SetupError, TokenCounter

MARKER = "\n__ggml_vocab_test__\n"


@pytest.mark.parametrize("name", ["deepseek-coder", "gemma-4", "llama-bpe", "llama-spm", "qwen2"])
def test_the_vectors_of_llama_cpp(name):
    path = more("gguf") / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(MARKER).split(MARKER)
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    counter = TokenCounter(path, backend="fastokens", special_tokens="literal")
    assert counter.backend == "fastokens"
    assert counter._backend.reference.encode(texts, False) == expected
    assert [counter.encode([text.encode()]) for text in texts] == expected
    assert counter.count(texts) == list(map(len, expected))
    entries, text = dict(counter.inventory()), "naïve  吞吐量\n\n🦩"
    assert b"".join(entries[index] for index in counter.encode([text.encode()])).decode().lstrip() == text


def test_a_file_counts_as_the_tokenizer_that_it_was_made_from(tmp_path, tiny):
    path = ggufs.tiny(tmp_path / "m.gguf", **{"tokenizer.chat_template": CHATML})
    (tmp_path / "tokenizer_config.json").write_text("{ damaged, and not a GGUF file's business")
    inputs = ["Hello world<|im_end|> 吞", {"segments": [["<|im_end|>", False]]}, {"messages": HI}]
    loaded, original = TokenCounter(path), TokenCounter(tiny)
    assert loaded.count(inputs) == original.count(inputs)
    assert loaded.inventory() == original.inventory()
    assert loaded.encode([b"Hi", Control("<|im_end|>")]) == original.encode([b"Hi", Control("<|im_end|>")])
    assert (loaded._binding.family, loaded._binding.architecture) == ("gguf", "llama")


def test_templates_and_their_variables(tmp_path):
    templates = {
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}",
        "tokenizer.chat_template.tool_use": "{{ messages[0].content }}{{ tools | length }}",
    }
    loaded = TokenCounter(ggufs.tiny(tmp_path / "m.gguf", **templates))
    assert rendered(loaded, {"messages": HI}) == "<|im_start|>Hi<|im_end|>"
    assert rendered(loaded, {"messages": HI, "tools": [{"type": "function", "function": {"name": "f"}}]}) == "Hi1"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (0, 0)),
        ({"pre": "llama-bpe"}, (1, 0)),
        ({"pre": "llama-bpe", "add_bos_token": False, "add_eos_token": True}, (0, 1)),
        ({"model": "gemma4", "add_bos_token": False}, (1, 0)),
    ],
)
def test_the_tokens_around_a_text(tmp_path, changes, expected):
    binding = bound(ggufs.tiny(tmp_path / "m.gguf", changes))
    assert (binding.leading, binding.trailing) == expected


@pytest.mark.parametrize(
    ("scores", "expected"),
    [((-1.0, -2.0), [b"a", b"bc"]), ((-2.0, -1.0), [b"ab", b"c"]), ((-1.0, -1.0), [b"ab", b"c"])],
    ids=["the right", "the left", "the leftmost of equals"],
)
def test_scores_decide_which_pieces_join(tmp_path, scores, expected):
    pieces = dict(zip(("bc", "ab"), scores, strict=True)) | dict.fromkeys("▁abc", -9.0)
    loaded = TokenCounter(ggufs.write(tmp_path / "m.gguf", ggufs.scored(pieces)))
    entries = dict(loaded.inventory())
    assert [entries[index] for index in loaded.encode([b"abc"])] == [b" ", *expected]
    assert loaded.count(["abc</s>abc", "", "é"]) == [7, 0, 3]


def test_a_40_gb_file_is_read_no_further_than_a_small_one(tmp_path):
    path = ggufs.tiny(tmp_path / "m.gguf")
    digest = bound(path).digest()
    os.truncate(path, 40 << 30)
    before = psutil.Process().io_counters().read_chars
    assert bound(path).digest() == digest
    assert psutil.Process().io_counters().read_chars - before < 5 << 20


def test_the_digest_follows_the_tokenizer_and_not_the_file(tmp_path):
    same = [{}, {"general.name": "Other"}, {"endianess": gguf.GGUFEndian.BIG}]
    assert len({bound(ggufs.tiny(tmp_path / "m.gguf", **values)).digest() for values in same}) == 1
    different = [{}, {"pre": "dbrx"}, {"add_bos_token": True}, {"eos_token_id": 0}]
    assert len({bound(ggufs.tiny(tmp_path / "m.gguf", changes)).digest() for changes in different}) == 4


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_arrays_of_arrays_are_read_past(tmp_path, order):
    values = {"general.nested": [[1, 2], ["a"], [[0.5], [1.5]]], "tokenizer.chat_template": "{{ messages[0].content }}"}
    assert TokenCounter(ggufs.tiny(tmp_path / "m.gguf", endianess=order, **values)).count([{"messages": HI}]) == [1]


def test_any_part_of_a_split_model_or_its_folder_may_be_named(tmp_path):
    second = ggufs.write(tmp_path / "m-00002-of-00002.gguf", {}, **{"split.no": 1})
    with pytest.raises(SetupError, match=r"tokenizer is in m-00001-of-00002\.gguf"):
        TokenCounter(second)
    first = ggufs.tiny(tmp_path / "m-00001-of-00002.gguf", **{"split.no": 0})
    ggufs.write(tmp_path / "mmproj-F16.gguf", {})
    assert [TokenCounter(path).count(["Hi a"]) for path in (first, second, tmp_path)] == [[2]] * 3


def test_a_folder_of_several_files_must_have_one_tokenizer(tmp_path):
    for name in ("m-Q4_0.gguf", "m-Q8_0.gguf"):
        ggufs.tiny(tmp_path / name, **{"general.name": name})
    assert TokenCounter(tmp_path, loader="transformers").count(["Hi a"]) == [2]
    ggufs.tiny(tmp_path / "other.gguf", {"pre": "dbrx"})
    with pytest.raises(SetupError, match="different tokenizers; name the file"):
        TokenCounter(tmp_path)


def test_a_server_that_loads_through_transformers_leaves_a_doubt(tmp_path):
    path = ggufs.tiny(tmp_path / "m.gguf")
    assert bound(path).doubt is None
    assert "GGUF" in bound(path, Loading(auto_tokenizer=True)).doubt


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre": "next-year"}, "pre-tokenizer 'next-year', which Tokenlane does not know"),
        ({"pre": None}, "names no pre-tokenizer"),
        ({"model": "rwkv"}, "of the kind 'rwkv'"),
        ({"tokens": None}, "holds no tokenizer"),
        ({"merges": None}, "has no merges"),
        ({"token_type": [1, 1]}, "is damaged"),
    ],
)
def test_a_tokenizer_that_is_not_known_is_never_guessed(tmp_path, changes, cause):
    with pytest.raises(SetupError, match=cause):
        TokenCounter(ggufs.tiny(tmp_path / "m.gguf", changes))


DAMAGE = {
    "empty": (lambda data: b"", "is empty"),
    "cut in the counts": (lambda data: data[:10], "cut short"),
    "cut in the tokens": (lambda data: data[:1000], "cut short"),
    "cut at the end": (lambda data: data[:-1], "cut short"),
    "a pointer": (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "a web page": (lambda data: b"<!DOCTYPE html>", "DOCTYPE"),
    "a BOM": (lambda data: codecs.BOM_UTF8 + data, "byte order mark"),
    "version 1": (lambda data: b"GGUF\1\0\0\0" + data[8:], "GGUF version 1"),
    "a wild length": (lambda data: data[:24] + struct.pack("<Q", 1 << 60) + data[32:], "is damaged"),
    "endless arrays": (
        lambda data: data[:24] + struct.pack("<Q1sI", 1, b"k", 9) + struct.pack("<IQ", 9, 1) * 5000,
        "nested too deeply",
    ),
    "zeros": (lambda data: data[:24] + bytes(len(data)), "is damaged"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_is_named_with_its_cause(tmp_path, name):
    path, (damage, cause) = ggufs.tiny(tmp_path / "m.gguf"), DAMAGE[name]
    path.write_bytes(damage(path.read_bytes()))
    for named in (path, tmp_path):
        with pytest.raises(SetupError, match=cause) as caught:
            TokenCounter(named)
        assert str(path) in str(caught.value)


def test_a_file_that_is_absent_is_not_sought_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError, match="no such folder or file; check the path"):
        TokenCounter("model.gguf")
