"""The kinds of vocabulary that engines load: a tokenizers pipeline, tiktoken ranks, or a model's own wrapper."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from shards.errors import BadTokenizer

if TYPE_CHECKING:
    import tiktoken

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Pipeline:
    """A `tokenizer.json`, with all its added tokens and nothing that pads, truncates or adds to a text."""

    def __init__(self, spec: dict[str, Any], declared: list[dict[str, Any]], named: list[str]) -> None:
        """`declared` tokens override the file's. `named` ones are added as special where both lack them."""
        self.model: dict[str, Any] = dict(spec["model"])
        if self.model.get("merges"):
            self.model["merges"] = _as_lines(self.model["merges"])
        self.normalizers = _stages(spec.get("normalizer"), "normalizers")
        self.splitters = _stages(spec.get("pre_tokenizer"), "pretokenizers")
        self._decoders = _stages(spec.get("decoder"), "decoders")
        ids = self._ids()
        added = {token["content"]: token for token in spec.get("added_tokens") or []}
        free = max([*ids.values(), *(token["id"] for token in added.values())]) + 1
        plain = {**dict.fromkeys(_FLAGS, False), "special": True}
        known = added.keys() | {token["content"] for token in declared}
        for token in [*declared, *({"content": name} for name in named if name and name not in known)]:
            content = token["content"]
            if content not in added:
                added[content] = {"id": ids.get(content, free), "content": content, **plain}
                free += content not in ids
            added[content] |= {flag: token[flag] for flag in _FLAGS if flag in token}
        self.added = sorted(added.values(), key=lambda token: token["id"])
        self.controls: dict[str, int] = {token["content"]: token["id"] for token in self.added if token["special"]}
        replaced = {"model": self.model, "added_tokens": self.added}
        cleared = {"truncation": None, "padding": None, "post_processor": None}
        if self.model.get("dropout"):
            raise BadTokenizer("the tokenizer has BPE dropout, so its counts are random; set model.dropout to null")
        self.json = msgspec.json.encode({**spec, **cleared, **replaced}).decode()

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
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        hidden = dict(enumerate((byte for byte in range(256) if byte not in printable), 256))
        marks_spaces = "Metaspace" in stages or any(stage.get("content") == "▁" for stage in self.normalizers)
        for token, index in self._ids().items():
            if "ByteLevel" in stages and max(token := token.translate(hidden), default="") <= "\xff":
                yield index, token.encode("latin-1")
            elif self.model.get("byte_fallback") and (byte := _BYTE_TOKEN.fullmatch(token)):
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
        self.ranks, self.pattern, self.controls = ranks, pattern, controls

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
