import contextvars
import itertools
import json
import random
import shutil

import pytest
import tokenizers

from shards import gil
from shards.engines import prefix_cache, seams
from shards.options import CountOptions, filled
from shards.tokenizers.binding import bind
from shards.tokenizers.formats.gguf_splits import SPLITS
from shards.tokenizers.patterns import byte_level
from shards.tokenizers.vocabulary import Pipeline
from tests.models import model
from tests.small_tokenizers import PATTERN
from tokenlane import TokenCounter

PIECES = [
    *"the of tokens Latency HTTPServer it's WE'LL 1 2024 3.14".split(),  # noqa: SIM905
    *"naïve e\u0301 \u0958 \u212b модель 吞吐量 です 한국어 ١٢ ² 👩 ſ".split(),  # noqa: SIM905
    *[
        "  ",
        "\n",
        "\n\n",
        " \n",
        "\r\n",
        "\t",
        "，",
        "。",
        ".",
        "'",
        "/",
        "_",
        "\u0301",
        "\u3000",
        "\x1c",
        "▁",
        "\u180e",
    ],
    *[" "] * 20,
]


def mixed(rng, pieces, extra=()):
    return "".join(rng.choices([*PIECES, *extra], k=pieces))


def variant(tmp_path, change, name="tiny"):
    folder = shutil.copytree(model(name), tmp_path / "variant")
    spec = json.loads((folder / "tokenizer.json").read_text())
    change(spec)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return str(folder)


@pytest.mark.parametrize(
    "name",
    [
        *("qwen3", "deepseek-v3", "llama-3.1", "gpt-oss", "gemma-3", "kimi-k2"),
        *("granite-4.0", "gpt-4o", "qwen3.5", "deepseek-v4", "gemma-4", "smollm3", "llama-4", "mistral-tekken"),
        *("smollm2", "gpt2", "small-nfc", "small-fallback", "small-kimi-k2"),
    ],
)
def test_a_cut_at_every_seam_changes_no_id(name):
    cut_at_every_seam(model(name))


@pytest.mark.parametrize("pattern", [PATTERN, r"\p{N}| ?[^\s\p{L}\p{N}]+|\s+"], ids=["matches all", "drops words"])
def test_a_split_that_keeps_only_its_matches_has_seams(tmp_path, pattern):
    def as_granite(spec):
        spec["pre_tokenizer"]["pretokenizers"][0] |= {
            "pattern": {"Regex": pattern},
            "behavior": "Removed",
            "invert": True,
        }

    cut_at_every_seam(variant(tmp_path, as_granite, "small-nfc"))


@pytest.mark.parametrize(
    "name", ["llama3", "qwen2", "qwen35", "gpt-4o", "tekken", "deepseek-v3", "kimi-k2", "seed-coder", "gpt-2", "smollm"]
)
def test_a_cut_at_every_seam_changes_no_word_of_llama_cpp(name):
    """The words decide the tokens, whatever the vocabulary."""
    stages = {"type": "Sequence", "pretokenizers": byte_level(SPLITS[name].patterns)}
    vocabulary = Pipeline({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}, "pre_tokenizer": stages}, [], [])
    split = tokenizers.Tokenizer.from_str(vocabulary.json).pre_tokenizer.pre_tokenize_str
    pattern, rng = seams.find(vocabulary), random.Random(7)
    for _ in range(300):
        text = mixed(rng, 60)
        assert [word for part in cut(text, pattern) for word, _ in split(part)] == [word for word, _ in split(text)]


def cut(text, pattern):
    ends = [seam.end() for seam in pattern.finditer(text)]
    return [text[start:stop] for start, stop in zip([0, *ends], [*ends, None], strict=True)]


def cut_at_every_seam(folder):
    counter = TokenCounter(folder, backend="reference")
    vocabulary, engine = counter._binding.vocabulary, counter._backend.reference
    pattern, rng, cuts = seams.find(vocabulary), random.Random(1), 0
    words = [token.decode(errors="ignore") for _, token in rng.sample(list(vocabulary.tokens()), 40)]
    letters = [letter for point in rng.sample(range(0xD800), 40) if (letter := chr(point)).isalnum()]
    for _ in range(300):
        text = mixed(rng, 60, [*words, *letters, *list(vocabulary.controls)[:4]])
        parts = cut(text, pattern)
        cuts += len(parts) - 1
        for special in (True, False):
            assert [id for ids in engine.encode(parts, special) for id in ids] == engine.encode([text], special)[0], (
                text
            )
    assert cuts > 1000


@pytest.mark.parametrize("name", ["mistral-7b", "small-prepend", "bert", "t5"])
def test_other_pipelines_have_no_seams(name):
    assert seams.find(bind(model(name), filled(CountOptions, {})).vocabulary) is None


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
        *(("qwen3", "native"), ("kimi-k2", "native"), ("llama-3.1", "basetenkenizer")),
        *(("smollm2", "reference"), ("small-nfc", "basetenkenizer"), ("small-kimi-k2", "fastokens")),
        *(("small-fallback", "fastokens"), ("granite-4.0", "fastokens")),
    ],
)
def test_edited_and_extended_histories_count_the_same_with_and_without_it(name, backend):
    cached, plain = (TokenCounter(model(name), backend=backend, no_cache=off) for off in (False, True))
    rng, names = random.Random(2), list(cached._binding.vocabulary.controls)[:3]
    histories = [[], [], []]
    for _ in range(30):
        for history in histories:
            if history and rng.random() < 0.3:
                message = rng.choice(history)
                at = rng.randrange(len(message["content"]) + 1)
                insert = rng.choice(["", "x", " ", "\ud83d", "a" * 25_001, mixed(rng, 5)])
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


def test_it_is_bounded_and_keeps_what_is_in_use(tiny):
    import tracemalloc

    counter, rng = TokenCounter(tiny), random.Random(5)
    small = prefix_cache.Cache(counter._backend.count, seams.find(counter._binding.vocabulary), 1 << 16)
    kept, filler = mixed(rng, 40_000), mixed(rng, 40_000)
    small.count([kept], True)
    tracemalloc.start()
    for shift in range(300):
        small.count([filler[shift:]], True)
        before = small.spared
        small.count([kept], True)
        assert small.spared - before == len(kept)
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
