"""Seeded text that never repeats: a warm cache on repeated text measures nothing."""

import functools
import random
import re
import sysconfig
from collections import Counter
from pathlib import Path

import numpy as np

from tests.models import model

_URN = 1 << 22
_RARE_WORDS, _RARE_SHARE = 400_000, 0.1


class Words:
    """Draws pieces of text by their weights."""

    def __init__(self, pieces, weights):
        bounds = np.cumsum(weights) / np.sum(weights)
        self.urn = np.array(pieces, object)[bounds.searchsorted((np.arange(_URN) + 0.5) / _URN)]
        self.length = np.average([len(piece) for piece in pieces], weights=weights)

    def __call__(self, chars, seed):
        draws = np.random.default_rng(seed).integers(_URN, size=int(chars / self.length * 1.03) + 30)
        text = "".join(self.urn[draws].tolist())
        return text[:chars] if len(text) >= chars else text + self(chars - len(text), [1, *np.ravel(seed)])


@functools.cache
def _english():
    """The words of the standard library's docstrings, with their punctuation and paragraph breaks."""
    words = Counter()
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for docstring in re.findall(r'"""(.*?)"""', path.read_text("utf-8"), re.S):
            for paragraph in re.split(r"\n\s*\n", docstring):
                found = paragraph.split()
                words.update([f"{word} " for word in found[:-1]] + [f"{word}\n\n" for word in found[-1:]])
    # Engines remember words. Without rare ones, here halves of two joined, they run twice as fast as on real prose.
    halves = random.Random(0).choices(list(filter(re.compile("[a-z]{6,} ").fullmatch, words)), k=2 * _RARE_WORDS)
    rare = [left[:4] + right[-5:] for left, right in zip(halves[::2], halves[1::2], strict=True)]
    return Words([*words, *rare], [*words.values(), *[words.total() * _RARE_SHARE / len(rare)] * len(rare)])


@functools.cache
def _vocabulary():
    from shards.options import CountOptions, filled
    from shards.tokenizers.binding import bind

    tokens = sorted(bind(model("qwen3"), filled(CountOptions, {})).vocabulary.tokens())
    return [
        text for _, token in tokens if "\ufffd" not in (text := token.decode(errors="replace")) and "<|" not in text
    ]


@functools.cache
def _language(pattern, marks):
    """Qwen3's tokens of one script, by Zipf's law on their rank."""
    found = [*marks, *filter(re.compile(pattern).fullmatch, _vocabulary())]
    return Words(found, 1 / (np.arange(len(found)) + 10))


@functools.cache
def _uniform():
    return Words(_vocabulary(), np.ones(len(_vocabulary())))


def prose(chars, seed):
    return _english()(chars, seed)


def random_tokens(chars, seed):
    """What load testers send when they are given a length and no data set."""
    return _uniform()(chars, seed)


def multilingual(chars, seed):
    """A third each of Chinese, Russian, and Latin script with accents."""
    languages = [("[一-龥]+", "，。"), (" [а-яё]+|[а-я]{1,2}", ",."), (r" (?=.*[à-ü])[a-zß-ü]+", ",.")]
    return "\n".join(_language(*language)(chars // 3, seed) for language in languages)


@functools.cache
def source():
    """The standard library's code."""
    texts, size = [], 0
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        if size < 24_000_000 and "site-packages" not in path.parts:
            texts.append(path.read_text("utf-8", "ignore"))
            size += len(texts[-1])
    return "".join(texts)


def code(chars, seed):
    """Slices start anywhere, so that two may overlap but are never the same."""
    start = np.random.default_rng(seed).integers(len(source()) - chars)
    return source()[start : start + chars]
