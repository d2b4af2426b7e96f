"""Seams: places where a text can be cut without changing its tokens, for one tokenizer.

A seam follows a letter or a digit, and comes before a space, a line's end or a Chinese stop. It holds only for a
pipeline whose every stage is known to keep its two sides apart. Any other tokenizer has no seams.
"""

import re
from typing import TypeGuard

from shards.disk_cache import remembered_value
from shards.tokenizers import patterns
from shards.tokenizers.vocabulary import MARKS_SPACES, NFC, Pipeline, Stage, Vocabulary

# The second kind names its letters, since NFC turns some others into a letter and a mark, which punctuation may join.
_KINDS = (r"[^\W_](?= )", r"[A-Za-z0-9ぁ-ゖ一-龥](?=[\n，。])")
# A Split's `behavior` and `invert`. Each match is a piece. Granite and GPT-4o also drop any text between matches.
ISOLATES_MATCHES = ("Isolated", False)
KEEPS_ONLY_MATCHES = ("Removed", True)


def _pre_tokenizes(stages: list[Stage]) -> bool:
    apart = False
    for stage in stages:
        way = stage.get("behavior"), bool(stage.get("invert"))
        if stage["type"] == "Split" and way in (ISOLATES_MATCHES, KEEPS_ONLY_MATCHES):
            pattern = stage["pattern"].get("Regex", "")
            if not patterns.stays_within_seams(pattern):
                return False
            apart |= patterns.splits_at_seams(pattern)
        elif stage["type"] == "ByteLevel" and stage is stages[-1] and not stage.get("add_prefix_space", True):
            apart |= stage.get("use_regex", True)
        elif stage["type"] != "Digits":
            return False
    return apart


def merges_whole_texts(vocabulary: Vocabulary) -> TypeGuard[Pipeline]:
    """As Gemma does. Then a seam holds if no token has one inside it."""
    return (
        vocabulary.normalizers == [MARKS_SPACES]
        and all(stage.get("pattern") == {"String": " "} and not stage.get("invert") for stage in vocabulary.splitters)
        and vocabulary.settings.get("type") == "BPE"
        and bool(vocabulary.settings.get("byte_fallback"))
        and vocabulary.only_merges
    )


def find(vocabulary: Vocabulary) -> re.Pattern[str] | None:
    """Return a pattern whose matches end at seams, or None if this tokenizer is not known to have any."""
    for name, token in vocabulary.added.items():
        if token.get("single_word") or (token.get("rstrip") and name[-1:].isalnum()):
            return None
    if merges_whole_texts(vocabulary):
        kinds = remembered_value("seams", vocabulary.fingerprint, lambda: _kinds_outside_all_tokens(vocabulary))
    elif vocabulary.normalizers in ([], [NFC]) and _pre_tokenizes(vocabulary.splitters):
        kinds = _kinds_outside("\0".join(vocabulary.added))
    else:
        return None
    return re.compile(kinds) if kinds else None


def _kinds_outside(tokens: str) -> str:
    return "|".join(kind for kind in _KINDS if not re.search(kind, tokens))


def _kinds_outside_all_tokens(vocabulary: Pipeline) -> str:
    return _kinds_outside("\0".join([*vocabulary.added, *vocabulary.model["vocab"]]).replace("▁", " "))
