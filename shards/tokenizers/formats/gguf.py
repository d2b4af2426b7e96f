"""The tokenizer in a GGUF file's metadata, counted as llama.cpp counts it."""

import fnmatch
import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shards.errors import BadTokenizer
from shards.text import Json
from shards.tokenizers.contents import Contents
from shards.tokenizers.folder import Folder
from shards.tokenizers.formats import gguf_tokens, scored
from shards.tokenizers.formats.gguf_header import Header
from shards.tokenizers.formats.gguf_splits import SPLITS
from shards.tokenizers.pieces import BYTE, CONTROL, NORMAL, UNKNOWN
from shards.tokenizers.vocabulary import BYTE_TOKEN, MARKS_SPACES, Vocabulary, byte_level

_PART = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")
# Files that come with a model: a vision encoder, quantization statistics, and drafts for speculative decoding.
_COMPANION = re.compile(r"mmproj|imatrix\.gguf$|(?:^|/)(?:mtp|eagle3|dflash)-", re.IGNORECASE)
_TEMPLATE = re.compile(r"tokenizer\.chat_template(?:\.(.*))?")
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# The ids that llama.cpp assumes where a file gives none.
_DEFAULT_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}, "gemma4": {}}
_INSTEAD = "give the original model's Hub id or its tokenizer.json"


def first_part(name: str) -> str:
    """Only the first part of a split model has its metadata."""
    return _PART.sub(r"-00001\1", name)


def models(names: Iterable[str]) -> list[str]:
    """Return the files that hold a model's tokenizer."""
    return sorted({first_part(name) for name in fnmatch.filter(names, "*.gguf") if not _COMPANION.search(name)})


def _read(file: Path) -> Json:
    with file.open("rb") as stream:
        return Header(str(file), lambda offset, size: os.pread(stream.fileno(), size, offset)).values


def choose(folder: Folder) -> Path:
    """Return a GGUF file of the folder, if all of them have one tokenizer, as a model's quantizations do."""
    first, *others = [folder.path / name for name in models(folder.names) or fnmatch.filter(folder.names, "*.gguf")]

    @functools.lru_cache(2)
    def tokenizer(file: Path) -> Json:
        return {key: value for key, value in _read(file).items() if key.startswith("tokenizer.")}

    for other in others:
        if tokenizer(other) != tokenizer(first):
            raise BadTokenizer(f"{first} and {other.name} have different tokenizers; name the file that you serve")
    return first


def load(file: Path, folder: Folder) -> Contents:
    values = _read(file)
    if values.get("split.no"):
        first = file.with_name(first_part(file.name))
        if not first.exists():
            raise BadTokenizer(f"{file} is a part of a split model, whose tokenizer is in {first.name}; download that")
        values = _read(first)
    model = values.get("tokenizer.ggml.model")
    names = values.get("tokenizer.ggml.tokens")
    if not names:
        raise BadTokenizer(f"{file} holds no tokenizer; name the model's own GGUF file, or its first part")
    if model not in _DEFAULT_IDS:
        raise BadTokenizer(f"{file} has a tokenizer of the kind {model!r}, which Tokenlane cannot count; {_INSTEAD}")
    names = [name or f"[EMPTY_{index}]" for index, name in enumerate(names)]
    vocabulary, bos = _vocabulary(file, values, names)
    ids = {
        variable: values.get(f"tokenizer.ggml.{role}_token_id", _DEFAULT_IDS[model].get(role, len(names)))
        for variable, role in _ROLES.items()
    }
    # llama.cpp gives Gemma 4 its BOS whatever the file says.
    leading = int(model == "gemma4" or values.get("tokenizer.ggml.add_bos_token", bos))
    trailing = int(values.get("tokenizer.ggml.add_eos_token", False))
    templates = {key[1] or "default": values[key[0]] for key in map(_TEMPLATE.fullmatch, values) if key}
    return Contents(
        family="gguf",
        vocabulary=vocabulary,
        templates=templates,
        variables={variable: names[index] for variable, index in ids.items() if 0 <= index < len(names)},
        architecture=values.get("general.architecture", ""),
        leading=leading,
        trailing=trailing,
        settings={"leading": leading, "trailing": trailing},
    )


def _vocabulary(file: Path, values: Json, names: list[str]) -> tuple[Vocabulary, bool]:
    """Return the vocabulary, and whether a text gets a BOS where the file does not say."""
    model = values["tokenizer.ggml.model"]
    pre = values.get("tokenizer.ggml.pre")
    kinds = gguf_tokens.types(values, names)
    added = gguf_tokens.added_tokens(values, names, kinds)
    for key, value in values.items():
        if key.endswith("prepend_scheme") and value != "never":
            raise BadTokenizer(f"{file} sets {key} to {value!r}, which Tokenlane cannot count; {_INSTEAD}")
    if model == "llama":
        return scored.vocabulary(_scored_model(values, names, kinds), added), True
    # Of a merge that is listed twice, llama.cpp keeps the first rank and tokenizers the last.
    merges = list(dict.fromkeys(values.get("tokenizer.ggml.merges", ())))
    if not merges:
        raise BadTokenizer(f"{file} has no merges; convert the model again, or {_INSTEAD}")
    if model == "gemma4":
        # llama.cpp splits where a run of newlines starts or ends, which is to have no merge across such a place.
        merges = [merge for merge in merges if "\n" not in merge or not merge.strip("\n ")]
        return scored.pipeline(names, added, [MARKS_SPACES], [], merges=merges, byte_fallback=True), True
    if pre not in SPLITS:
        cause = f"has the pre-tokenizer {pre!r}, which Tokenlane does not know" if pre else "names no pre-tokenizer"
        raise BadTokenizer(f"{file} {cause}, so its counts would be a guess; {_INSTEAD}")
    patterns, whole_words, bos = SPLITS[pre]
    return scored.pipeline(names, added, [], byte_level(patterns), merges=merges, ignore_merges=whole_words), bos


def _scored_model(values: Json, names: list[str], kinds: list[int]) -> Any:
    """Return the SentencePiece model that merges as llama.cpp does. Added tokens are found before it runs."""
    model = scored.new_model()
    model.trainer_spec.model_type = scored.BPE
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.add_dummy_prefix = values.get("tokenizer.ggml.add_space_prefix", True)
    model.normalizer_spec.remove_extra_whitespaces = False
    unknown = kinds.index(UNKNOWN if UNKNOWN in kinds else CONTROL)  # the library needs exactly one
    scores = values.get("tokenizer.ggml.scores") or [0.0] * len(names)
    for index, name in enumerate(names):
        if BYTE_TOKEN.fullmatch(name):
            kind = BYTE
        elif index == unknown:
            kind = UNKNOWN
        else:
            kind = NORMAL if kinds[index] == NORMAL else CONTROL
        model.pieces.add(piece=name, score=scores[index], type=kind)
    return model
