"""The kernel against the reference. `make sanitize` runs these under ASan and UBSan."""

import random

import pytest

from shards import differ
from shards.engines import prints
from shards.engines.native import grammars
from tests.models import model
from tests.shards.folders import original, variant
from tests.shards.texts import mixed
from tokenlane import TokenCounter


def differences(loaded):
    assert loaded.backend == "native"
    engines = {"native": loaded._backend.fast}
    found = differ.compare(loaded._binding, loaded._backend.reference, engines, seed=2, long=False)["native"]
    assert found.doubted == found.raised == 0
    return found.differences


# One of each of the kernel's grammars. test_exactness.py has the other models.
@pytest.mark.parametrize("name", ["small-nfc", "small-fallback", "small-kimi-k2", "smollm2", "gpt2", "deepseek-v3"])
def test_it_is_the_default_and_agrees_with_the_reference(name):
    assert differences(TokenCounter(model(name))) == {}


def random_merges(rng, alphabet):
    """Return merges in any order, several to a token, and tokens that no merge makes."""
    tokens, merges = list(alphabet), []
    while len(merges) < 150:
        if len(token := (pair := rng.choices(tokens, k=2))[0] + pair[1]) < 9 and pair not in merges:
            tokens += [token] * (token not in tokens)
            merges.append(pair)
    rng.shuffle(merges)
    return tokens + ["".join(rng.choices(alphabet, k=rng.choice([2, 3, 20]))) for _ in range(9)], merges


@pytest.mark.parametrize("seed", range(6))
def test_any_merges_in_any_order_on_both_paths(tmp_path, seed):
    rng, bpe = random.Random(seed), original()["model"]
    # Beside a, b and a space are the bytes of é and 中.
    tokens, merges = random_merges(rng, [*"abĠ", *("Ã©ä¸Ń" if seed % 3 else "")])
    vocab = {
        token: id for id, token in enumerate(dict.fromkeys([*(it for it in bpe["vocab"] if len(it) == 1), *tokens]))
    }
    # The reference drops a byte that has no token, and merges across it. Here: U+001D, and a byte of 丰 or 文.
    vocab = {token: id for token, id in vocab.items() if token not in ("ĝ", *["", "°", "æ"][seed // 2])}
    changed = {"model": bpe | {"vocab": vocab, "merges": merges, "ignore_merges": bool(seed % 2)}, "added_tokens": []}
    loaded = TokenCounter(variant(tmp_path, changed, {"eos_token": None}))
    texts = ["".join(rng.choices("aaabbé中中中 \x1d丰文", k=rng.choice([2, 3, 9, 40, 300]))) for _ in range(1500)]
    texts += [token.decode(errors="ignore") for _, token in loaded._binding.vocabulary.tokens()]
    for loaded._backend.fast.vectors in (True, False):
        assert loaded._backend.fast.count(texts, True) == loaded._backend.reference.count(texts, True)


@pytest.mark.parametrize("pattern", list(grammars.KNOWN)[1::8], ids=lambda pattern: str(len(pattern)))
def test_patterns_that_no_shared_tokenizer_has(tmp_path, pattern):
    """Every pair of common bytes merges, so a wrong split changes the count."""
    spec, alphabet = original(), "aAsS'1/.ĠĊ~Ì"
    spec["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": pattern}
    for left in alphabet:
        for right in alphabet:
            if spec["model"]["vocab"].setdefault(left + right, size := len(spec["model"]["vocab"])) == size:
                spec["model"]["merges"].append([left, right])
    assert differences(TokenCounter(variant(tmp_path, spec))) == {}


@pytest.mark.parametrize("name", ["small-nfc", "small-fallback"])
def test_a_long_piece_and_a_long_run_of_marks(name):
    loaded = TokenCounter(model(name), no_cache=True)
    texts = ["the" * 100_000, "e" + "\u0301\u0323" * 30_000, "中文" * 30_000]
    assert loaded.count(texts) == loaded._backend.reference.count(texts, True)


@pytest.mark.parametrize("name", ["small-nfc", "small-fallback", "small-kimi-k2", "qwen3", "deepseek-v3", "gemma-3"])
def test_the_kernels_prints_are_those_of_the_references_ids(name):
    """The two spellings of a SentencePiece model's space are one token, with two prints."""
    backend, rng = TokenCounter(model(name))._backend, random.Random(3)
    texts = [mixed(rng, rng.choice([5, 300]), list(backend._vocabulary.controls)[:6]) for _ in range(200)]
    texts = [text.replace("▁", " ") for text in ["", "a" * 500, "世界" * 100, *texts]]
    assert backend.name == "native"
    for special in (True, False):
        assert backend.fast.prints(texts, special, None) == backend.reference.prints(texts, special, backend.table)


def test_the_chain_is_the_same_in_python_and_never_changes():
    rng = random.Random(4)
    for size in range(50):
        given = rng.randbytes(4 * size), rng.randrange(100), rng.getrandbits(64)
        assert prints.chain(*given) == prints.slow_chain(*given)
    # Runs store these.
    assert prints.chain(prints.print_of(b"a token of 19 bytes").to_bytes(4, "little") * 17, 0, 0)[:2] == (
        17,
        0x5A3BCA7DF4438DA0,
    )
