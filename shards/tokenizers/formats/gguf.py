"""The tokenizer in a GGUF file's metadata, counted as llama.cpp counts it."""

import fnmatch
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shards.errors import BadTokenizer
from shards.tokenizers import patterns
from shards.tokenizers.contents import Contents
from shards.tokenizers.folder import Folder
from shards.tokenizers.formats import gguf_tokens, scored
from shards.tokenizers.formats.gguf_header import Header
from shards.tokenizers.formats.gguf_splits import SPLITS
from shards.tokenizers.pieces import BYTE, CONTROL, NORMAL, UNKNOWN
from shards.tokenizers.vocabulary import Pipeline, Vocabulary

_PART = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")
# Files that come with a model: a vision encoder, quantization statistics, and drafts for speculative decoding.
_COMPANION = re.compile(r"mmproj|imatrix\.gguf$|(?:^|/)(?:mtp|eagle3|dflash)-", re.IGNORECASE)
_TEMPLATE = "tokenizer.chat_template"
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


def _read(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return Header(str(file), lambda offset, size: os.pread(stream.fileno(), size, offset)).values


def choose(folder: Folder) -> Path:
    """Return a GGUF file of the folder, if all of them have one tokenizer, as a model's quantizations do."""
    first, *others = [folder.path / name for name in models(folder.names) or fnmatch.filter(folder.names, "*.gguf")]

    def tokenizer(file: Path) -> dict[str, Any]:
        return {key: value for key, value in _read(file).items() if key.startswith("tokenizer.")}

    expected = tokenizer(first) if others else None
    for other in others:
        if tokenizer(other) != expected:
            raise BadTokenizer(f"{first} and {other.name} have different tokenizers; name the file that you serve")
    return first


def load(file: Path, folder: Folder) -> Contents:
    values = _read(file)
    if values.get("split.no") and (first := file.with_name(first_part(file.name))) != file:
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
    templates = {key[len(_TEMPLATE) + 1 :] or "default": value for key, value in values.items() if _is_template(key)}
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


def _is_template(key: str) -> bool:
    return key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")


def _vocabulary(file: Path, values: dict[str, Any], names: list[str]) -> tuple[Vocabulary, bool]:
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
    if not (merges := values.get("tokenizer.ggml.merges")):
        raise BadTokenizer(f"{file} has no merges; convert the model again, or {_INSTEAD}")
    if model == "gemma4":
        return _gemma4(names, merges, added), True
    if pre not in SPLITS:
        cause = f"has the pre-tokenizer {pre!r}, which Tokenlane does not know" if pre else "names no pre-tokenizer"
        raise BadTokenizer(f"{file} {cause}, so its counts would be a guess; {_INSTEAD}")
    splits = SPLITS[pre]
    ids = {name: index for index, name in enumerate(names)}
    stages = patterns.byte_level(splits.patterns)
    spec = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": stages},
        "decoder": stages[-1],
        # Of a merge that is listed twice, llama.cpp keeps the first rank and tokenizers the last.
        "model": {"type": "BPE", "ignore_merges": splits.whole_words, "vocab": ids, "merges": [*dict.fromkeys(merges)]},
    }
    return Pipeline(spec, [], []), splits.bos


def _gemma4(names: list[str], merges: list[str], added: list[dict[str, Any]]) -> Pipeline:
    """llama.cpp splits where a run of newlines starts or ends, which is to have no merge across such a place."""
    within = [merge for merge in dict.fromkeys(merges) if "\n" not in merge or not merge.strip("\n ")]
    return scored.pipeline(names, within, added, [scored.MARKS_SPACES], None)


def _scored_model(values: dict[str, Any], names: list[str], kinds: list[int]) -> Any:
    """Return the SentencePiece model that merges as llama.cpp does. Added tokens are found before it runs."""
    model = scored.new_model()
    model.trainer_spec.model_type = scored.BPE
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.add_dummy_prefix = values.get("tokenizer.ggml.add_space_prefix", True)
    model.normalizer_spec.remove_extra_whitespaces = False
    unknown = kinds.index(UNKNOWN) if UNKNOWN in kinds else kinds.index(CONTROL)  # the library needs exactly one
    scores = values.get("tokenizer.ggml.scores") or [0.0] * len(names)
    for index, name in enumerate(names):
        is_byte = len(name) == 6 and re.fullmatch("<0x[0-9A-F]{2}>", name)
        kind = BYTE if is_byte else UNKNOWN if index == unknown else NORMAL if kinds[index] == NORMAL else CONTROL
        model.pieces.add(piece=name, score=scores[index], type=kind)
    return model
