"""Mistral's, SentencePiece's and Meta's files, against their makers' libraries."""

import base64
import codecs
import io
import json
import random
import shutil
from pathlib import Path

import pytest
import sentencepiece
import transformers
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from shards.engines.probes import ALPHABETS
from shards.tokenizers.pieces import SentencePieces
from shards.tokenizers.vocabulary import Pipeline
from tests.models import model
from tests.shards.folders import bound, outcomes, variant
from tests.shards.mistral_files import mistral_file
from tests.shards.vectors import vectors
from tokenlane import Control, SetupError, TokenCounter

PARTS = [*(part for parts in ALPHABETS.values() for part in parts), "the", "ing", " " * 7, " " * 15, "<0x41>", "<s>"]
PARTS += ["[INST]", "[REFERENCE_DOC_1]", "[REF]", "<tag>", "<unk>"] * 4
TEXTS = ["".join(random.Random(seed).choices(PARTS, k=seed % 40)) for seed in range(1500)]
TEXTS += [f"{edge}{' ' * length}{edge}" for length in range(70) for edge in ("", "a")]


@pytest.mark.parametrize("name", ["llama-4", "mistral-tekken", "mistral-spm-v3", "sentencepiece", "gpt-4o"])
def test_vectors(name):
    cases = [case for case in vectors(name) if "messages" not in case["input"]]
    counter = TokenCounter(model(name))
    assert outcomes(counter, [case["input"] for case in cases]) == [case["tokens"] for case in cases]
    fast = {"mistral-spm-v3": "reference", "sentencepiece": "fastokens"}.get(name, "native")
    assert counter.backend == fast


@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v7", "tekken"])
def test_mistrals_files_encode_as_mistral_common_does(version):
    path = mistral_file(version)
    maker = MistralTokenizer.from_file(path).instruct_tokenizer.tokenizer
    counter = TokenCounter(path, special_tokens="literal")
    expected = [maker.encode(text, bos=False, eos=False) for text in TEXTS]
    assert [counter.encode([text.encode()]) for text in TEXTS] == expected
    assert counter.count(TEXTS) == list(map(len, expected))
    inventory = counter.inventory()
    assert [index for index, _ in inventory] == list(range(maker.n_words))
    assert inventory[maker.eos_id][1] == Control("</s>")
    text = "naïve  吞吐量\n🦩"
    assert b"".join(inventory[index][1] for index in counter.encode([text.encode()])).decode().lstrip() == text
    assert counter.count([{"segments": [["<s>Hi</s>there", True]]}]) == [4]
    binding = counter._binding
    assert (binding.mistral_file, binding.leading, binding.trailing) == (str(path), 1, 0)


def trained(folder, **options):
    corpus = [" ".join(random.Random(seed).choices(PARTS, k=30)).replace("\0", "") for seed in range(300)]
    data = io.BytesIO()
    options = {"vocab_size": 600, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(corpus), model_writer=data, **options)
    (folder / "tokenizer.model").write_bytes(data.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=data.getvalue())


AS_LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        (AS_LLAMA, Pipeline),
        (AS_LLAMA | {"add_dummy_prefix": False, "split_by_whitespace": False}, Pipeline),
        (AS_LLAMA | {"user_defined_symbols": ["<tag>"]}, SentencePieces),
        (AS_LLAMA | {"remove_extra_whitespaces": True}, SentencePieces),
        (AS_LLAMA | {"byte_fallback": False}, SentencePieces),
        ({"model_type": "unigram"}, SentencePieces),
    ],
)
def test_any_sentencepiece_model_encodes_as_its_library_does(tmp_path, options, kind):
    maker = trained(tmp_path, **options)
    counter = TokenCounter(tmp_path)
    assert [counter.encode([text.encode()]) for text in TEXTS] == maker.encode(TEXTS)
    assert counter.count(["the</s>the", "a\ud800"]) == [2 * len(maker.encode("the")) + 1, len(maker.encode("a\ufffd"))]
    assert (type(counter._binding.vocabulary), counter._binding.mistral_file) == (kind, None)
    assert TokenCounter(tmp_path / "tokenizer.model").digest == counter.digest


@pytest.mark.parametrize("gap", [0, 5])
def test_a_config_adds_tokens_and_a_template_to_a_sentencepiece_model(tmp_path, gap):
    maker = trained(tmp_path, **AS_LLAMA)
    before, index = TokenCounter(tmp_path).digest, len(maker) + gap
    added = {index: {"content": "<|end|>", "special": True, "rstrip": True}}
    config = {"added_tokens_decoder": added, "chat_template": "{{ bos_token }}<|end|>\n the", "add_bos_token": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    counter = TokenCounter(tmp_path)
    assert counter.count([{"messages": [{"role": "user", "content": ""}]}]) == [2 + len(maker.encode("the"))]
    assert counter.encode([Control("<|end|>")]) == [index]
    assert (counter._binding.leading, counter.digest != before) == (0, True)


def test_the_transformers_loader_reads_what_transformers_can():
    library = transformers.AutoTokenizer.from_pretrained(model("sentencepiece"))
    assert len(library.encode(" Hello", add_special_tokens=False)) == 1
    assert TokenCounter(model("sentencepiece"), loader="transformers").count([" Hello"]) == [1]
    assert TokenCounter(model("sentencepiece")).count([" Hello"]) == [2]
    for name in ("mistral-spm-v3", "mistral-tekken", "llama-4"):
        assert bound(model(name), loader="transformers").digest() == bound(model(name)).digest()


def ranks_file(size):
    tokens = [*(bytes([byte]) for byte in range(256)), b"Hi", *(b"\xff%d" % n for n in range(size - 257))]
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))


@pytest.mark.parametrize(
    ("size", "controls", "total"),
    [
        (128_000, {"<|start_header_id|>": 128_006, "<|eot_id|>": 128_009}, 128_256),
        (200_000, {"<|eot|>": 200_008, "<|image_start|>": 200_080, "<|reasoning_thinking_end|>": 201_143}, 202_048),
    ],
)
def test_metas_files_are_known_by_their_size(tmp_path, size, controls, total):
    (tmp_path / "tokenizer.model").write_bytes(codecs.BOM_UTF8 + ranks_file(size).replace(b"\n", b"\r\n"))
    counter = TokenCounter(tmp_path, backend="reference")
    assert counter.encode([b"Hi", *map(Control, controls)]) == [256, *controls.values()]
    assert counter.count(["<|begin_of_text|>Hi"]) == [2]
    assert [index for index, _ in counter.inventory()] == list(range(total))


def test_llama_3s_original_file_counts_as_its_tokenizer_json(tmp_path):
    entries = [entry for entry in bound(model("llama-3.1")).vocabulary.tokens() if entry[0] < 128_000]
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in sorted(entries))
    (tmp_path / "tokenizer.model").write_bytes(b"".join(lines))
    cases = [case for case in vectors("llama-3.1") if "text" in case["input"] and case["kind"] == "mixed"]
    assert TokenCounter(tmp_path).count([case["input"] for case in cases]) == [case["tokens"] for case in cases]


def small_tekken(**changes):
    tokens = [*(bytes([byte]) for byte in range(256)), b"Hi", b"unused"]
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(tokens)]
    config = {"pattern": r"\S+|\s+", "default_vocab_size": 257 + 30, "default_num_special_tokens": 30, "version": "v7"}
    return {"config": config | changes, "vocab": vocab}


def test_a_tekken_file_names_its_own_special_tokens(tmp_path):
    listed = [{"rank": rank, "token_str": name} for rank, name in enumerate(["<unk>", "<s>", "</s>", "[THINK]"])]
    (tmp_path / "tekken.json").write_text(json.dumps(small_tekken(version="v13") | {"special_tokens": listed}))
    counter = TokenCounter(tmp_path)
    assert counter.encode([Control("[THINK]"), b"Hi", Control("<SPECIAL_29>")]) == [3, 286, 29]
    assert counter.count(["unused", "[THINK]"]) == [6, 1]


def test_a_tekken_files_digest_follows_its_version_and_not_its_spelling(tmp_path):
    def digest(name, text):
        (tmp_path / name).write_text(text)
        return bound(tmp_path / name).digest()

    first = digest("tekken.json", json.dumps(small_tekken()))
    assert digest("mine.json", "\ufeff" + json.dumps(small_tekken(), indent=2)) == first
    assert digest("tekken.json", json.dumps(small_tekken(version="v3"))) != first


def test_a_tokenizer_json_goes_before_any_other_file_and_the_last_version_before_the_others(tmp_path, tiny):
    variant(tmp_path, files={"model.gguf": "", "tokenizer.model": ""})
    for version in ("v1", "v3"):
        shutil.copy(mistral_file(version), tmp_path / f"tokenizer.model.{version}")
    assert bound(tmp_path).digest() == bound(tiny).digest()
    (tmp_path / "tokenizer.json").unlink()
    assert Path(bound(tmp_path).mistral_file).name == "tokenizer.model.v3"


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
DAMAGE = [
    *((name, lambda: POINTER, "git lfs pull") for name in ("tekken.json", "tokenizer.model", "tiktoken.model")),
    ("tokenizer.model.v3", lambda: b"", "is empty"),
    ("tokenizer.model.v3", lambda: mistral_file("v3").read_bytes()[:300_000], "cut short"),
    ("tokenizer.model", lambda: mistral_file("v1").read_bytes()[:16], "cut short"),  # just after a piece
    ("tokenizer.model", lambda: b"<html>Not found</html>", "<html>"),
    ("tokenizer.model", lambda: ranks_file(1000), "1,000 tokens, not Llama 3's"),
    ("tokenizer.model", lambda: ranks_file(1000)[:-7], "cut short"),
    ("tekken.json", lambda: json.dumps(small_tekken())[:900].encode(), "cut short"),
    ("tekken.json", lambda: json.dumps(small_tekken(default_vocab_size=400)).encode(), "lacks some of its 400"),
    ("tekken.json", lambda: json.dumps(small_tekken(version="v13")).encode(), "lists no special tokens"),
]


@pytest.mark.parametrize(("name", "content", "cause"), DAMAGE)
def test_a_damaged_file_is_named_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content())
    for named in (tmp_path, tmp_path / name):
        with pytest.raises(SetupError, match=cause) as caught:
            TokenCounter(named)
        assert str(tmp_path / name) in str(caught.value)
