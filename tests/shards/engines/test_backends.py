"""The choice of a backend, its fall-back, and engines that fail."""

import json
import os
import re
import sys

import pytest
import tiktoken

from shards import differ
from shards.engines import backends, fastokens, forgetting, reference, seams
from shards.tokenizers import patterns
from shards.tokenizers.vocabulary import Ranks
from tests.models import model, shared
from tests.shards.folders import BACKENDS, original, outcomes, variant
from tests.support import tokenlane
from tokenlane import SetupError, TokenCounter

LIBRARIES = ("fastokens", "basetenkenizer")


def test_a_keyword_beats_the_environment(tiny, monkeypatch, caplog):
    assert TokenCounter(tiny).backend == "native"
    monkeypatch.setenv("TOKENLANE_BACKEND", "basetenkenizer")
    assert TokenCounter(tiny).backend == "basetenkenizer"
    assert TokenCounter(tiny, backend="reference").backend == "reference"
    assert caplog.messages == []


def test_unknown_names_are_refused(tiny, monkeypatch):
    with pytest.raises(SetupError, match="did you mean 'fastokens'"):
        TokenCounter(tiny, backend="fasttokens")
    with pytest.raises(SetupError, match="did you mean 'backend'"):
        TokenCounter(tiny, backends="auto")
    monkeypatch.setenv("TOKENLANE_BACKEND", "quick")
    with pytest.raises(SetupError, match="in the environment 'quick'"):
        TokenCounter(tiny)


def gives_way(caplog, reason, folder, **options):
    loaded = TokenCounter(folder, **options)
    return loaded.backend == "reference" and loaded.count(["Hi"]) == [1] and reason in caplog.text


def test_an_engine_that_is_not_installed_gives_way(tiny, monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, "shards.engines.basetenkenizer", raising=False)
    monkeypatch.setitem(sys.modules, "basetenkenizer", None)
    assert gives_way(caplog, "basetenkenizer is not installed", tiny, backend="basetenkenizer")


def test_an_engine_that_cannot_load_the_model_gives_way(caplog):
    assert gives_way(caplog, "fastokens cannot load this model", model("bert"))


def test_another_pipeline_goes_to_the_next_backend_and_inspect_says_why(caplog):
    assert TokenCounter(folder := model("small-prepend")).backend == "fastokens" and not caplog.messages
    assert TokenCounter(folder, backend="native").backend == "fastokens" and "fastokens counts instead" in caplog.text
    assert "neither byte-level" in json.loads(tokenlane("inspect", folder, "--json").stdout)["backends"]["native"]


def test_an_engine_that_fails_a_probe_gives_way(tiny, monkeypatch, caplog):
    monkeypatch.setattr(fastokens.Fastokens, "count", lambda self, texts, special: [1] * len(texts))
    assert gives_way(caplog, "differs from the reference on the probe", tiny, backend="fastokens")


def panic_on_boom(monkeypatch, engine):
    """Make an engine raise a real Rust panic: tiktoken's, on a byte that its vocabulary lacks."""
    broken = tiktoken.Encoding("", pat_str=".+", mergeable_ranks={b"a": 0}, special_tokens={})
    for name in ("count", "encode"):

        def method(self, texts, special, real=getattr(engine, name)):  # noqa: B008
            return broken.encode_ordinary("boom") if "boom" in texts else real(self, texts, special)

        monkeypatch.setattr(engine, name, method)


def test_a_panic_costs_at_most_one_text(tiny, monkeypatch):
    loaded, texts = TokenCounter(tiny, backend="fastokens"), ["Hi", "boom", "Hi a"]
    expected = loaded.count(texts)
    panic_on_boom(monkeypatch, fastokens.Fastokens)
    assert loaded.count(texts) == expected
    panic_on_boom(monkeypatch, reference.Tokenizers)
    assert outcomes(loaded, texts) == [1, "engine_failed", 2]
    assert "PanicException" in loaded.count(texts)[1].message


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_batch_of_very_many_texts(tiny, backend):
    assert TokenCounter(tiny, backend=backend).count(["Hi a"] * 50_000) == [2] * 50_000


@pytest.mark.parametrize("backend", BACKENDS)
def test_stored_truncation_and_padding_are_ignored(tmp_path, backend):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 4}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    loaded = TokenCounter(variant(tmp_path, {"truncation": truncation, "padding": padding}), backend=backend)
    assert (loaded.backend, loaded.count(["Hi", " a" * 9])) == (backend, [1, 9])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "config",
    [
        {"added_tokens_decoder": {"900": {"content": "<qq>", "special": True}}},
        {"additional_special_tokens": ["<qq>"]},
        {"pad_token": {"content": "<qq>"}},
    ],
)
def test_a_special_token_of_the_config_alone_is_one_token(tmp_path, backend, config):
    loaded = TokenCounter(variant(tmp_path, config=config), backend=backend)
    assert (loaded.backend, loaded.count(["Hi<qq>", {"segments": [["<qq>", False]]}])) == (backend, [2, 4])


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_added_token_that_is_not_special_is_one_token_under_both_policies(tmp_path, backend):
    folder = variant(tmp_path, config={"added_tokens_decoder": {"900": {"content": "</think>", "special": False}}})
    assert TokenCounter(folder, backend=backend, special_tokens="literal").count(["</think>"]) == [1]


@pytest.mark.parametrize("backend", backends.FAST)
@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word", "normalized"])
def test_added_tokens_with_flags_count_as_in_the_reference(tmp_path, backend, special, flag):
    tokens = {str(900 + n): {"content": f"<é{n}>", "special": special, flag: n == 20} for n in range(40)}
    folder = variant(tmp_path, {"normalizer": {"type": "NFC"}}, {"added_tokens_decoder": tokens})
    sides = ["", "a", " ", "  ", "\n", "\u3000", "\x1c", "\x85", "é", "_", "7", "\u0301", "中", "²", "<é1>"]
    texts = [f"x{left}{name}{right}y" for name in ("<é20>", "<e\u030120>") for left in sides for right in sides]
    items = [{"segments": [[text, allow]]} for text in texts for allow in (True, False)]
    assert TokenCounter(folder, backend=backend).count(items) == TokenCounter(folder, backend="reference").count(items)


def test_basetenkenizer_gives_way_on_the_pattern_of_gpt2(tmp_path, caplog):
    stage = original()["pre_tokenizer"]["pretokenizers"][1] | {"use_regex": True}
    assert gives_way(caplog, "GPT-2's pattern", variant(tmp_path, {"pre_tokenizer": stage}), backend="basetenkenizer")


def test_a_merge_that_looks_like_a_header_is_kept(tmp_path):
    bpe = original()["model"]
    parts = [("#version"[:n], "#version!"[n]) for n in range(1, 9)]
    vocab = bpe["vocab"] | {left + right: len(bpe["vocab"]) + n for n, (left, right) in enumerate(parts)}
    spec = {"model": bpe | {"vocab": vocab, "merges": parts}, "pre_tokenizer": None}
    assert TokenCounter(variant(tmp_path, spec), backend="reference").count(["#version!"]) == [1]


def test_dropout_is_refused(tmp_path):
    with pytest.raises(SetupError, match="dropout"):
        TokenCounter(variant(tmp_path, {"model": original()["model"] | {"dropout": 0.1}}))


@pytest.mark.parametrize("backend", LIBRARIES)
@pytest.mark.parametrize("ignore_merges", [False, True])
def test_a_vocabulary_with_gaps_in_its_ids_runs_on_a_fast_engine(tmp_path, backend, ignore_merges):
    bpe = original()["model"] | {"ignore_merges": ignore_merges}
    bpe["vocab"] = {token: index + 5 * (index > 260) for token, index in bpe["vocab"].items()}
    folder = variant(tmp_path, {"model": bpe, "pre_tokenizer": original()["pre_tokenizer"]["pretokenizers"][1]})
    loaded, right = (TokenCounter(folder, backend=name) for name in (backend, "reference"))
    assert loaded.backend == backend
    for text in ("Hello there", "ÿ<261>"):
        assert loaded.encode([text.encode()]) == right.encode([text.encode()])


@pytest.mark.parametrize("backend", LIBRARIES)
def test_ranks_that_come_after_the_special_tokens_run_on_a_fast_engine(backend):
    tokens = [*(bytes([byte]) for byte in range(256)), b"Hi"]
    vocabulary = Ranks({token: 10 + n for n, token in enumerate(tokens)}, patterns.O200K, {"<s>": 1})
    engine = backends.Backend(backend, "ranks", vocabulary).fast
    assert engine.encode(["<s>Hi"], True) == [[1, 266]]


def test_the_second_of_two_texts_that_start_alike_counts_as_it_does_alone():
    lines = shared("faults/baseten-shared-prefix.jsonl").read_text().splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    loaded = TokenCounter(model("qwen3.5"), backend="basetenkenizer", no_cache=True)
    assert loaded.backend == "basetenkenizer"
    assert loaded.count(texts) == [loaded.count([text])[0] for text in texts] == [1203, 1203]


def with_merges(folder, pattern, *merges):
    """Write the tiny tokenizer with another pattern and more merges, so that a wrong split changes its tokens."""
    spec = original()
    spec["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": pattern}
    for left, right in merges:
        spec["model"]["vocab"][left + right] = len(spec["model"]["vocab"])
        spec["model"]["merges"].append([left, right])
    return variant(folder, spec)


def differences(folder, backend):
    loaded = TokenCounter(folder, backend=backend)
    engines = {backend: loaded._backend.fast}
    found = differ.compare(loaded._binding, loaded._backend.reference, engines, seed=0, long=False)
    return set(found[backend].differences.values())


@pytest.mark.parametrize("backend", LIBRARIES)
def test_the_differ_finds_an_engine_that_remembers_the_text_before(tmp_path, monkeypatch, backend):
    # Neither engine has a scanner for this pattern. The merges make "  " and "中A".
    pattern = patterns.O200K.replace("{1,3}", "")
    folder = with_merges(tmp_path, pattern, ("Ġ", "Ġ"), ("ä", "¸"), ("ä¸", "Ń"), ("ä¸Ń", "A"))
    assert differences(folder, backend) == set()
    monkeypatch.setattr(forgetting, "_SHORT", sys.maxsize)
    assert differences(folder, backend) >= {"in a sequence"}


def test_the_differ_finds_a_wrong_seam(tmp_path, monkeypatch):
    monkeypatch.setattr(seams, "find", lambda vocabulary: re.compile(" "))
    assert differences(variant(tmp_path), "fastokens") == {"through the prefix cache"}


def test_the_input_cache_of_fastokens_stays_off(tmp_path, monkeypatch):
    """It takes a vertical tab after a line's end for the start of a word."""
    monkeypatch.setenv("FASTOKENS_INPUT_CACHE", "4")
    folder = with_merges(tmp_path, patterns.O200K, ("Ċ", "ċ"))
    loaded, right = (TokenCounter(folder, backend=name, no_cache=True) for name in ("fastokens", "reference"))
    texts = [" a" * 5000 + ending for ending in ("\n\vy", "\n\v\n")]
    assert [loaded.count([text])[0] for text in texts] == right.count(texts)
    assert (loaded.backend, os.environ["FASTOKENS_INPUT_CACHE"]) == ("fastokens", "4")
