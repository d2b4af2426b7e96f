"""Real tokenizers: the reference vectors, and the quick differential run, on every backend."""

import copy
import datetime
import gzip
import json
from pathlib import Path

import pytest
import tokenizers

from shards import TokenCounter, backends, differ
from tests.models import model, shared
from tests.shards.folders import BACKENDS, NINE, outcomes

# The reference takes over for these. Any other fall-back would leave an engine untested.
REFUSED = {"fastokens": {"llama-2"}, "basetenkenizer": {"smollm2", "gemma-3", "llama-2"}, "reference": set()}


def vectors(name):
    with gzip.open(shared(f"vectors/{name}.jsonl.gz")) as file:
        return [json.loads(line) for line in file]


def on_each_backend(name, **options):
    """Return a counter for each backend. They share the reference, which takes seconds to load."""
    first = TokenCounter(model(name), backend="reference", date=datetime.date(2026, 12, 25), **options)
    counters = {backend: copy.copy(first) for backend in BACKENDS}
    for backend, counter in counters.items():
        counter._backend = backends.Backend(backend, first._binding.vocabulary, first._backend.reference)
    return counters


def mismatches(counter, cases, key):
    assert len(cases) > 10
    counts = outcomes(counter, [case["input"] for case in cases])
    pairs = zip(cases, counts, strict=True)
    return [(ascii(case["input"])[:100], case[key], count) for case, count in pairs if count != case[key]]


@pytest.fixture(scope="module", params=NINE)
def loaded(request):
    return request.param, on_each_backend(request.param)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_backend_asked_for_counts(loaded, backend):
    name, counters = loaded
    assert counters[backend]._backend.name == ("reference" if name in REFUSED[backend] else backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_vectors(loaded, backend):
    name, counters = loaded
    cases = [case for case in vectors(name) if not case.get("needs_model_code")]
    assert mismatches(counters[backend], cases, "tokens") == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_vectors_with_literal_special_tokens(loaded, backend):
    name, counters = loaded
    counter = copy.copy(counters[backend])
    counter._recognize = False
    cases = [{"tokens_literal": case["tokens"]} | case for case in vectors(name) if not case.get("needs_model_code")]
    assert mismatches(counter, cases, "tokens_literal") == []


def test_quick_differential_run(loaded):
    name, counters = loaded
    engines = {backend: counter._backend.fast for backend, counter in counters.items() if counter._backend.fast}
    reference = counters["reference"]
    found = differ.compare(reference._binding, reference._backend.reference, engines, seed=1, long=False)
    assert set(found) == {backend for backend in backends.FAST if name not in REFUSED[backend]}
    for outcome in found.values():
        assert outcome.differences == []
        assert outcome.doubted < outcome.texts / 4


@pytest.mark.parametrize("backend", backends.FAST)
def test_known_differences_go_to_the_reference(loaded, backend):
    _, counters = loaded
    rare = "\u017f\u180e\u1ae0\u1df6\U000323b0\U00010d24"
    texts = [f"it'{c}'LLe a{c}b  {c} 1{c}234 e\u0301{c}\u0323 中{c}文" for c in rare]
    expected = counters["reference"]._backend.reference.encode(texts, True)
    assert [counters[backend]._backend.encode(text, True) for text in texts] == expected
    mixed = [text for pair in zip(texts, ["plain"] * len(texts), strict=True) for text in pair]
    assert counters[backend].count(mixed) == counters["reference"].count(mixed)


def test_ordinary_text_stays_on_the_fast_engines(loaded):
    _, counters = loaded
    text = "It’s ₹5 — naïve Straße, Việt, модель, 吞吐量，トークン。한국어 ภาษาไทย हिन्दी العربية 👩\u200d💻⭐\ufe0f🙂"
    engines = [counter._backend.fast for counter in counters.values()]
    assert not any(engine.doubts(text, True) for engine in engines if engine)


@pytest.mark.parametrize("name", NINE)
def test_vectors_through_transformers(name):
    cases = [{"tokens_transformers": case["tokens"]} | case for case in vectors(name)]
    cases = [case for case in cases if not case.get("needs_model_code")]
    for backend, counter in on_each_backend(name, loader="transformers").items():
        assert mismatches(counter, cases, "tokens_transformers") == [], backend


def test_kimi_k3_chats_through_its_own_code():
    cases = [case for case in vectors("kimi-k3") if case.get("needs_model_code")]
    for backend, counter in on_each_backend("kimi-k3-code", trust_remote_code=True).items():
        assert counter._backend.name == backend
        assert mismatches(counter, cases, "tokens") == [], backend


@pytest.mark.parametrize("backend", ["auto", *BACKENDS])
@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
def test_other_pipelines_count_as_their_reference(name, backend):
    reference = tokenizers.Tokenizer.from_file(str(Path(model(name)) / "tokenizer.json"))
    reference.no_truncation()
    reference.no_padding()
    counter = TokenCounter(model(name), backend=backend)
    texts = [text for _, texts in differ.cases(counter._binding, 2, False) for text in list(texts)[-60:]]
    texts += ["", "word " * 2000, "[CLS] a </s> b <|endoftext|> <extra_id_0>"]
    assert counter.count(texts) == [len(ids) for ids in reference.encode_batch_fast(texts, add_special_tokens=False)]


def test_the_differential_command_reports_an_unguarded_difference(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["differ", "--unguarded", model("qwen3")])
    assert differ.main() == 1
    assert "\n  code points: " in capsys.readouterr().out


def test_the_differential_command_passes_a_sound_tokenizer(monkeypatch, capsys, tiny):
    monkeypatch.setattr("sys.argv", ["differ", tiny])
    assert differ.main() == 0
    assert capsys.readouterr().out.count(", 0 differences") == 2
