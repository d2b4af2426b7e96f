"""fastokens, through its flat batch call."""

import operator
import os
import tempfile
from collections.abc import Callable
from itertools import pairwise

import fastokens

from shards.engines import Counter, forgetting, gaps, patterns, unicode
from shards.tokenizers.vocabulary import Pipeline, Ranks


def _tokenizer(vocabulary: Pipeline | Ranks) -> fastokens.Tokenizer:
    if isinstance(vocabulary, Pipeline):
        return fastokens.Tokenizer.from_json_str(gaps.filled_json(vocabulary))
    with tempfile.NamedTemporaryFile(suffix=".model") as file:
        file.write(gaps.filled_ranks(vocabulary).file())
        file.flush()
        return fastokens.Tokenizer.from_tiktoken(file.name, vocabulary.pattern, vocabulary.controls)


def _must_forget(vocabulary: Pipeline | Ranks) -> bool:
    """Tell whether fastokens may keep a wrong word of the text before.

    It splits the last whitespace and 64 more bytes of a shared start again, which is enough for most patterns. For
    three of the others it has scanners, which remember nothing.
    """
    if isinstance(vocabulary, Ranks):
        regexes = [vocabulary.pattern]
        scannable = True
    else:
        stages = vocabulary.splitters
        regexes = [stage["pattern"]["Regex"] for stage in stages if "Regex" in stage.get("pattern", ())]
        rest = [(stage["type"], stage.get("use_regex"), stage.get("add_prefix_space")) for stage in stages[1:]]
        scannable = rest == [("ByteLevel", False, False)]
    if scannable and regexes in ([patterns.O200K], [patterns.KIMI], [patterns.TEKKEN]):
        return False
    return any(map(patterns.may_look_far, regexes))


class Fastokens:
    def __init__(self, vocabulary: Pipeline | Ranks) -> None:
        # This variable turns on another cache of shared starts, and nothing turns it off once the tokenizer is built.
        setting = os.environ.pop("FASTOKENS_INPUT_CACHE", None)
        try:
            self._tokenizer = _tokenizer(vocabulary)
        finally:
            if setting is not None:
                os.environ["FASTOKENS_INPUT_CACHE"] = setting
        self._forgets = _must_forget(vocabulary)
        # Each engine's `Digits` stage has the Unicode tables of the Rust that built it.
        cuts_digits = isinstance(vocabulary, Pipeline) and any(it["type"] == "Digits" for it in vocabulary.splitters)
        self._recent = unicode.CodePoints(unicode.unassigned()) if cuts_digits else None

    def count(self, texts: list[str], special: bool) -> list[int]:
        if self._forgets:
            return [*forgetting.each(lambda text: self._count([text], special)[0], texts)]
        return self._count(texts, special)

    def encode(self, texts: list[str], special: bool) -> list[list[int]]:
        if self._forgets:
            return [*forgetting.each(lambda text: self._encode([text], special)[0], texts)]
        return self._encode(texts, special)

    def _count(self, texts: list[str], special: bool) -> list[int]:
        offsets = memoryview(self._tokenizer.encode_batch_flat(texts, False, not special)[1]).cast("Q")
        return list(map(operator.sub, offsets[1:], offsets))

    def _encode(self, texts: list[str], special: bool) -> list[list[int]]:
        flat, offsets = self._tokenizer.encode_batch_flat(texts, False, not special)
        ids = memoryview(flat).cast("I")
        return [ids[start:stop].tolist() for start, stop in pairwise(memoryview(offsets).cast("Q"))]

    def doubts(self, text: str, special: bool) -> bool:
        # The long s folds to "s", so it can end a contraction. PCRE2, which runs the patterns that have no scanner of
        # their own, takes U+180E for a space. Searching for one character costs next to nothing.
        return "\u017f" in text or "\u180e" in text or (self._recent is not None and self._recent.occur_in(text))


def load(vocabulary: Pipeline | Ranks, check: Callable[[Counter], None]) -> Counter:
    check(engine := Fastokens(vocabulary))
    return engine
