"""The regular expressions with which tokenizers split a text into words. Each is spelled here, and nowhere else.

A tokenizer's digest covers its patterns, so a spelling may not change, even to one that means the same.
"""

import re

# Classes of one character.
LETTER = r"\p{L}"
LETTER_OR_MARK = r"[\p{L}\p{M}]"
DIGIT = r"\p{N}"
SPACE = r"\s"
NEWLINE = r"[\r\n]"
NEWLINE_OR_SLASH = r"[\r\n/]"
LEAD = r"[^\r\n\p{L}\p{N}]"  # may stand before a word
OTHER = r"[^\s\p{L}\p{N}]"
OTHER_BUT_MARK = r"[^\s\p{L}\p{M}\p{N}]"
ASCII_SIGN = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~]"""
CJK = "[一-龥\u3040-ゟ゠-ヿ]"
# llama.cpp's ranges for \p{Han}.
_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef\U0002f800-\U0002fa1f"

# The classes in which patterns of one shape differ, by the names that the kernel has for them.
OPENAI_CASES = {"upper": r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", "lower": r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"}
KIMI_CASES = {
    "upper": r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]",
    "lower": r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]",
    "han": r"[\p{Han}]",
}
# llama.cpp takes any letter outside ASCII for both cases, and a combining mark for neither.
LLAMA_CPP_CASES = {"upper": r"[^\P{L}a-z]", "lower": r"[^\P{L}A-Z]"}
CASES = (OPENAI_CASES, KIMI_CASES, LLAMA_CPP_CASES)
DEEPSEEK_SIGNS = {"lead": r"[^\r\n\p{L}\p{P}\p{S}]", "other": r"[\p{P}\p{S}]"}
# llama.cpp does not count ~ among the symbols.
LLAMA_CPP_SIGNS = {"lead": r"(?:[^\r\n\p{L}\p{P}\p{S}]|~)", "other": r"(?:\p{P}|[^\P{S}~])"}

THREE_DIGITS = r"\p{N}{1,3}"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
ANY_CONTRACTION = f"{_CONTRACTIONS}?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def no_words(digits: str, other: str = OTHER, tail: str = NEWLINE) -> str:
    """Return the alternatives that follow those for words: for digits, punctuation and spaces."""
    return f"{digits}| ?{other}+{tail}*|{_SPACES}"


def words(letter: str = LETTER) -> str:
    return f"{_CONTRACTIONS}|{LEAD}?{letter}+"


def words_by_case(cases: dict[str, str], suffix: str = ANY_CONTRACTION) -> str:
    """Return the alternatives that end a word where its case changes, as in "camelCase"."""
    han = "{han}+|" if "han" in cases else ""
    shape = han + "{lead}?{upper}*{lower}+{suffix}|{lead}?{upper}+{lower}*{suffix}"
    return shape.format(lead=LEAD, suffix=suffix, **cases)


def deepseek(lead: str, other: str) -> str:
    return f"{ASCII_SIGN}[A-Za-z]+|{lead}?{LETTER_OR_MARK}+| ?{other}+{NEWLINE}*|{_SPACES}"


# As their makers publish them.
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = f"{words()}|{no_words(THREE_DIGITS)}"
QWEN2 = f"{words()}|{no_words(DIGIT)}"
QWEN3_5 = f"{words(LETTER_OR_MARK)}|{no_words(DIGIT, OTHER_BUT_MARK)}"
O200K = f"{words_by_case(OPENAI_CASES)}|{no_words(THREE_DIGITS, tail=NEWLINE_OR_SLASH)}"
KIMI = f"{words_by_case(KIMI_CASES)}|{no_words(THREE_DIGITS)}"

# As llama.cpp (b9222) splits. Of several patterns, each splits the pieces that the one before left.
GGUF_GPT4O = f"{words_by_case(LLAMA_CPP_CASES)}|{no_words(THREE_DIGITS, tail=NEWLINE_OR_SLASH)}"
GGUF_TEKKEN = f"{words_by_case(LLAMA_CPP_CASES, '')}|{no_words(DIGIT, tail=NEWLINE_OR_SLASH)}"
GGUF_KIMI = rf"[{_HAN}]+|{LEAD}?[^\P{{L}}{_HAN}]+{ANY_CONTRACTION}|{no_words(THREE_DIGITS)}"
GGUF_SEED = rf"{words()}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_SPACES}"
GGUF_BLOOM = " ?[^(\\s|.,!?…。，、।۔،)]+"
GGUF_DEEPSEEK = (THREE_DIGITS, f"{CJK}+", deepseek(**LLAMA_CPP_SIGNS))
GGUF_DEEPSEEK_CODER = (NEWLINE, r"\s?\p{L}+", r"\s?\p{P}+", "(?:(?!\\s)[\u0800-龥가-\ud7ff])+", DIGIT)
GGUF_FALCON = (r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]")
GGUF_DEFAULT = (r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]")

# In these, no alternative looks behind, none looks ahead from a letter or digit, and in none does a space or a stop
# follow one. So no match spans a seam, and none depends on what lies across it.
_WITHIN_SEAMS = [
    GPT2,
    QWEN3_5,
    GGUF_KIMI,
    GGUF_SEED,
    *GGUF_DEEPSEEK,
    deepseek(**DEEPSEEK_SIGNS),
    *(words_by_case(cases, suffix) for cases in CASES for suffix in ("", ANY_CONTRACTION)),
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*| ?[^\s\p{L}\p{M}\p{N}]+[\r\n/]*| ?[^\s\p{L}\p{M}\p{N}]+",
    # tiktoken's cl100k_base and r50k_base
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s",
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++",
]
# All up to a `|` that is not escaped, in a class or in a group.
_ALTERNATIVE = re.compile(r"(?:\\.|\[(?:\\.|[^]])*]|\([^)]*\)|[^|])+")
_SAFE_ALTERNATIVE = "|".join(map(re.escape, set(_ALTERNATIVE.findall("|".join(_WITHIN_SEAMS)))))


def escaped(pattern: str) -> str:
    """Some files have a line's end in a pattern as itself."""
    return pattern.replace("\r", r"\r").replace("\n", r"\n")


def stays_within_seams(pattern: str) -> bool:
    """Tell whether a pattern is made only of alternatives, in any order, that are known never to reach over a seam."""
    return bool(re.fullmatch(rf"(?:{_SAFE_ALTERNATIVE})(?:\|(?:{_SAFE_ALTERNATIVE}))*", escaped(pattern)))


def splits_at_seams(pattern: str) -> bool:
    """With a rule for whitespace and one for punctuation, what follows a seam starts a piece of its own."""
    punctuation = any(rule in pattern for rule in (r" ?[^\s\p{L}", r" ?[\p{P}", r" ?(?:\p{P}"))
    return punctuation and pattern.endswith((r"|\s+", r"|\s"))
