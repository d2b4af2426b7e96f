"""fastokens, through its flat batch call."""

import operator
import tempfile
from itertools import pairwise

import fastokens

from shards.tokenizers.vocabulary import Pipeline, Ranks


class Fastokens:
    def __init__(self, vocabulary: Pipeline | Ranks) -> None:
        if isinstance(vocabulary, Pipeline):
            self._tokenizer = fastokens.Tokenizer.from_json_str(vocabulary.json)
            return
        with tempfile.NamedTemporaryFile(suffix=".model") as file:
            file.write(vocabulary.file())
            file.flush()
            self._tokenizer = fastokens.Tokenizer.from_tiktoken(file.name, vocabulary.pattern, vocabulary.controls)

    def count(self, texts: list[str], special: bool) -> list[int]:
        offsets = memoryview(self._tokenizer.encode_batch_flat(texts, False, not special)[1]).cast("Q")
        return list(map(operator.sub, offsets[1:], offsets))

    def encode(self, texts: list[str], special: bool) -> list[list[int]]:
        flat, offsets = self._tokenizer.encode_batch_flat(texts, False, not special)
        ids = memoryview(flat).cast("I")
        return [ids[start:stop].tolist() for start, stop in pairwise(memoryview(offsets).cast("Q"))]

    def doubts(self, text: str, special: bool) -> bool:
        # The long s folds to "s", so it can end a contraction. PCRE2, which runs the patterns that have no scanner of
        # their own, takes U+180E for a space. Searching for one character costs next to nothing.
        return "\u017f" in text or "\u180e" in text


load = Fastokens
