"""Recognize a pipeline, by its content, as one of those that native/split.h has written out."""

import itertools
import unicodedata
from collections.abc import Iterator
from typing import Any

import msgspec

from shards.engines import seams
from shards.tokenizers import patterns
from shards.tokenizers.vocabulary import Pipeline, Ranks

# In the order of their bits in native/model.h.
CLASSES = (
    *("word", "lead", "number", "other", "tail", "space", "newline", "upper", "lower", "han", "sign"),
    *("cut_digit", "cut_run", "unsettled", "joins"),
)
PLAIN, BY_CASE, GPT2, AT_SPACES = range(4)
DIGITS_STAGE = "Digits"  # in place of a class: what that pre-tokenizer takes for a digit


class Unsupported(ValueError):
    """The next backend counts."""


class Grammar(msgspec.Struct, frozen=True):
    kind: int
    classes: dict[str, str] = {}  # each is a regular expression for one character
    digits: int = 0  # the most in a piece
    contractions: bool = False
    cut_digits: int = 0  # the most in a piece that is cut out before the pattern runs
    nfc: bool = False


_SIGN = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~]"""
_CJK = "[一-龥\u3040-ゟ゠-ヿ]"
_NUMBERS = {r"\p{N}": 1, r"\p{N}{1,3}": 3}
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}"
_CASES = [
    {"upper": f"{_UPPER}]", "lower": f"{_LOWER}]"},
    {"upper": rf"{_UPPER}&&[^\p{{Han}}]]", "lower": rf"{_LOWER}&&[^\p{{Han}}]]", "han": r"[\p{Han}]"},  # Kimi's
    {"upper": r"[^\P{L}a-z]", "lower": r"[^\P{L}A-Z]"},  # llama.cpp's
]


def _known() -> Iterator[tuple[str, Grammar]]:
    lead = patterns.LEAD
    spaces = {"space": r"\s", "newline": r"[\r\n]"}
    for (numbers, digits), tail, marks in itertools.product(_NUMBERS.items(), (r"[\r\n]", r"[\r\n/]"), ("", r"\p{M}")):
        other = rf"[^\s\p{{L}}{marks}\p{{N}}]"
        word = r"[\p{L}\p{M}]" if marks else r"\p{L}"
        rest = f"{numbers}| ?{other}+{tail}*|{patterns.SPACES}"
        classes = {"lead": lead[:-1], "number": r"\p{N}", "other": other, "tail": tail, **spaces}
        yield f"{patterns.CONTRACTIONS}|{lead}{word}+|{rest}", Grammar(PLAIN, classes | {"word": word}, digits, True)
        for cases, suffix in itertools.product(_CASES, ("", f"{patterns.CONTRACTIONS}?")):
            upper = cases["upper"]
            lower = cases["lower"]
            han = f"{cases['han']}+|" if "han" in cases else ""
            words = f"{han}{lead}{upper}*{lower}+{suffix}|{lead}{upper}+{lower}*{suffix}"
            yield f"{words}|{rest}", Grammar(BY_CASE, classes | cases, digits, bool(suffix))
    classes = {"word": r"\p{L}", "number": r"\p{N}", "other": r"[^\s\p{L}\p{N}]", "space": r"\s"}
    yield patterns.GPT2, Grammar(GPT2, classes)
    for lead, other in (  # DeepSeek's, and llama.cpp's for it
        (r"[^\r\n\p{L}\p{P}\p{S}]", r"[\p{P}\p{S}]"),
        (r"(?:[^\r\n\p{L}\p{P}\p{S}]|~)", r"(?:\p{P}|[^\P{S}~])"),
    ):
        classes = {"sign": _SIGN, "lead": lead, "word": r"[\p{L}\p{M}]", "other": other, "tail": r"[\r\n]", **spaces}
        yield rf"{_SIGN}[A-Za-z]+|{lead}?[\p{{L}}\p{{M}}]+| ?{other}+[\r\n]*|{patterns.SPACES}", Grammar(PLAIN, classes)


KNOWN = dict(_known())


def _pattern(pattern: str) -> Grammar:
    if not (grammar := KNOWN.get(pattern.replace("\r", r"\r").replace("\n", r"\n"))):
        raise Unsupported("its split pattern is not one that the kernel has")
    return grammar


def _regex(stage: dict[str, Any], last: bool) -> str:
    """The last pattern may drop what it does not match, if it matches everything."""
    if stage["type"] == "Digits" and stage.get("individual_digits"):
        return DIGITS_STAGE
    if stage["type"] == "Split" and (regex := stage["pattern"].get("Regex")):
        kept = seams.KEEPS_MATCHES[: 2 if last and _SIGN not in regex else 1]
        if (stage["behavior"], bool(stage.get("invert"))) in kept:
            return str(regex)
    raise Unsupported(f"the kernel lacks its pre-tokenizer {stage['type']}")


def _byte_level(vocabulary: Pipeline) -> Grammar:
    if not vocabulary.splitters or (spelling := vocabulary.splitters[-1])["type"] != "ByteLevel":
        raise Unsupported("it is neither byte-level nor like Gemma's")
    if vocabulary.normalizers not in ([], [{"type": "NFC"}]) or spelling.get("add_prefix_space", True):
        raise Unsupported("the kernel changes no text, but for NFC")
    stages = vocabulary.splitters[:-1]
    own = [patterns.GPT2] * spelling.get("use_regex", True)
    *cuts, pattern = [*(_regex(stage, stage is stages[-1] and not own) for stage in stages), *own] or [""]
    grammar = msgspec.structs.replace(_pattern(pattern), nfc=bool(vocabulary.normalizers))
    if not cuts:
        return grammar
    if cuts[0] not in (DIGITS_STAGE, *_NUMBERS) or cuts[1:] not in ([], [f"{_CJK}+"]):
        raise Unsupported("its split patterns are not ones that the kernel has")
    classes = {"cut_digit": cuts[0].removesuffix("{1,3}")} | ({"cut_run": _CJK} if cuts[1:] else {})
    return msgspec.structs.replace(grammar, classes=grammar.classes | classes, cut_digits=_NUMBERS.get(cuts[0], 1))


def recognize(vocabulary: Pipeline | Ranks) -> Grammar:
    if isinstance(vocabulary, Ranks):
        names = sorted(vocabulary.controls)
        if any(map(str.startswith, names[1:], names)):
            raise Unsupported("one of its special tokens begins with another, and tiktoken may take either")
        if _SIGN in vocabulary.pattern:
            raise Unsupported("tiktoken drops the text that its pattern does not match")
        return _pattern(vocabulary.pattern)
    settings = vocabulary.settings
    whole_texts = seams.merges_whole_texts(vocabulary)
    if (
        settings.get("type", "BPE") != "BPE"
        or settings.get("continuing_subword_prefix")
        or settings.get("end_of_word_suffix")
    ):
        raise Unsupported("it is not a plain BPE")
    for token in vocabulary.added:
        if any(map(token.get, ("lstrip", "rstrip", "single_word"))):
            raise Unsupported("an added token strips spaces, or must be a word of its own")
        changed = whole_texts or (vocabulary.normalizers and not unicodedata.is_normalized("NFC", token["content"]))
        if token.get("normalized") and changed:
            raise Unsupported("its normalizer may change an added token")
    return Grammar(AT_SPACES) if whole_texts else _byte_level(vocabulary)
