"""What is known about the regular expressions with which tokenizers split a text into words.

A pattern is known if it is made only of the alternatives listed here, in any order.
"""

import re

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = (r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")
# The classes of upper and lower case, as OpenAI, Kimi and llama.cpp spell them.
_CASES = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]")
_CASES_BUT_HAN = tuple(case[:-1] + r"&&[^\p{Han}]]" for case in _CASES)
_ASCII_CASES = (r"[^\P{L}a-z]", r"[^\P{L}A-Z]")
# llama.cpp's ranges for \p{Han}.
_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef\U0002f800-\U0002fa1f"


def _by_case(cases: tuple[str, ...], suffix: str = f"{_CONTRACTIONS}?") -> tuple[str, str]:
    """Return the two alternatives that end a word where its case changes, as in "camelCase"."""
    upper, lower = cases
    return f"{_LEAD}{upper}*{lower}+{suffix}", f"{_LEAD}{upper}+{lower}*{suffix}"


O200K = "|".join((*_by_case(_CASES), r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", *_SPACES))
TEKKEN = "|".join((*_by_case(_CASES, ""), r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", *_SPACES))
KIMI = "|".join((r"[\p{Han}]+", *_by_case(_CASES_BUT_HAN), r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", *_SPACES))

_BY_CASE = {
    word for cases in (_CASES, _CASES_BUT_HAN, _ASCII_CASES) for word in (*_by_case(cases), *_by_case(cases, ""))
}
# None looks behind, none looks ahead from a letter or digit, and in none does a space or a stop follow one. So no
# match spans a seam, and none depends on what lies across it.
_ALTERNATIVES = {
    *_BY_CASE,
    *(f"[{_HAN}]+", rf"{_LEAD}[^\P{{L}}{_HAN}]+{_CONTRACTIONS}?", r" ?[^\s\p{L}\p{N}\r\n]+"),
    *(rf" ?[^\s\p{{L}}{marks}\p{{N}}]+{tail}" for marks in ("", r"\p{M}") for tail in ("", r"[\r\n]*", r"[\r\n/]*")),
    *("'s", "'t", "'re", "'ve", "'m", "'ll", "'d", _CONTRACTIONS, r"'(?i:[sdmt]|ll|ve|re)", r"'(?:[sdmt]|ll|ve|re)"),
    *(rf"{_LEAD}\p{{L}}+", rf"{_LEAD}[\p{{L}}\p{{M}}]+", r"[^\r\n\p{L}\p{N}]?+\p{L}++", r" ?\p{L}+", r" ?\p{L}++"),
    *(r"\p{N}", r"\p{N}{1,3}", r"\p{N}{1,3}+", r" ?\p{N}+", r" ?\p{N}++", r"[\p{Han}]+", "[一-龥\u3040-ゟ゠-ヿ]+"),
    *(r" ?[^\s\p{L}\p{N}]++", r" ?[^\s\p{L}\p{N}]++[\r\n]*+", r" ?[\p{P}\p{S}]+[\r\n]*"),
    *(r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""),
    *(r"(?:[^\r\n\p{L}\p{P}\p{S}]|~)?[\p{L}\p{M}]+", r" ?(?:\p{P}|[^\P{S}~])+[\r\n]*"),
    *(r"\s*[\r\n]+", r"\s*[\r\n]", r"\s+(?!\S)", r"\s++$", r"\s+", r"\s"),
}
_ANY = "|".join(map(re.escape, _ALTERNATIVES))


def is_known(pattern: str) -> bool:
    return bool(re.fullmatch(rf"(?:{_ANY})(?:\|(?:{_ANY}))*", pattern.replace("\r", r"\r").replace("\n", r"\n")))


def may_look_far(pattern: str) -> bool:
    """Tell whether a match may depend on text far past its end, other than a run of whitespace.

    A pattern that splits by case does: "中" is a word in "中AAAA", but not in "中AAAAa", however many As there are.
    """
    return not is_known(pattern) or any(word in pattern for word in _BY_CASE)
