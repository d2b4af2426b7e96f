"""The kinds of vocabulary that engines load: a tokenizers pipeline, tiktoken ranks, or a model's own wrapper."""

from __future__ import annotations

import base64
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from shards.disk_cache import fingerprint, remembered
from shards.errors import BadTokenizer

if TYPE_CHECKING:
    import tiktoken

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
LARGE = ("vocab", "merges")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level vocabulary spells each byte as one character. This turns those that are not the byte's own into Latin-1.
TO_LATIN_1 = dict(enumerate((byte for byte in range(256) if byte not in _PRINTABLE), 256))


class Pipeline:
    """A `tokenizer.json`, with all its added tokens and nothing that pads, truncates or adds to a text."""

    def __init__(self, spec: dict[str, Any], declared: list[dict[str, Any]], named: list[str]) -> None:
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
        known = added.keys() | {token["content"] for token in declared}
        given = [*declared, *({"content": name} for name in named if name and name not in known)]
        if new := [token["content"] for token in given if token["content"] not in added]:
            ids = remembered("ids", self.fingerprint, lambda: msgspec.json.encode(self._new_ids(new, added)))
            plain = {**dict.fromkeys(_FLAGS, False), "special": True}
            added |= {name: {"id": id, "content": name, **plain} for name, id in msgspec.json.decode(ids).items()}
        for token in given:
            added[token["content"]] = added[token["content"]] | {flag: token[flag] for flag in _FLAGS if flag in token}
        self.added = sorted(added.values(), key=lambda token: token["id"])
        self.controls: dict[str, int] = {token["content"]: token["id"] for token in self.added if token["special"]}

    def _new_ids(self, names: list[str], added: dict[str, Any]) -> dict[str, int]:
        ids = self._ids()
        free = itertools.count(max([*ids.values(), *(token["id"] for token in added.values())]) + 1)
        return {name: ids[name] if name in ids else next(free) for name in dict.fromkeys(names)}

    @functools.cached_property
    def model(self) -> dict[str, Any]:
        model = {
            key: msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value
            for key, value in self._spec["model"].items()
        }
        return model | {"merges": _as_lines(model["merges"])} if model.get("merges") else model

    @property
    def json(self) -> str:
        cleared = {"truncation": None, "padding": None, "post_processor": None}
        return msgspec.json.encode({**self._spec, **cleared, "model": self.model, "added_tokens": self.added}).decode()

    def _ids(self) -> dict[str, int]:
        vocab = self.model["vocab"]
        return vocab if isinstance(vocab, dict) else {entry[0]: index for index, entry in enumerate(vocab)}

    def one_of_each_kind(self) -> list[str]:
        """Return an added token for each combination of flags, since each is matched in its own way."""
        return list({tuple(map(token.get, _FLAGS)): token["content"] for token in self.added}.values())

    def identity(self) -> Any:
        """Return what decides a count, the same however the file spells it."""
        model = {key: value for key, value in self.model.items() if value or type(value) is int}
        return [model, self.normalizers, self.splitters, self.added]

    def tokens(self) -> Iterator[tuple[int, bytes]]:
        stages = {stage["type"] for stage in self.splitters + self._decoders}
        marks_spaces = "Metaspace" in stages or any(stage.get("content") == "▁" for stage in self.normalizers)
        for token, index in self._ids().items():
            if "ByteLevel" in stages and max(token := token.translate(TO_LATIN_1), default="") <= "\xff":
                yield index, token.encode("latin-1")
            elif self.model.get("byte_fallback") and (byte := BYTE_TOKEN.fullmatch(token)):
                yield index, bytes.fromhex(byte[1])
            else:
                yield index, (token.replace("▁", " ") if marks_spaces else token).encode()
        for added in self.added:
            yield added["id"], (added["content"].replace("▁", " ") if marks_spaces else added["content"]).encode()


def _as_lines(merges: list[Any]) -> list[Any]:
    """Spell each merge "a b", not ["a", "b"], where that means the same: engines load it a quarter faster."""
    if isinstance(merges[0], str):
        return merges
    lines = list(map(" ".join, merges))
    whole = "\n".join(lines)
    # tokenizers takes a line that starts with #version for a header.
    return lines if whole.count(" ") == len(lines) and "#version" not in whole else merges


def _stages(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if not stage:
        return []
    if stage["type"] == "Sequence":
        return [inner for part in stage[key] for inner in _stages(part, key)]
    return [stage]


class Ranks:
    """A tiktoken vocabulary. Every added token is special."""

    def __init__(self, ranks: dict[bytes, int], pattern: str, controls: dict[str, int]) -> None:
        self.ranks = ranks
        self.pattern = pattern
        self.controls = controls

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.ranks, self.pattern, self.controls)

    def encoding(self) -> tiktoken.Encoding:
        import tiktoken

        return tiktoken.Encoding("", pat_str=self.pattern, mergeable_ranks=self.ranks, special_tokens=self.controls)

    def file(self) -> bytes:
        """Return the ranks as a `tiktoken.model`, which starts at rank 0.

        Mistral's first ids are its controls. Their places are held by pairs of bytes that no UTF-8 text can contain.
        """
        unused = (pair for number in range(0xF500, 0x10000) if (pair := number.to_bytes(2)) not in self.ranks)
        held = list(zip(range(min(self.ranks.values())), unused, strict=False))
        return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in held + sorted(self.tokens()))

    def identity(self) -> Any:
        return [sorted(self.tokens()), self.pattern, self.controls]

    def tokens(self) -> Iterator[tuple[int, bytes]]:
        return zip(self.ranks.values(), self.ranks, strict=True)


class Wrapper:
    """A transformers tokenizer of an unknown family. Only its own `encode` can count."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.controls: dict[str, int] = {token.content: index for index, token in added if token.special}

    def identity(self) -> Any:
        # Merges and SentencePiece scores are in the wrapper's files, and not in its vocabulary.
        paths = (Path(self.tokenizer.name_or_path, name) for name in self.tokenizer.vocab_files_names.values())
        files = [path.read_bytes() for path in paths if path.suffix != ".json" and path.is_file()]
        return [type(self.tokenizer).__name__, sorted(self.tokens()), self.controls, files]

    def tokens(self) -> Iterator[tuple[int, bytes]]:
        for token, index in self.tokenizer.get_vocab().items():
            yield index, token if isinstance(token, bytes) else token.encode()


Vocabulary = Pipeline | Ranks | Wrapper
