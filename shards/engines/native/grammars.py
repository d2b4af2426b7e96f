"""Recognize a pipeline, by its content, as one of those that native/split.h has written out."""

import copy
import itertools
import unicodedata
from collections.abc import Iterator

import msgspec

from shards.engines import seams
from shards.tokenizers import patterns
from shards.tokenizers.vocabulary import NFC, Pipeline, Ranks, Stage

# In the order of their bits in native/model.h.
CLASSES = (
    *("word", "lead", "number", "other", "tail", "space", "newline", "upper", "lower", "han", "sign"),
    *("cut_digit", "cut_run", "unsettled", "joins"),
)
PLAIN, BY_CASE, GPT2, AT_SPACES = range(4)
DIGITS_STAGE = "Digits"  # in place of a class: what that pre-tokenizer takes for a digit


class Unsupported(ValueError):
    """The next backend counts."""


class Grammar(msgspec.Struct):
    kind: int
    classes: dict[str, str] = {}  # each is a regular expression for one character
    digits: int = 0  # the most in a piece
    contractions: bool = False
    cut_digits: int = 0  # the most in a piece that is cut out before the pattern runs
    nfc: bool = False


_DIGITS = {patterns.DIGIT: 1, patterns.THREE_DIGITS: 3}


def _known() -> Iterator[tuple[str, Grammar]]:
    common = {"number": patterns.DIGIT, "space": patterns.SPACE}
    yield patterns.GPT2, Grammar(GPT2, common | {"word": patterns.LETTER, "other": patterns.OTHER})
    common["newline"] = patterns.NEWLINE
    for (numbers, digits), tail, (word, other) in itertools.product(
        _DIGITS.items(),
        (patterns.NEWLINE, patterns.NEWLINE_OR_SLASH),
        ((patterns.LETTER, patterns.OTHER), (patterns.LETTER_OR_MARK, patterns.OTHER_BUT_MARK)),
    ):
        rest = patterns.no_words(numbers, other, tail)
        classes = common | {"lead": patterns.LEAD, "other": other, "tail": tail}
        yield f"{patterns.words(word)}|{rest}", Grammar(PLAIN, classes | {"word": word}, digits, True)
        for cases, suffix in itertools.product(patterns.CASES, ("", patterns.ANY_CONTRACTION)):
            words = patterns.words_by_case(cases, suffix)
            yield f"{words}|{rest}", Grammar(BY_CASE, classes | cases, digits, bool(suffix))
    del common["number"]  # DeepSeek's pattern has no rule for digits
    common |= {"sign": patterns.ASCII_SIGN, "word": patterns.LETTER_OR_MARK, "tail": patterns.NEWLINE}
    for signs in (patterns.DEEPSEEK_SIGNS, patterns.LLAMA_CPP_SIGNS):
        yield patterns.deepseek(**signs), Grammar(PLAIN, common | signs)


KNOWN = dict(_known())


def _regex(stage: Stage, last: bool) -> str:
    """The last pattern may drop what it does not match, if it matches everything. DeepSeek's does not."""
    match stage:
        case {"type": "Digits", "individual_digits": True}:
            return DIGITS_STAGE
        case {"type": "Split", "pattern": {"Regex": str(regex)}}:
            way = stage["behavior"], bool(stage.get("invert"))
            may_drop = last and patterns.ASCII_SIGN not in regex
            if way == seams.ISOLATES_MATCHES or (way == seams.KEEPS_ONLY_MATCHES and may_drop):
                return regex
    raise Unsupported(f"the kernel lacks its pre-tokenizer {stage['type']}")


def _byte_level(vocabulary: Pipeline | Ranks) -> Grammar:
    if not vocabulary.splitters or vocabulary.splitters[-1]["type"] != "ByteLevel":
        raise Unsupported("it is neither byte-level nor like Gemma's")
    *stages, spelling = vocabulary.splitters
    if vocabulary.normalizers not in ([], [NFC]) or spelling.get("add_prefix_space", True):
        raise Unsupported("the kernel changes no text, but for NFC")
    own = [patterns.GPT2] if spelling.get("use_regex", True) else []
    regexes = [_regex(stage, stage is stages[-1] and not own) for stage in stages] + own
    *cuts, pattern = regexes or [""]
    grammar = copy.deepcopy(KNOWN.get(patterns.escaped(pattern)))
    if not grammar:
        raise Unsupported("its split pattern is not one that the kernel has")
    grammar.nfc = bool(vocabulary.normalizers)
    if cuts:
        digits, *runs = cuts
        if digits not in (DIGITS_STAGE, *_DIGITS) or runs not in ([], [f"{patterns.CJK}+"]):
            raise Unsupported("its split patterns are not ones that the kernel has")
        grammar.cut_digits = _DIGITS.get(digits, 1)
        grammar.classes["cut_digit"] = digits.removesuffix("{1,3}")
        if runs:
            grammar.classes["cut_run"] = patterns.CJK
    return grammar


def recognize(vocabulary: Pipeline | Ranks) -> Grammar:
    names = sorted(vocabulary.controls)
    if isinstance(vocabulary, Ranks) and any(map(str.startswith, names[1:], names)):
        raise Unsupported("one of its special tokens begins with another, and tiktoken may take either")
    settings = vocabulary.settings
    whole_texts = seams.merges_whole_texts(vocabulary)
    marks_words = settings.get("continuing_subword_prefix") or settings.get("end_of_word_suffix")
    if settings.get("type", "BPE") != "BPE" or marks_words:
        raise Unsupported("it is not a plain BPE")
    for name, token in vocabulary.added.items():
        if any(map(token.get, ("lstrip", "rstrip", "single_word"))):
            raise Unsupported("an added token strips spaces, or must be a word of its own")
        changed = whole_texts or (vocabulary.normalizers and not unicodedata.is_normalized("NFC", name))
        if token.get("normalized") and changed:
            raise Unsupported("its normalizer may change an added token")
    return Grammar(AT_SPACES) if whole_texts else _byte_level(vocabulary)
