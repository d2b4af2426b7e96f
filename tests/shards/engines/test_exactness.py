"""Real and small tokenizers: the reference vectors, and the quick differential run, on every backend."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest
import tokenizers

from shards import differ
from shards.engines import backends, fastokens
from tests.models import SMALL, model
from tests.shards.folders import BACKENDS, NINE, Loads, outcomes, variant
from tests.shards.vectors import vectors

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


@pytest.fixture(scope="module", params=[*NINE, *SMALL])
def loads(request):
    return Loads(request.param)


def engines(loads):
    return {name: engine for name in backends.FAST if (engine := loads.counter(name)._backend.fast)}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("tokens", {}),
        ("tokens", {"no_cache": True}),
        ("tokens_literal", {"special_tokens": "literal"}),
        ("tokens_transformers", {"loader": "transformers"}),
    ],
    ids=["default", "no cache", "literal", "transformers"],
)
def test_vectors(loads, backend, key, options):
    counter = loads.counter(backend, **options)
    instead = "fastokens" if backend == "native" else "reference"
    if "loader" in options and loads.name == "deepseek-v3" and version("transformers").startswith("5.5."):
        from transformers import AutoTokenizer  # this release builds another tokenizer than the vectors' did

        texts = [" ", "Hello, world!", "def f(x):\n    return 12345", "吞吐量 naïve"]
        theirs = AutoTokenizer.from_pretrained(model(loads.name))(texts, add_special_tokens=False)["input_ids"]
        assert counter.count(texts) == list(map(len, theirs))
        return
    if "loader" not in options:
        assert counter.backend == (instead if loads.name in REFUSED[backend] else backend)
    elif backend == "fastokens" and loads.name != "mistral-7b":  # transformers gives that one a Metaspace
        assert counter.backend == backend
    assert mismatches(counter, vectors(loads.name), key) == []


def test_quick_differential_run(loads):
    reference = loads.counter("reference")
    found = differ.compare(reference._binding, reference._backend.reference, engines(loads), seed=1, long=False)
    assert "fastokens" in found
    for outcome in found.values():
        assert outcome.differences == []
        assert outcome.doubted + outcome.raised < outcome.texts / 4


@pytest.mark.parametrize("backend", backends.FAST)
def test_known_differences_go_to_the_reference(loads, backend):
    counter, reference = loads.counter(backend), loads.counter("reference")
    rare = "\u017f\u180e\u1ae0\u1df6\U000323b0\U00010d24\U00016ff4"
    texts = [f"it'{c}'LLe a{c}b  {c} 1{c}234 e\u0301{c}\u0323 中{c}文" for c in rare]
    assert [counter.encode([text.encode()]) for text in texts] == [reference.encode([text.encode()]) for text in texts]
    mixed = [each for text in texts for each in (text, "plain")]
    assert counter.count(mixed) == reference.count(mixed)


def test_ordinary_text_stays_on_the_fast_engines(loads):
    text = "It’s ₹5 — naïve Straße, Việt, модель, 吞吐量，トークン。한국어 ภาษาไทย हिन्दी العربية 👩\u200d💻⭐\ufe0f🙂"
    assert {engine.doubts(text, True) for engine in engines(loads).values()} == {False}


def test_a_lone_surrogate_and_a_million_spaces_between_ordinary_texts(loads):
    texts = ["Hi", "a\ud800b", "Hi", "a" + " " * 10**6 + "b", "Hi"]
    expected = outcomes(loads.counter("reference"), texts)
    assert {type(count) for count in expected} == {int}
    assert [outcomes(loads.counter(backend), texts) for backend in backends.FAST] == [expected] * 3


@pytest.mark.parametrize("name", ["kimi-k3", "small-kimi-k3"])
def test_kimi_k3_chats_through_its_own_code(name):
    loads = Loads(f"{name}-code")
    for backend in BACKENDS:
        for key, options in (("tokens", {}), ("tokens_literal", {"special_tokens": "literal"})):
            counter = loads.counter(backend, trust_remote_code=True, **options)
            assert counter.backend == backend
            assert mismatches(counter, vectors(name, with_code=True), key) == [], backend
    counter = loads.counter("auto", trust_remote_code=True, loader="transformers")
    assert mismatches(counter, vectors(name, with_code=True), "tokens_transformers") == []


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
def test_other_pipelines_count_as_their_reference(name):
    reference = tokenizers.Tokenizer.from_file(str(Path(model(name)) / "tokenizer.json"))
    reference.no_truncation()
    reference.no_padding()
    loads = Loads(name)
    texts = [text for _, kind in differ.cases(loads.counter("auto")._binding, 2, False) for text in list(kind)[-60:]]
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
