"""Each GGUF tokenizer that Tokenlane knows gives the ids that llama.cpp's own `llama-tokenize` gives."""

import json
import os
import random
import subprocess

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from shards.engines.probes import ALPHABETS
from shards.tokenizers.formats.gguf_splits import SPLITS
from tests.e2e.conftest import _install
from tests.models import cached, more
from tests.shards import ggufs
from tests.shards.folders import bound
from tokenlane import TokenCounter

# These came after the build of llama.cpp that conda-forge has.
NEWER = {"glm5", "mellum2"}
PUNCTUATION = [*"!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~…。，、।—“”€→ ", "a", "B", "1", "\n"]
WORDS = [*"   \n'.", "the", "The", "HTTP", "Мир", "мир", "ß", "É", "中文", "か", "ー", "한", "कि", "1234", "'s", "'LL"]
# llama.cpp does not take the long s for an "s" in a contraction, which no real vocabulary has a token to show.
KINDS = [[part for part in parts if part != "\u017f"] for parts in (*ALPHABETS.values(), PUNCTUATION, WORDS)]


def texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(rng.choice(KINDS) + rng.choice(KINDS), k=rng.randrange(1, 25))) for _ in range(count)]


@pytest.fixture(scope="module")
def compare():
    if os.environ.get("E2E") != "1":
        pytest.skip("llama.cpp runs under `make e2e`")
    program = cached("llama", _install) / "env/bin/llama-tokenize"

    def run(path, samples):
        """One process takes all the texts, with a control between them."""
        counter = TokenCounter(path, backend="reference")
        control = counter._binding.variables["eos_token"]
        whole = control.join(samples)
        command = [program, "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
        ids = json.loads(subprocess.run(command, input=whole.encode(), capture_output=True, check=True).stdout)
        ours, entries = counter._backend.reference.encode([whole], True)[0], dict(counter.inventory())
        theirs = ids[counter._binding.leading :]
        if ours != theirs:
            at = next(index for index, (one, other) in enumerate(zip(ours, theirs, strict=False)) if one != other)
            around = [[entries[index] for index in each[max(at - 2, 0) : at + 6]] for each in (ours, theirs)]
            pytest.fail(f"ours {around[0]}, llama.cpp's {around[1]}")

    return run


@pytest.fixture(scope="module")
def unsplit():
    """A BPE that was trained with no splitting, so it has tokens across the places where any pattern splits."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=12000, initial_alphabet=alphabet, special_tokens=["<e>"], show_progress=False
    )
    tokenizer.train_from_iterator(texts(0, 8000), trainer)
    spec = json.loads(tokenizer.to_str())
    # Without its merge, this token shows whether whole words are looked up.
    spec["model"]["merges"].remove(next(pair for pair in spec["model"]["merges"] if "".join(pair) == "the"))
    return spec


@pytest.mark.parametrize("pre", sorted(SPLITS.keys() - NEWER))
def test_a_pre_tokenizer(compare, unsplit, tmp_path, pre):
    keys = ggufs.converted(unsplit, pre) | {"bos_token_id": 0, "eos_token_id": 0}
    # The first name of a split is tried in full. Of the others, it remains to be shown that they have the same.
    first = min(name for name in SPLITS.keys() - NEWER if SPLITS[name] == SPLITS[pre])
    compare(ggufs.write(tmp_path / "m.gguf", keys), texts(1, 3000 if pre == first else 600))


@pytest.mark.parametrize("name", ["deepseek-coder", "gemma-4", "llama-bpe", "llama-spm", "qwen2"])
def test_a_real_vocabulary(compare, name):
    path = more("gguf") / f"ggml-vocab-{name}.gguf"
    added = bound(path).vocabulary.added
    runs = [f"a{unit * length}b" for unit in ("\n", " ", "\t", "\n ") for length in range(100)]
    compare(path, [*texts(2, 1000), *runs, *(f"a {name} b{name}\n" for name in [*added, "</s>", "<0x41>"])])


@pytest.mark.parametrize("levels", [1, 3, 1000])
def test_scores_with_and_without_ties(compare, tmp_path, levels):
    rng = random.Random(levels)
    words = sorted({"".join(rng.choices("▁abc", k=rng.randrange(1, 5))) for _ in range(150)} | set("▁abc"))
    rng.shuffle(words)
    keys = ggufs.scored({word: float(-(index % levels)) for index, word in enumerate(words)})
    compare(ggufs.write(tmp_path / "m.gguf", keys), ["".join(rng.choices(" abcé", k=20)) for _ in range(500)])
