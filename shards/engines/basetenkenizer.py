"""basetenkenizer, one text a call: its batch call crashes the process on some thousands of texts."""

from collections.abc import Callable
from typing import Any

import basetenkenizer
from basetenkenizer.tiktoken import tiktoken_to_tokenizer_json

from shards.engines import Engine, gaps, unicode
from shards.engines.forgetting import ForgettingEngine
from shards.tokenizers.vocabulary import Pipeline, Ranks


class Baseten(ForgettingEngine):
    def __init__(self, vocabulary: Pipeline | Ranks) -> None:
        if vocabulary.normalizers and any(token["normalized"] for token in vocabulary.added.values()):
            raise ValueError("it looks for added tokens before it normalizes, and this model's come after")
        if any(stage["type"] == "ByteLevel" and stage.get("use_regex", True) for stage in vocabulary.splitters):
            raise ValueError("it takes 'S and 'T for contractions in GPT-2's pattern")
        if isinstance(vocabulary, Pipeline):
            spec = gaps.filled_json(vocabulary)
        else:
            spec = tiktoken_to_tokenizer_json(gaps.filled_ranks(vocabulary).encoding())
        self._tokenizer = basetenkenizer.Tokenizer.from_json_str(spec)
        # Its Unicode tables are newer than the reference's, and it takes U+180E for a space.
        recent = unicode.recently_normalized() if vocabulary.normalizers else ""
        super().__init__(unicode.unassigned() + recent + "\u180e")

    def encoding(self, text: str, special: bool) -> Any:
        return self._tokenizer.encode(text, False, not special)


def load(vocabulary: Pipeline | Ranks, check: Callable[[Engine], Engine]) -> Engine:
    return check(Baseten(vocabulary))
