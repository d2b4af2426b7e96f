"""`TokenCounter`: its inputs and limits, `encode`, `inventory` and `digest`."""

import json
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shards import inputs
from tests.models import ROOT, model
from tests.shards.folders import BACKENDS, HI, counter, original, outcomes, variant
from tests.small_tokenizers import SIZE
from tokenlane import Control, TokenCounter, TokenError

END = Control("<|im_end|>")


def test_each_kind_of_input():
    items = ["", "Hi a", {"text": "Hi a"}, {"token_ids": [5, 0, 7]}, {"segments": [["Hi", False], [END.name, True]]}]
    assert counter("tiny").count(items) == [0, 2, 2, 3, 2]


@pytest.mark.parametrize(
    "item",
    [None, 7, b"Hi", {}, {"text": 7}, {"text": "a", "token_ids": []}, {"token_ids": [-1]}, {"segments": ["a"]}],
)
def test_a_bad_input_costs_only_itself(item):
    assert outcomes(counter("tiny"), ["Hi", item, "Hi a"]) == [1, "invalid_input", 2]


def test_one_text_is_not_taken_for_a_list():
    with pytest.raises(TypeError, match="list"):
        counter("tiny").count("Hi")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_lone_surrogate_is_a_replacement_character(backend):
    def shapes(text):
        return ["Hi", text, {"text": text}, {"segments": [[text, False]]}, {"messages": [{**HI[0], "content": text}]}]

    loaded = counter("tiny", backend=backend)
    assert outcomes(loaded, shapes("a\ud83db")) == loaded.count(shapes("a\ufffdb"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_million_spaces_between_two_texts(backend):
    assert counter("tiny", backend=backend).count(["Hi", " " * 10**6, "Hi a"]) == [1, 10**6, 2]


def test_a_batch_equals_its_items_from_any_thread():
    loaded = counter("tiny")
    items = [item for n in range(60) for item in (" a" * n, "ſ" * n, {"messages": HI * (n + 1)})]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda item: loaded.count([item])[0], items)) == loaded.count(items)


def test_the_inputs_may_come_from_a_generator_that_uses_the_counter(tiny):
    loaded, found = TokenCounter(tiny), []
    texts = (" a" * (loaded.count([" a" * n])[0] + len(loaded.encode([b"Hi"]))) for n in range(3))
    (thread := threading.Thread(target=lambda: found.extend(loaded.count(texts)), daemon=True)).start()
    thread.join(60)  # a deadlock fails this test, and does not hold up the rest
    assert found == [1, 2, 3]


def test_a_request_counts_under_other_servers_as_their_own_counters_count_it():
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    chats = [{"messages": messages} for messages in (HI, [{**HI[0], "content": parts}])]
    loaded, servers = counter("small-nfc"), ["vllm", "sglang", "llama.cpp"]
    bodies = [*chats, {"prompt": "x a"}, {"prompt": ["x a", "a"], "truncate_prompt_tokens": 1}]
    expected = [TokenCounter(model("small-nfc"), server=server).count(bodies) for server in servers]
    found = [loaded.count_as(inputs.Request(body), loaded.count([body])[0], servers) for body in bodies]
    assert found == list(map(list, zip(*expected, strict=True)))


def test_an_oversized_input_is_refused():
    text = "x" * (inputs.MAX_CHARS + 1)
    items = [text, {"segments": [[text[:1000], True]] * (inputs.MAX_CHARS // 1000 + 1)}, "Hi"]
    assert outcomes(counter("tiny"), items) == ["too_large", "too_large", 1]


def test_deep_nesting_is_refused():
    def chats(depth):
        value = []
        for _ in range(depth):
            value = [value]
        call = {"function": {"name": "f", "arguments": "[" * depth + "]" * depth}}
        return [
            {"messages": HI, "tools": value},
            {"messages": [{**HI[0], "extra": value}]},
            {"messages": [{"role": "assistant", "tool_calls": [call]}]},
        ]

    assert all(type(count) is int for count in counter("tiny").count(chats(100)))
    assert outcomes(counter("tiny"), chats(200) + chats(100_000)) == ["too_deep"] * 6


@pytest.mark.parametrize("backend", BACKENDS)
def test_encode_joins_runs_and_takes_them_as_ordinary_text(backend):
    loaded = counter("tiny", backend=backend)
    entries = dict(loaded.inventory())
    ids = loaded.encode([b"caf\xc3", b"", b"\xa9 <|im_", b"end|>", END])
    assert b"".join(entries[index] for index in ids[:-1]) == "café <|im_end|>".encode()
    assert entries[ids[-1]] == END
    assert loaded.encode([b"H", b"i"]) == loaded.encode([b"Hi"], max_tokens=1)
    assert len(loaded.encode([END] * 4096)) == 4096


@pytest.mark.parametrize(
    ("pieces", "code", "needed"),
    [
        ([b"\xff"], "invalid_utf8", None),
        ([b"\xc3", END, b"\xa9"], "invalid_utf8", None),
        ([b"\xed\xa0\xbd"], "invalid_utf8", None),
        ([Control("Hi")], "unknown_control", None),
        ([b""] * 4097, "too_many_pieces", None),
        ([b" a a a", END], "too_many_tokens", 4),
        (["Hi"], "invalid_input", None),
    ],
)
def test_encode_refuses(pieces, code, needed):
    with pytest.raises(TokenError) as caught:
        counter("tiny").encode(pieces, max_tokens=3)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.needed) == (code, needed)


@pytest.mark.parametrize(
    ("name", "size", "control", "lead"),
    [
        ("smollm2", 49_152, "<|im_end|>", ""),
        ("mistral-7b", 32_000, "</s>", " "),
        ("kimi-k2", 163_840, "[EOS]", ""),
        ("small-prepend", SIZE + 256 + 2, "</s>", " "),  # with its bytes, BOS and EOS
        ("small-kimi-k2", SIZE + 256, "[EOS]", ""),  # with Kimi's reserved tokens
    ],
)
def test_the_inventory_has_every_id_and_spells_what_was_encoded(name, size, control, lead):
    loaded = counter(name, backend="reference")
    inventory = loaded.inventory()
    assert [index for index, _ in inventory] == list(range(size))
    text = "naïve  吞吐量\n🦩\x00"
    *ids, last = loaded.encode([text.encode(), Control(control)])
    assert b"".join(inventory[index][1] for index in ids).decode() == lead + text
    assert inventory[last][1] == Control(control)


def test_a_wordpiece_keeps_its_mark_in_the_inventory():
    words = Path(model("bert"), "tokenizer.json").read_text()
    assert dict(counter("bert").inventory())[json.loads(words)["model"]["vocab"]["##ing"]] == b"##ing"


def test_the_digest_ignores_the_policy_and_the_date():
    assert counter("tiny", special_tokens="literal", date="2001-01-01").digest == counter("tiny").digest


def test_the_digest_ignores_path_spelling_and_backend(tmp_path):
    spec = original()
    spec["model"]["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]
    variant(tmp_path, config={"model_max_length": 7})
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec, indent=3, sort_keys=True))
    digests = {TokenCounter(tmp_path / "tokenizer.json", backend=backend).digest for backend in BACKENDS}
    assert digests == {counter("tiny").digest}


def test_the_digest_covers_all_that_decides_a_count(tmp_path):
    bpe = original()["model"]
    changes = [
        {},
        {"spec": {"model": bpe | {"merges": bpe["merges"][:-1]}}},
        {"spec": {"model": bpe | {"vocab": bpe["vocab"] | {"zz": len(bpe["vocab"])}}}},
        {"spec": {"model": bpe | {"ignore_merges": True}}},
        {"spec": {"normalizer": {"type": "NFC"}}},
        {"spec": {"pre_tokenizer": original()["pre_tokenizer"]["pretokenizers"][1]}},
        {"config": {"added_tokens_decoder": {"900": {"content": "<new>", "special": True}}}},
        {"config": {"added_tokens_decoder": {"900": {"content": "<new>", "special": False}}}},
        {"config": {"eos_token": "<|im_start|>"}},
        {"config": {"chat_template": "other"}},
    ]
    digests = {TokenCounter(variant(tmp_path, **change), backend="reference").digest for change in changes}
    assert len(digests) == len(changes)


def test_shards_loads_neither_aggregator_nor_transformers():
    script = (
        "import importlib, pkgutil, sys, shards\n"
        "for module in pkgutil.walk_packages(shards.__path__, 'shards.'):\n"
        "    'baseten' in module.name or importlib.import_module(module.name)\n"
        "counts = shards.counter.TokenCounter(sys.argv[1]).count(['Hi'])\n"
        "print(counts, {'aggregator', 'transformers'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script, model("tiny")], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "[1] set()\n", done.stderr
