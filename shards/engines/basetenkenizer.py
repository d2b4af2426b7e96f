"""basetenkenizer, one text a call: its batch call crashes the process on some thousands of texts."""

from collections.abc import Callable

import basetenkenizer
from basetenkenizer.tiktoken import tiktoken_to_tokenizer_json

from shards.engines import Counter, forgetting, gaps, unicode
from shards.tokenizers.vocabulary import Pipeline, Ranks


class Baseten:
    def __init__(self, vocabulary: Pipeline | Ranks) -> None:
        if isinstance(vocabulary, Pipeline):
            if vocabulary.normalizers and any(token["normalized"] for token in vocabulary.added):
                raise ValueError("it looks for added tokens before it normalizes, and this model's come after")
            if any(stage["type"] == "ByteLevel" and stage.get("use_regex", True) for stage in vocabulary.splitters):
                raise ValueError("it takes 'S and 'T for contractions in GPT-2's pattern")
            spec = gaps.filled_json(vocabulary)
        else:
            spec = tiktoken_to_tokenizer_json(gaps.filled_ranks(vocabulary).encoding())
        self._tokenizer = basetenkenizer.Tokenizer.from_json_str(spec)
        # Its Unicode tables are newer than the reference's, and it takes U+180E for a space.
        normalizes = isinstance(vocabulary, Pipeline) and vocabulary.normalizers
        recent = unicode.recently_normalized() if normalizes else []
        self._doubted = unicode.CodePoints(unicode.unassigned(), recent, [0x180E])

    def count(self, texts: list[str], special: bool) -> list[int]:
        return [*forgetting.each(lambda text: len(self._tokenizer.encode(text, False, not special)), texts)]

    def encode(self, texts: list[str], special: bool) -> list[list[int]]:
        return [*forgetting.each(lambda text: self._tokenizer.encode(text, False, not special).ids, texts)]

    def doubts(self, text: str, special: bool) -> bool:
        return self._doubted.occur_in(text)


def load(vocabulary: Pipeline | Ranks, check: Callable[[Counter], None]) -> Counter:
    check(engine := Baseten(vocabulary))
    return engine
