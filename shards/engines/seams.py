"""Seams: places where a text can be cut without changing its tokens, for one tokenizer.

A seam follows a letter or a digit, and comes before a space, a line's end or a Chinese stop. It holds only for a
pipeline whose every stage is known to keep its two sides apart. Any other tokenizer has no seams.
"""

import re
from typing import Any

from shards.tokenizers.vocabulary import Pipeline, Ranks, Vocabulary

# The second kind names its letters, since NFC turns some others into a letter and a mark, which punctuation may join.
_KINDS = (r"[^\W_](?= )", r"[A-Za-z0-9ぁ-ゖ一-龥](?=[\n，。])")

_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
# Alternatives of split patterns. None looks behind, none looks ahead from a letter or digit, and in none does a space
# or a stop follow one. So no match spans a seam, and none depends on what lies across it.
_ALTERNATIVES = {
    *(
        f"{_LEAD}[{_UPPER}{but}]{upper}[{_LOWER}{but}]{lower}{suffix}"
        for but in ("", r"&&[^\p{Han}]")
        for upper, lower in ("*+", "+*")
        for suffix in ("", f"{_CONTRACTIONS}?")
    ),
    *(rf" ?[^\s\p{{L}}{marks}\p{{N}}]+{tail}" for marks in ("", r"\p{M}") for tail in ("", r"[\r\n]*", r"[\r\n/]*")),
    *("'s", "'t", "'re", "'ve", "'m", "'ll", "'d", _CONTRACTIONS, r"'(?i:[sdmt]|ll|ve|re)", r"'(?:[sdmt]|ll|ve|re)"),
    *(rf"{_LEAD}\p{{L}}+", rf"{_LEAD}[\p{{L}}\p{{M}}]+", r"[^\r\n\p{L}\p{N}]?+\p{L}++", r" ?\p{L}+", r" ?\p{L}++"),
    *(r"\p{N}", r"\p{N}{1,3}", r"\p{N}{1,3}+", r" ?\p{N}+", r" ?\p{N}++", r"[\p{Han}]+", "[一-龥\u3040-ゟ゠-ヿ]+"),
    *(r" ?[^\s\p{L}\p{N}]++", r" ?[^\s\p{L}\p{N}]++[\r\n]*+", r" ?[\p{P}\p{S}]+[\r\n]*"),
    *(r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""),
    *(r"\s*[\r\n]+", r"\s*[\r\n]", r"\s+(?!\S)", r"\s++$", r"\s+", r"\s"),
}
_ANY = "|".join(map(re.escape, _ALTERNATIVES))
_MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def _known(pattern: str) -> bool:
    return bool(re.fullmatch(rf"(?:{_ANY})(?:\|(?:{_ANY}))*", pattern.replace("\r", r"\r").replace("\n", r"\n")))


def _splits(pattern: str) -> bool:
    """With a rule for whitespace and one for punctuation, what follows a seam starts a piece of its own."""
    punctuation = r" ?[^\s\p{L}" in pattern or r" ?[\p{P}" in pattern
    return _known(pattern) and punctuation and pattern.endswith((r"|\s+", r"|\s"))


def _pre_tokenizes(stages: list[dict[str, Any]]) -> bool:
    apart = False
    for stage in stages:
        if stage["type"] == "Split" and stage["behavior"] == "Isolated" and not stage.get("invert"):
            pattern = stage["pattern"].get("Regex", "")
            if not _known(pattern):
                return False
            apart |= _splits(pattern)
        elif stage["type"] == "ByteLevel" and stage is stages[-1] and not stage.get("add_prefix_space", True):
            apart |= stage.get("use_regex", True)
        elif stage["type"] != "Digits":
            return False
    return apart


def _merges_whole_texts(vocabulary: Pipeline) -> bool:
    """As Gemma does. Then a seam holds if no token has one inside it."""
    model = vocabulary.model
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
        if _merges_whole_texts(vocabulary):
            whole = [token.replace("▁", " ") for token in (*whole, *vocabulary.model["vocab"])]
        elif vocabulary.normalizers not in ([], [{"type": "NFC"}]) or not _pre_tokenizes(vocabulary.splitters):
            return None
    else:
        return None
    tokens = "\0".join(whole)
    kinds = [kind for kind in _KINDS if not re.search(kind, tokens)]
    return re.compile("|".join(kinds)) if kinds else None
