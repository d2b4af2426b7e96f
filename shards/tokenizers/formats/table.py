"""The formats of a vocabulary file. A folder is searched by their names, and a file is known by how it starts."""

import codecs
import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from shards.errors import BadTokenizer
from shards.tokenizers.contents import Contents
from shards.tokenizers.folder import Folder
from shards.tokenizers.formats import gguf, llama, sentencepiece_model, tekken, tokenizer_json

PIPELINE = "tokenizer.json"
_PROTOBUF = rb"(?s)\n.\n"  # a first piece, its length, and its text


class VocabularyFormat(NamedTuple):
    pattern: str  # of its file's name
    start: bytes  # a regular expression
    load: Callable[[Path, Folder], Contents]


MISTRAL = (
    VocabularyFormat("tekken.json", rb'(?s)\s*\{.*"(?:default_vocab_size|token_bytes)"\s*:\s*["\d]\w', tekken.load),
    VocabularyFormat("*.model.v[0-9]*", _PROTOBUF, sentencepiece_model.load),
)
# In order of preference, for a folder that has several.
FORMATS = (
    VocabularyFormat(PIPELINE, rb"\s*(?:\{|\Z)", tokenizer_json.load),
    *MISTRAL,
    VocabularyFormat("tokenizer.model", _PROTOBUF, sentencepiece_model.load),
    VocabularyFormat("tokenizer.model", rb"[A-Za-z0-9+/]+=* \d+\r?\n", llama.load),
    VocabularyFormat("*.gguf", b"GGUF", gguf.load),
)


def find(names: Iterable[str], formats: Sequence[VocabularyFormat] = FORMATS) -> str | None:
    """Return the preferred vocabulary file. Of several versions it is the last, as in mistral-common."""
    # The Hub's GGUF repositories keep large models in subfolders.
    names = [name for name in names if "/" not in name or name.endswith(".gguf")]
    for each in formats:
        if found := fnmatch.filter(names, each.pattern):
            return max(found)
    return None


def identify(file: Path) -> VocabularyFormat:
    """The file may be a model's weights, so only its start is read."""
    with file.open("rb") as stream:
        start = stream.read(4096).removeprefix(codecs.BOM_UTF8)
    if start.lstrip().startswith(b"version https://git-lfs"):
        raise BadTokenizer(f"{file} is a Git LFS pointer, not the tokenizer; run git lfs pull")
    named = [each for each in FORMATS if fnmatch.fnmatch(file.name, each.pattern)]
    if not start and file.suffix != ".json":
        raise BadTokenizer(f"{file} is empty; download it again")
    if file.name == "tekken.json":
        return named[0]
    # A tekken.json under another name is JSON too, so it is tried first.
    candidates = named if file.name == PIPELINE else (*named, *MISTRAL, *FORMATS)
    for each in candidates:
        if re.match(each.start, start):
            return each
    if file.suffix == ".json":
        raise BadTokenizer(
            f"{file} is not a tokenizer.json, which is JSON in UTF-8; give the model's folder or its Hub id"
        )
    if named:
        raise BadTokenizer(f"{file} does not start as such a file does, but with {start[:16]!r}; download it again")
    raise BadTokenizer(
        f"{file} is not a tokenizer.json, a tekken.json, a tokenizer.model or a GGUF file; "
        "give the model's folder or its Hub id"
    )
