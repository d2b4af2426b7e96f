"""Compare each fast engine with the reference, id by id or count by count, on text made to find differences.

    python -m shards.differ [--long] [--seed N] [--unguarded] [--loader transformers] TOKENIZER...

Run it after upgrading an engine, or before trusting one with a new model. It exits 1 on a difference.
"""

import argparse
import itertools
import random
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from shards.engines import Engine, backends, seams
from shards.engines.prefix_cache import PrefixCache
from shards.engines.prints import Table
from shards.engines.probes import ALPHABETS, SPACES
from shards.errors import SetupError, is_fault
from shards.options import CountOptions, filled
from shards.tokenizers.binding import Binding, bind
from shards.tokenizers.vocabulary import Vocabulary

Ask = Callable[[list[str], bool], Iterable[Any]]

# Each shows one property of a character: its class, its case, what it folds to, and how it composes.
_CONTEXTS = "a{0}b {0}{0} A{0}Bc's 1{0}234 .{0}! it'{0}LLe \n{0}\n  {0} 中{0}文 {0}'d e\u0301{0}\u0323"
# Planes 4 to 13 are empty and 15 and 16 are private, so only their class can be wrong: letter, digit, space or none.
_FEW_CONTEXTS = " {0}'s1{0}234  {0}"

_PIECES = [piece for alphabet in ALPHABETS.values() for piece in alphabet]
_PROSE = "The quick brown fox jumps. "
# Where a word in such a run ends depends on what comes after the run.
_RUNS = (" ", "\n ", "\t", "\u3000", "1", "١", "A", "=", "'", "\u0301")
_ENDINGS = ("", "y", "  y", "\n", "\x0b\n", "/", "ll", "1", "١", "٪", "\u0323")


def cases(vocabulary: Vocabulary, words: list[str], seed: int, long: bool) -> Iterator[tuple[str, Iterable[str]]]:
    """Yield each kind of text, with its texts. `words` are the vocabulary's tokens."""
    rng = random.Random(seed)
    rounds = 20_000 if long else 150
    points: Sequence[int] = range(sys.maxunicode + 1)
    if not long:
        points = [*range(0x250), *rng.sample(points[:0x20000], 800), *rng.sample(points, 100)]
    points = [point for point in points if not 0xD800 <= point < 0xE000]
    yield "code points", ((_CONTEXTS if p >> 16 in (0, 1, 2, 3, 14) else _FEW_CONTEXTS).format(chr(p)) for p in points)
    composed = (chr(point) for point in points if not unicodedata.is_normalized("NFD", chr(point)))
    yield "decomposed", (unicodedata.normalize("NFD", f"x{character}y") for character in composed)

    def mixes(alphabet: list[str]) -> Iterator[str]:
        # Past 64 bytes, engines scan in vector blocks.
        return ("".join(rng.choices(alphabet, k=rng.choice((3, 6, 12, 90)))) for _ in range(rounds))

    for kind, alphabet in ALPHABETS.items():
        yield kind, mixes(alphabet)
    yield "mixed", mixes(_PIECES)
    added = list(vocabulary.added)
    some = added[:20] + rng.sample(added, min(20, len(added)))
    yield "added tokens", (f"a {name} b{name}\n{name[:-1]}" for name in (added if long else some))
    yield "added tokens", mixes([*some, *(name[: len(name) // 2] for name in some), *"   \n\na1<>|\u0338" * 4])
    yield "vocabulary", words if long else rng.sample(words, min(rounds, len(words)))
    yield "vocabulary", mixes(words)
    lengths = (255, 256, 257, 4097, 25_000, 70_000, 300_000) if long else (257, 4097)
    units = [*"a A1\n\t.=中é\u0301👩\u3000", "ab", " a", "\r\n", " \n", "'s", "aB", "word, "]
    yield "long runs", (f"x{unit * (length // len(unit))}y" for unit in units for length in lengths)
    yield "long texts", ("".join(rng.choices(words + [*SPACES] * 500, k=lengths[-1] // 4)) for _ in range(4))


def sequences(vocabulary: Vocabulary, words: list[str], seed: int, long: bool) -> Iterator[list[str]]:
    """Yield runs of texts that start alike, then part or repeat, to show what one text leaves behind for the next."""
    rng = random.Random(seed)
    # A pattern that splits by case cuts a token such as "中A" or not, depending on how the capitals end.
    mixed_case = [word for word in words if re.fullmatch(" ?[一-龥]+[A-Z]+", word)]
    stems = [f"a{run * n}" for run in _RUNS for n in ((1, 2, 3, 100, 2000) if long else (2,))]
    stems += [f".\n{word}{'A' * 100}" for word in rng.sample(mixed_case, min(len(mixed_case), 20 if long else 2))]
    stems += ["a\n", *("".join(rng.choices(_PIECES, k=6)) for _ in range(150 if long else 2))]
    control = next(iter(vocabulary.controls), "")
    for stem in stems:
        # Engines reuse a shared start from 4,096 or 8,192 bytes on, and the prefix cache cuts just after both.
        length = rng.choice((4096, 4096, 8192, 17_000, 70_000)) if long else 4096
        start = (_PROSE * (length // len(_PROSE) + 1))[:length] + stem
        texts = [start + ending for ending in (*_ENDINGS[:4], *rng.sample(_ENDINGS[4:], 7 if long else 1))]
        yield [*texts, texts[-1], *reversed(texts), texts[1] + control + texts[2]]


def _answers(ask: Ask, texts: list[str], special: bool) -> list[Any]:
    """A text that the engine refuses has None."""
    try:
        return [*ask(texts, special)]
    except BaseException as error:
        if not is_fault(error):
            raise
        return [None] if len(texts) == 1 else [it for text in texts for it in _answers(ask, [text], special)]


class Trial:
    """One engine's texts so far, and what became of them."""

    def __init__(self, engine: Engine, vocabulary: Vocabulary, guarded: bool) -> None:
        self._engine = engine
        self._guarded = guarded
        self.ask: Ask = engine.encode if engine.makes_ids else engine.count
        self.cache = PrefixCache(engine.count, partial(engine.prints, table=Table(vocabulary)), seams.find(vocabulary))
        self.texts = 0
        self.doubted = 0  # sent to the reference by a rule
        self.raised = 0  # no difference either: the reference takes these over
        self.differences: dict[str, str] = {}  # each text, with the kind of test that first showed it

    def check(self, kind: str, ask: Ask, texts: list[str], special: bool, expected: dict[str, Any]) -> None:
        trusted = [text for text in texts if not (self._guarded and self._engine.doubts(text))]
        self.texts += len(texts)
        self.doubted += len(texts) - len(trusted)
        for text, answer in zip(trusted, _answers(ask, trusted, special), strict=True):
            ids = expected[text]
            if answer is None:
                self.raised += 1
            elif ids is not None and answer not in (ids, len(ids)):
                self.differences.setdefault(text, kind)


def compare(
    binding: Binding, truth: Engine, engines: dict[str, Engine], seed: int, long: bool, guarded: bool = True
) -> dict[str, Trial]:
    def right_ids(texts: list[str], special: bool) -> dict[str, Any]:
        return dict(zip(texts, _answers(truth.encode, texts, special), strict=True))

    words = [token.decode(errors="ignore") for _, token in binding.vocabulary.tokens()]
    trials = {name: Trial(engine, binding.vocabulary, guarded) for name, engine in engines.items()}
    for kind, texts in cases(binding.vocabulary, words, seed, long):
        pieces = itertools.chain.from_iterable(map(binding.cut, texts))
        while batch := list(itertools.islice(pieces, 2048)):
            for special in (True, False) if kind in ("added tokens", "vocabulary") else (True,):
                expected = right_ids(batch, special)
                for trial in trials.values():
                    trial.check(kind, trial.ask, batch, special, expected)
    for run in sequences(binding.vocabulary, words, seed, long):
        expected = right_ids(list(set(run)), True)
        for trial in trials.values():
            for kind, ask in (("in a sequence", trial.ask), ("through the prefix cache", trial.cache.count)):
                for text in run:
                    trial.check(kind, ask, [text], True, expected)
                trial.check(kind, ask, run, True, expected)
    return trials


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare each fast engine with the reference.")
    parser.add_argument("tokenizers", nargs="+", metavar="TOKENIZER")
    parser.add_argument("--long", action="store_true", help="every code point and token; minutes a tokenizer")
    parser.add_argument("--backend", action="append", choices=backends.FAST, help="default: all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unguarded", action="store_true", help="show also what the rules send to the reference")
    parser.add_argument("--loader", choices=("file", "transformers"), default="file")
    arguments = parser.parse_args()
    found = 0
    for name in arguments.tokenizers:
        try:
            binding = bind(name, filled(CountOptions, {"loader": arguments.loader}))
            loader = backends.Backend("reference", name, binding.vocabulary)
        except SetupError as error:
            parser.error(str(error))
        engines = {}
        for backend in arguments.backend or backends.FAST:
            verdict = loader.load(backend)
            if isinstance(verdict, str):
                print(f"{name}: {backend} {verdict}")
            else:
                engines[backend] = verdict
        if not engines:
            continue
        trials = compare(binding, loader.reference, engines, arguments.seed, arguments.long, not arguments.unguarded)
        for backend, trial in trials.items():
            found += len(trial.differences)
            print(
                f"{name}: {backend}: {trial.texts:,} texts, {trial.doubted:,} sent to the reference, "
                f"{trial.raised:,} refused, {len(trial.differences):,} differences",
                flush=True,
            )
            for text in sorted(trial.differences, key=len)[:20]:
                shown = text if len(text) <= 80 else f"{text[:30]} ... {text[-45:]}"
                print(f"  {trial.differences[text]}: {shown!a}")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
