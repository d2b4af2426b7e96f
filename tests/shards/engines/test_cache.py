import contextvars
import gc
import itertools
import json
import random
import shutil

import pytest
import tokenizers

from shards import gil
from shards.engines import prefix_cache, seams
from shards.options import CountOptions, filled
from shards.tokenizers import patterns
from shards.tokenizers.binding import bind
from shards.tokenizers.formats.gguf_splits import SPLITS
from shards.tokenizers.vocabulary import Pipeline, byte_level
from tests.models import model
from tests.shards.texts import DOUBTED, cut, mixed
from tokenlane import TokenCounter


def variant(tmp_path, change, name="tiny"):
    folder = shutil.copytree(model(name), tmp_path / "variant")
    spec = json.loads((folder / "tokenizer.json").read_text())
    change(spec)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return str(folder)


@pytest.mark.parametrize(
    "name", ["llama3", "qwen2", "qwen35", "gpt-4o", "tekken", "deepseek-v3", "kimi-k2", "seed-coder", "gpt-2", "smollm"]
)
def test_a_cut_at_every_seam_changes_no_word_of_llama_cpp(name):
    """The words decide the tokens, whatever the vocabulary."""
    stages = {"type": "Sequence", "pretokenizers": byte_level(SPLITS[name].patterns)}
    vocabulary = Pipeline({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}, "pre_tokenizer": stages})
    split = tokenizers.Tokenizer.from_str(vocabulary.json()).pre_tokenizer.pre_tokenize_str
    pattern, rng = seams.find(vocabulary), random.Random(7)
    for _ in range(300):
        text = mixed(rng, 60, DOUBTED)
        assert [word for part in cut(text, pattern) for word, _ in split(part)] == [word for word, _ in split(text)]


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_other_pipelines_have_no_seams(name):
    assert seams.find(bind(model(name), filled(CountOptions, {})).vocabulary) is None


@pytest.mark.parametrize("pattern", [r"\S+ ?|\s+", r"[|\s]+", r"(?:\p{N}|\s)+", r"\p{N}|", patterns.GGUF_BLOOM])
def test_a_pattern_with_an_unknown_alternative_may_reach_over_a_seam(pattern):
    assert patterns.stays_within_seams(patterns.LLAMA3)
    assert not patterns.stays_within_seams(f"{patterns.LLAMA3}|{pattern}")


ADDED = {"id": 999, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": False}


@pytest.mark.parametrize(
    "change",
    [
        lambda spec: spec["added_tokens"].append(ADDED | {"content": "a b"}),
        lambda spec: spec["added_tokens"].append(ADDED | {"content": "a", "rstrip": True}),
        lambda spec: spec["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": r"\S+ ?|\s+"}),
        lambda spec: spec.update(normalizer={"type": "Strip", "strip_left": True, "strip_right": True}),
        lambda spec: spec.update(normalizer={"type": "Prepend", "prepend": "x"}),
    ],
)
def test_a_tokenizer_whose_tokens_may_span_a_space_is_not_cut_there(tmp_path, change):
    folder, texts = variant(tmp_path, change), ["1a b" * 20_000, "a b " * 20_000, " a" * 40_000]
    plain = TokenCounter(folder, backend="reference", no_cache=True)
    assert TokenCounter(folder, backend="reference").count(texts) == plain.count(texts)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *(("qwen3", "native"), ("small-kimi-k2", "native"), ("small-nfc", "basetenkenizer")),
        *(("small-nfc", "reference"), ("small-fallback", "fastokens")),
    ],
)
def test_edited_and_extended_histories_count_the_same_with_and_without_it(name, backend):
    cached, plain = (TokenCounter(model(name), backend=backend, no_cache=off) for off in (False, True))
    rng, names = random.Random(2), list(cached._binding.vocabulary.controls)[:3]
    histories = [[], [], []]
    for _ in range(20):
        for history in histories:
            if history and rng.random() < 0.3:
                message = rng.choice(history)
                at = rng.randrange(len(message["content"]) + 1)
                insert = rng.choice(["", "x", " ", "\ud83d", "a" * 25_001, mixed(rng, 5, DOUBTED)])
                message["content"] = message["content"][:at] + insert + message["content"][at + rng.randrange(9) :]
            elif len(history) > 12:
                del history[:2]
            else:
                history.append({"role": ("user", "assistant")[len(history) % 2], "content": mixed(rng, 1500, names)})
        inputs = [{"messages": history} for history in histories]
        joined = "".join(message["content"] for message in histories[0])
        inputs += [joined, {"segments": [[joined, False]]}, joined]
        assert cached.count(inputs) == plain.count(inputs)
    assert cached.cache_hit_rate > 0.4
    assert plain.cache_hit_rate is None


def test_a_prefix_shared_inside_one_message_is_encoded_once(tiny):
    counter, rng = TokenCounter(tiny), random.Random(3)
    prefix = mixed(rng, 100_000)
    for _ in range(10):
        counter.count([{"messages": [{"role": "user", "content": prefix + mixed(rng, 1000)}]}])
    assert 0.85 < counter.cache_hit_rate < 0.9


def test_long_prefixes_that_part_anywhere_count_the_same(tiny):
    cached, plain, rng = TokenCounter(tiny), TokenCounter(tiny, no_cache=True), random.Random(6)
    text = mixed(rng, 120_000)
    ends = list(itertools.accumulate(map(len, prefix_cache.blocks(text, seams.find(cached._binding.vocabulary)))))
    for _ in range(150):
        edited = text[: rng.choice(ends[-4:]) + rng.choice((-1, 0, 0, 1, 99))] + rng.choice(("", "ne", " a", "\u0301"))
        inputs = [{"segments": [[edited, rng.random() < 0.8]]}]
        assert cached.count(inputs) == plain.count(inputs)
    assert cached._cache._prefixes


def test_new_text_is_no_hit(tiny):
    counter, rng = TokenCounter(tiny), random.Random(4)
    counter.count([mixed(rng, size) for size in (10, 3000, 3000, 50_000)])
    assert counter.cache_hit_rate == 0


def test_it_is_bounded_and_keeps_what_is_in_use(tiny, monkeypatch):
    import tracemalloc

    counter, rng = TokenCounter(tiny), random.Random(5)
    small = prefix_cache.PrefixCache(
        counter._backend.count, counter._backend.prints, seams.find(counter._binding.vocabulary)
    )
    monkeypatch.setattr(prefix_cache, "_SHARE", (1 << 16) // 3)
    kept, filler = mixed(rng, 40_000), mixed(rng, 40_000)
    small.count([kept], True)
    tracemalloc.start()
    for shift in range(300):
        small.count([filler[shift:]], True)
        before = small.spared
        small.count([kept], True)
        assert small.spared - before == len(kept)
    gc.collect()  # which empties Python's own lists of spare tuples
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1 << 16


def test_a_long_history_is_counted_in_turns(tiny):
    counter, pauses = TokenCounter(tiny), []
    body = {"messages": [{"role": "user", "content": " a" * 1000}] * 100}
    context = contextvars.copy_context()
    context.run(gil.pause.set, lambda: pauses.append(1))
    assert context.run(counter.count, [body]) == TokenCounter(tiny, no_cache=True).count([body])
    assert len(pauses) > 100
