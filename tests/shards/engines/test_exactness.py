"""Real and small tokenizers: the reference vectors, and the quick differential run, on every backend."""

import json
import random
from importlib.metadata import version
from pathlib import Path

import pytest
import tokenizers

from shards import differ
from shards.engines import backends, fastokens, seams
from tests.models import SMALL, model
from tests.shards.folders import BACKENDS, Loads, outcomes, variant
from tests.shards.texts import DOUBTED, cut, mixed
from tests.shards.vectors import vectors
from tests.small_tokenizers import PATTERN
from tokenlane import TokenCounter

# The next backend takes over for these. Any other fall-back would leave an engine untested.
REFUSED = {
    "native": {"mistral-7b", "small-prepend"},
    "fastokens": set(),
    "basetenkenizer": {"smollm2", "gemma-3", "mistral-7b", "small-fallback", "small-prepend"},
    "reference": set(),
}


def mismatches(counter, cases, key):
    counts = outcomes(counter, [case["input"] for case in cases])
    triples = zip(cases, [case.get(key, case["tokens"]) for case in cases], counts, strict=True)
    return [(ascii(case["input"])[:100], right, count) for case, right, count in triples if count != right]


# The fast engines that each model is tried on. A library takes seconds to load a large vocabulary, so it gets one of
# each kind of pipeline, and the kernel gets all.
LIBRARY = ("native", "fastokens")
ENGINES = {
    **dict.fromkeys((*SMALL, "smollm2", "qwen3", "deepseek-v3", "kimi-k2", "mistral-7b"), backends.FAST),
    **dict.fromkeys(("gpt-oss", "gemma-3"), LIBRARY),
    **dict.fromkeys(("llama-3.1", "kimi-k3"), ("native",)),
}
# These have no vectors of chats.
NEWER = {
    **dict.fromkeys(("gpt-4o", "granite-4.0", "mistral-tekken"), LIBRARY),
    **dict.fromkeys(("deepseek-v4", "smollm3", "qwen3.5", "gemma-4", "llama-4"), ("native",)),
}


@pytest.fixture(scope="module", params=ENGINES)
def loads(request):
    return Loads(request.param)


def counters(loads, **options):
    """Return a counter for the reference, and for each fast engine that the model is tried on."""
    names = ("reference", *(ENGINES | NEWER)[loads.name])
    return {name: loads.counter(name, **options) for name in names if loads.name not in REFUSED[name]}


def engines(loads):
    return {name: counter._backend.fast for name, counter in counters(loads).items() if name != "reference"}


def test_an_engine_gives_way_only_where_it_is_known_to(loads):
    for backend in ENGINES[loads.name]:
        instead = "fastokens" if backend == "native" else "reference"
        assert loads.counter(backend).backend == (instead if loads.name in REFUSED[backend] else backend)


@pytest.mark.parametrize(("key", "policy"), [("tokens", "recognize"), ("tokens_literal", "literal")])
def test_vectors(loads, key, policy):
    for backend, counter in counters(loads, special_tokens=policy).items():
        assert mismatches(counter, vectors(loads.name), key) == [], backend


def test_vectors_through_transformers(loads):
    if loads.name == "deepseek-v3" and version("transformers").startswith("5.5."):
        pytest.skip("this release builds another tokenizer than the vectors' did")
    for backend in BACKENDS if loads.name in (*SMALL, "smollm2") else ["reference"]:
        counter = loads.counter(backend, loader="transformers")
        assert mismatches(counter, vectors(loads.name), "tokens_transformers") == [], backend


def differential_run(loads):
    reference = loads.counter("reference")
    trials = differ.compare(reference._binding, reference._backend.reference, engines(loads), seed=1, long=False)
    for backend, trial in trials.items():
        assert (loads.counter(backend).backend, trial.differences) == (backend, {})
        assert trial.doubted + trial.raised <= (0 if backend == "native" else trial.texts / 4)


def cut_at_every_seam(counter):
    vocabulary, engine = counter._binding.vocabulary, counter._backend.reference
    pattern, rng = seams.find(vocabulary), random.Random(1)
    words = [token.decode(errors="ignore") for _, token in rng.sample(list(vocabulary.tokens()), 40)]
    letters = [letter for letter in map(chr, rng.sample(range(0xD800), 40)) if letter.isalnum()]
    texts = [mixed(rng, 60, [*DOUBTED, *words, *letters, *list(vocabulary.controls)[:4]]) for _ in range(300)]
    parts = [part for text in texts for part in cut(text, pattern)]
    assert len(parts) > 1300
    for special in (True, False):
        joined, whole = ([id for ids in engine.encode(each, special) for id in ids] for each in (parts, texts))
        assert joined == whole


def test_quick_differential_run(loads):
    differential_run(loads)


def test_a_cut_at_every_seam_changes_no_id(loads):
    counter = loads.counter("reference")
    if loads.name in REFUSED["native"]:  # these put a space before each text
        assert seams.find(counter._binding.vocabulary) is None
    else:
        cut_at_every_seam(counter)


@pytest.mark.parametrize("name", NEWER)
def test_a_newer_model_agrees_with_the_reference_and_has_seams(name):
    loads = Loads(name)
    differential_run(loads)
    cut_at_every_seam(loads.counter("reference"))


@pytest.mark.parametrize("pattern", [PATTERN, r"\p{N}| ?[^\s\p{L}\p{N}]+|\s+"], ids=["matches all", "drops words"])
def test_a_split_that_keeps_only_its_matches_has_seams(tmp_path, pattern):
    spec = json.loads(Path(model("small-nfc"), "tokenizer.json").read_text())
    spec["pre_tokenizer"]["pretokenizers"][0] |= {"pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}
    cut_at_every_seam(TokenCounter(variant(tmp_path, spec), backend="reference"))


def test_the_seams_of_gpt2():
    cut_at_every_seam(TokenCounter(model("gpt2"), backend="reference"))


def test_known_differences_go_to_the_reference(loads):
    reference = loads.counter("reference")
    rare = "\u017f\u180e\u1ae0\u1df6\U000323b0\U00010d24\U00016ff4"
    texts = [f"it'{c}'LLe a{c}b  {c} 1{c}234 e\u0301{c}\u0323 中{c}文" for c in rare]
    among_others = [each for text in texts for each in (text, "plain")]
    for backend, counter in counters(loads).items():
        assert counter.count(among_others) == reference.count(among_others), backend
        if backend != "native":  # which makes no ids
            assert all(counter.encode([text.encode()]) == reference.encode([text.encode()]) for text in texts), backend


def test_ordinary_text_stays_on_the_fast_engines(loads):
    text = "It’s ₹5 — naïve Straße, Việt, модель, 吞吐量，トークン。한국어 ภาษาไทย हिन्दी العربية 👩\u200d💻⭐\ufe0f🙂"
    assert {engine.doubts(text) for engine in engines(loads).values()} == {False}


@pytest.mark.parametrize("name", ["small-fallback", "small-kimi-k2", "small-nfc"])
def test_a_lone_surrogate_and_a_million_spaces_between_ordinary_texts(name):
    texts = ["Hi", "a\ud800b", "Hi", "a" + " " * 10**6 + "b", "Hi"]
    expected, *others = [outcomes(counter, texts) for counter in counters(Loads(name)).values()]
    assert {type(count) for count in expected} == {int}
    assert all(counts == expected for counts in others)


@pytest.mark.parametrize(("name", "tried"), [("kimi-k3", ["native"]), ("small-kimi-k3", BACKENDS)])
def test_kimi_k3_chats_through_its_own_code(name, tried):
    loads = Loads(f"{name}-code")
    for backend in tried:
        for key, options in (("tokens", {}), ("tokens_literal", {"special_tokens": "literal"})):
            counter = loads.counter(backend, trust_remote_code=True, **options)
            assert counter.backend == backend
            assert mismatches(counter, vectors(name, with_code=True), key) == [], backend
    counter = loads.counter("native", trust_remote_code=True, loader="transformers")
    assert mismatches(counter, vectors(name, with_code=True), "tokens_transformers") == []


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
def test_other_pipelines_count_as_their_reference(name):
    reference = tokenizers.Tokenizer.from_file(str(Path(model(name)) / "tokenizer.json"))
    reference.no_truncation()
    reference.no_padding()
    loads = Loads(name)
    vocabulary = loads.counter("auto")._binding.vocabulary
    words = [token.decode(errors="ignore") for _, token in vocabulary.tokens()]
    texts = [text for _, kind in differ.cases(vocabulary, words, 2, False) for text in list(kind)[-60:]]
    texts += ["", "word " * 2000, "[CLS] a </s> b <|endoftext|> <extra_id_0>"]
    expected = [len(ids) for ids in reference.encode_batch_fast(texts, add_special_tokens=False)]
    for backend in ("auto", *BACKENDS):
        assert loads.counter(backend).count(texts) == expected, backend


def run_differ(monkeypatch, capsys, *arguments):
    monkeypatch.setattr("sys.argv", ["differ", *map(str, arguments)])
    return differ.main(), capsys.readouterr().out


def test_a_pattern_that_no_engine_knows_differs_only_without_the_rules(monkeypatch, capsys, tmp_path):
    spec = json.loads((Path(model("smollm2")) / "tokenizer.json").read_text())
    split = {"type": "Split", "pattern": {"Regex": r" ?\p{L}+|\p{N}{1,2}|\s+(?!\S)|\s+"}, "behavior": "Isolated"}
    stages = [split | {"invert": False}, spec["pre_tokenizer"]["pretokenizers"][1] | {"use_regex": False}]
    variant(tmp_path, spec | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": stages}})
    status, text = run_differ(monkeypatch, capsys, tmp_path)
    assert (status, text.count(", 0 differences")) == (0, 2)
    status, text = run_differ(monkeypatch, capsys, "--unguarded", tmp_path)
    assert (status, "\\u180e" in text) == (1, True)


def test_the_differ_finds_a_fault_that_the_probes_miss(monkeypatch, capsys, tiny):
    real = fastokens.Fastokens.encode

    def drops_a_letter(self, texts, special):
        return real(self, [text.replace("\u01a2", "") for text in texts], special)

    monkeypatch.setattr(fastokens.Fastokens, "encode", drops_a_letter)
    status, text = run_differ(monkeypatch, capsys, tiny)
    assert (status, "  code points: " in text) == (1, True)
