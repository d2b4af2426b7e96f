"""Seams: places where a text can be cut without changing its tokens, for one tokenizer.

A seam follows a letter or a digit, and comes before a space, a line's end or a Chinese stop. It holds only for a
pipeline whose every stage is known to keep its two sides apart. Any other tokenizer has no seams.
"""

import re
from typing import Any

from shards.disk_cache import remembered
from shards.engines import patterns
from shards.tokenizers.vocabulary import Pipeline, Ranks, Vocabulary

# The second kind names its letters, since NFC turns some others into a letter and a mark, which punctuation may join.
_KINDS = (r"[^\W_](?= )", r"[A-Za-z0-9ぁ-ゖ一-龥](?=[\n，。])")
# Each match is a piece. The second spelling, which Granite and GPT-4o use, also drops any text between matches.
KEEPS_MATCHES = (("Isolated", False), ("Removed", True))
_MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def _splits(pattern: str) -> bool:
    """With a rule for whitespace and one for punctuation, what follows a seam starts a piece of its own."""
    punctuation = any(rule in pattern for rule in (r" ?[^\s\p{L}", r" ?[\p{P}", r" ?(?:\p{P}"))
    return patterns.is_known(pattern) and punctuation and pattern.endswith((r"|\s+", r"|\s"))


def _pre_tokenizes(stages: list[dict[str, Any]]) -> bool:
    apart = False
    for stage in stages:
        if stage["type"] == "Split" and (stage["behavior"], bool(stage.get("invert"))) in KEEPS_MATCHES:
            pattern = stage["pattern"].get("Regex", "")
            if not patterns.is_known(pattern):
                return False
            apart |= _splits(pattern)
        elif stage["type"] == "ByteLevel" and stage is stages[-1] and not stage.get("add_prefix_space", True):
            apart |= stage.get("use_regex", True)
        elif stage["type"] != "Digits":
            return False
    return apart


def merges_whole_texts(vocabulary: Pipeline) -> bool:
    """As Gemma does. Then a seam holds if no token has one inside it."""
    model = vocabulary.settings
    return (
        vocabulary.normalizers == [_MARKS_SPACES]
        and all(stage.get("pattern") == {"String": " "} and not stage.get("invert") for stage in vocabulary.splitters)
        and model.get("type") == "BPE"
        and bool(model.get("byte_fallback"))
        and not any(map(model.get, ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")))
    )


def find(vocabulary: Vocabulary) -> re.Pattern[str] | None:
    """Return a pattern whose matches end at seams, or None if this tokenizer is not known to have any."""
    if isinstance(vocabulary, Ranks) and _splits(vocabulary.pattern):
        whole = list(vocabulary.controls)
    elif isinstance(vocabulary, Pipeline):
        added = vocabulary.added
        if any(
            token.get("single_word") or (token.get("rstrip") and token["content"][-1:].isalnum()) for token in added
        ):
            return None
        whole = [token["content"] for token in added]
        if merges_whole_texts(vocabulary):
            return _compiled(
                str(remembered("seams", vocabulary.fingerprint, lambda: _in_no_token(vocabulary)), "utf-8")
            )
        if vocabulary.normalizers not in ([], [{"type": "NFC"}]) or not _pre_tokenizes(vocabulary.splitters):
            return None
    else:
        return None
    return _compiled(_kinds_outside("\0".join(whole)))


def _kinds_outside(tokens: str) -> str:
    return "|".join(kind for kind in _KINDS if not re.search(kind, tokens))


def _in_no_token(vocabulary: Pipeline) -> bytes:
    tokens = [*(token["content"] for token in vocabulary.added), *vocabulary.model["vocab"]]
    return _kinds_outside("\0".join(tokens).replace("▁", " ")).encode()


def _compiled(kinds: str) -> re.Pattern[str] | None:
    return re.compile(kinds) if kinds else None
