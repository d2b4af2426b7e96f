"""fastokens, one text a call. Its flat batch call makes no Python object for each token."""

import os
import tempfile
from collections.abc import Callable

import fastokens

from shards.engines import Engine, gaps, unicode
from shards.engines.forgetting import ForgettingEngine
from shards.tokenizers.vocabulary import Pipeline, Ranks


def _tokenizer(vocabulary: Pipeline | Ranks) -> fastokens.Tokenizer:
    if isinstance(vocabulary, Pipeline):
        return fastokens.Tokenizer.from_json_str(gaps.filled_json(vocabulary))
    with tempfile.NamedTemporaryFile(suffix=".model") as file:
        file.write(gaps.filled_ranks(vocabulary).file())
        file.flush()
        return fastokens.Tokenizer.from_tiktoken(file.name, vocabulary.pattern, vocabulary.controls)


class Fastokens(ForgettingEngine):
    def __init__(self, vocabulary: Pipeline | Ranks) -> None:
        # This variable turns on another cache of shared starts, and nothing turns it off once the tokenizer is built.
        setting = os.environ.pop("FASTOKENS_INPUT_CACHE", None)
        try:
            self._tokenizer = _tokenizer(vocabulary)
        finally:
            if setting is not None:
                os.environ["FASTOKENS_INPUT_CACHE"] = setting
        # Each engine's `Digits` stage has the Unicode tables of the Rust that built it.
        recent = unicode.unassigned() if vocabulary.splits_by("Digits") else ""
        # The long s folds to "s", so it can end a contraction. PCRE2, which runs the patterns that have no scanner of
        # their own, takes U+180E for a space.
        super().__init__(recent + "\u017f\u180e")

    def encoding(self, text: str, special: bool) -> memoryview:
        flat, _ = self._tokenizer.encode_batch_flat([text], False, not special)
        return memoryview(flat).cast("I")


def load(vocabulary: Pipeline | Ranks, check: Callable[[Engine], Engine]) -> Engine:
    return check(Fastokens(vocabulary))
