"""The kinds of vocabulary that engines load: a tokenizers pipeline, tiktoken ranks, or a model's own wrapper."""

from __future__ import annotations

import base64
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from shards.disk_cache import fingerprint, remembered_value
from shards.errors import BadTokenizer
from shards.text import Json

if TYPE_CHECKING:
    import tiktoken

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
LARGE = ("vocab", "merges")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level vocabulary spells each byte as one character. This turns those that are not the byte's own into Latin-1.
TO_LATIN_1 = dict(enumerate((byte for byte in range(256) if byte not in _PRINTABLE), 256))


Stage = Json  # a normalizer or a pre-tokenizer, as a tokenizer.json has it
NFC = {"type": "NFC"}
MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def byte_level(patterns: Iterable[str]) -> list[Stage]:
    """Return the stages of a pre-tokenizer that splits by each pattern in turn, then spells the pieces in bytes."""
    splits = [{"type": "Split", "pattern": {"Regex": it}, "behavior": "Isolated", "invert": False} for it in patterns]
    return [*splits, {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}]


def added_token(index: int, content: str, special: bool = True) -> Json:
    """Return an added token as a tokenizer.json lists it."""
    return {"id": index, "content": content, **dict.fromkeys(_FLAGS, False), "special": special}


def finder(names: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that captures the longest of the names."""
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(f"({longest_first or '(?!)'})")


class _Described:
    """Every kind of vocabulary describes itself in the terms of a tokenizer.json, as far as those are known."""

    added: dict[str, Json]  # by name
    settings: Json = {}  # of the model  # noqa: RUF012
    normalizers: list[Stage] = []  # noqa: RUF012
    splitters: list[Stage] = []  # noqa: RUF012

    @functools.cached_property
    def controls(self) -> dict[str, int]:
        """The ids of the special tokens."""
        return {name: token["id"] for name, token in self.added.items() if token["special"]}

    def splits_by(self, kind: str) -> bool:
        return any(stage["type"] == kind for stage in self.splitters)

    @property
    def only_merges(self) -> bool:
        """Tell whether the model neither looks up whole words nor marks where a word goes on or ends."""
        return not any(map(self.settings.get, ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")))

    def one_of_each_kind(self) -> list[str]:
        """Return an added token for each combination of flags, since each is matched in its own way."""
        return list({tuple(map(token.get, _FLAGS)): name for name, token in self.added.items()}.values())


class Pipeline(_Described):
    """A `tokenizer.json`, with all its added tokens and nothing that pads, truncates or adds to a text."""

    def __init__(self, spec: Json, declared: Sequence[Json] = (), named: Sequence[str] = ()) -> None:
        """`declared` tokens override the file's. `named` ones are added as special where both lack them.

        The model's `vocab` and `merges` may be raw JSON, which is decoded only if something needs it.
        """
        self._spec = spec
        self.settings = {key: value for key, value in spec["model"].items() if key not in LARGE}
        self.normalizers = _stages(spec.get("normalizer"), "normalizers")
        self.splitters = _stages(spec.get("pre_tokenizer"), "pretokenizers")
        self._decoders = _stages(spec.get("decoder"), "decoders")
        if "vocab" not in spec["model"]:
            raise KeyError("vocab")
        if self.settings.get("dropout"):
            raise BadTokenizer("the tokenizer has BPE dropout, so its counts are random; set model.dropout to null")
        self.fingerprint = fingerprint(msgspec.json.encode([spec, declared, named]))
        added = {token["content"]: token for token in spec.get("added_tokens") or []}
        given = [*(token["content"] for token in declared), *filter(None, named)]
        if new := [name for name in given if name not in added]:
            added |= remembered_value("added", self.fingerprint, lambda: self._numbered(new, added))
        for token in declared:
            added[token["content"]] |= {flag: token[flag] for flag in _FLAGS if flag in token}
        self.added = dict(sorted(added.items(), key=lambda item: item[1]["id"]))

    def _numbered(self, names: list[str], added: Json) -> Json:
        ids = self._ids()
        free = itertools.count(max([*ids.values(), *(token["id"] for token in added.values())]) + 1)
        return {name: added_token(ids[name] if name in ids else next(free), name) for name in dict.fromkeys(names)}

    @functools.cached_property
    def model(self) -> Json:
        model = {
            key: msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value
            for key, value in self._spec["model"].items()
        }
        return model | {"merges": _as_lines(model["merges"])} if model.get("merges") else model

    def json(self, **changes: Any) -> str:
        """Return the file that an engine loads, with any `changes` to its model."""
        cleared = {"truncation": None, "padding": None, "post_processor": None}
        filled = {"model": self.model | changes, "added_tokens": list(self.added.values())}
        return msgspec.json.encode(self._spec | cleared | filled).decode()

    def _ids(self) -> dict[str, int]:
        vocab = self.model["vocab"]
        return vocab if isinstance(vocab, dict) else {entry[0]: index for index, entry in enumerate(vocab)}

    def identity(self) -> Any:
        """Return what decides a count, the same however the file spells it."""
        model = {key: value for key, value in self.model.items() if value or type(value) is int}
        return [model, self.normalizers, self.splitters, list(self.added.values())]

    def tokens(self) -> Iterator[tuple[int, bytes]]:
        stages = {stage["type"] for stage in self.splitters + self._decoders}
        marks_spaces = "Metaspace" in stages or any(stage.get("content") == "▁" for stage in self.normalizers)
        space = "▁" if marks_spaces else " "
        for token, index in self._ids().items():
            if "ByteLevel" in stages:
                token = token.translate(TO_LATIN_1)
            if "ByteLevel" in stages and max(token, default="") <= "\xff":
                yield index, token.encode("latin-1")
            elif self.settings.get("byte_fallback") and BYTE_TOKEN.fullmatch(token):
                yield index, bytes.fromhex(token[3:5])
            else:
                yield index, token.replace(space, " ").encode()
        for name, added in self.added.items():
            yield added["id"], name.replace(space, " ").encode()


def _as_lines(merges: list[Any]) -> list[Any]:
    """Spell each merge "a b", not ["a", "b"], where that means the same: engines load it a quarter faster."""
    if isinstance(merges[0], str):
        return merges
    lines = list(map(" ".join, merges))
    whole = "\n".join(lines)
    # tokenizers takes a line that starts with #version for a header.
    return lines if whole.count(" ") == len(lines) and "#version" not in whole else merges


def _stages(stage: Stage | None, key: str) -> list[Stage]:
    if not stage:
        return []
    if stage["type"] == "Sequence":
        return [inner for part in stage[key] for inner in _stages(part, key)]
    return [stage]


class Ranks(_Described):
    """A tiktoken vocabulary. Every added token is special."""

    def __init__(self, ranks: dict[bytes, int], pattern: str, controls: dict[str, int]) -> None:
        self.ranks = ranks
        self.pattern = pattern
        self.added = {name: added_token(index, name) for name, index in controls.items()}
        # tiktoken looks up each whole piece first, fails on a byte that it lacks, and drops what does not match.
        self.settings = {"ignore_merges": True, "unk_token": True}
        self.splitters = byte_level([pattern])
        self.splitters[0] |= {"behavior": "Removed", "invert": True}

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.ranks, self.pattern, self.controls)

    def encoding(self) -> tiktoken.Encoding:
        import tiktoken

        return tiktoken.Encoding("", pat_str=self.pattern, mergeable_ranks=self.ranks, special_tokens=self.controls)

    def file(self) -> bytes:
        """Return the ranks as a `tiktoken.model`."""
        return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in sorted(self.tokens()))

    def identity(self) -> Any:
        return [sorted(self.tokens()), self.pattern, self.controls]

    def tokens(self) -> Iterator[tuple[int, bytes]]:
        return zip(self.ranks.values(), self.ranks, strict=True)


class Wrapper(_Described):
    """A transformers tokenizer of an unknown family. Only its own `encode` can count."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.added = {token.content: added_token(index, token.content) for index, token in added if token.special}

    def identity(self) -> Any:
        # Merges and SentencePiece scores are in the wrapper's files, and not in its vocabulary.
        paths = (Path(self.tokenizer.name_or_path, name) for name in self.tokenizer.vocab_files_names.values())
        files = [path.read_bytes() for path in paths if path.suffix != ".json" and path.is_file()]
        return [type(self.tokenizer).__name__, sorted(self.tokens()), self.controls, files]

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.identity())

    def tokens(self) -> Iterator[tuple[int, bytes]]:
        for token, index in self.tokenizer.get_vocab().items():
            yield index, token if isinstance(token, bytes) else token.encode()


Vocabulary = Pipeline | Ranks | Wrapper
