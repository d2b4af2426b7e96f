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
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from shards.engines import Counter, Engine, backends, seams
from shards.engines.prefix_cache import Cache
from shards.engines.probes import ALPHABETS, SPACES
from shards.errors import SetupError, is_fault
from shards.options import CountOptions, filled
from shards.tokenizers import kimi_cuts
from shards.tokenizers.binding import Binding, bind
from shards.tokenizers.vocabulary import Pipeline

Ask = Callable[[list[str], bool], list[Any]]

# Each shows one property of a character: its class, its case, what it folds to, and how it composes.
_CONTEXTS = "a{0}b {0}{0} A{0}Bc's 1{0}234 .{0}! it'{0}LLe \n{0}\n  {0} 中{0}文 {0}'d e\u0301{0}\u0323"
# Planes 4 to 13 are empty and 15 and 16 are private, so only their class can be wrong: letter, digit, space or none.
_FEW_CONTEXTS = " {0}'s1{0}234  {0}"

_PROSE = "The quick brown fox jumps. "
# Where a word in such a run ends depends on what comes after the run.
_RUNS = (" ", "\n ", "\t", "\u3000", "1", "١", "A", "=", "'", "\u0301")
_ENDINGS = ("", "y", "  y", "\n", "\x0b\n", "/", "ll", "1", "١", "٪", "\u0323")


class Outcome(msgspec.Struct):
    texts: int = 0
    doubted: int = 0  # sent to the reference by a rule
    raised: int = 0  # no difference either: the reference takes these over
    differences: list[tuple[str, str]] = []  # the kind, and the text


def cases(binding: Binding, seed: int, long: bool) -> Iterator[tuple[str, Iterable[str]]]:
    """Yield each kind of text, with its texts."""
    rng = random.Random(seed)
    rounds = 20_000 if long else 150
    points = [point for point in range(sys.maxunicode + 1) if not 0xD800 <= point < 0xE000]
    if not long:
        points = [*range(0x250), *rng.sample(points[:0x1F800], 800), *rng.sample(points, 100)]
    yield "code points", ((_CONTEXTS if p >> 16 in (0, 1, 2, 3, 14) else _FEW_CONTEXTS).format(chr(p)) for p in points)
    composed = (chr(point) for point in points if point < 0x20000)
    yield "decomposed", (f"x{parts}y" for c in composed if (parts := unicodedata.normalize("NFD", c)) != c)

    def mixes(alphabet: list[str]) -> Iterator[str]:
        # Past 64 bytes, engines scan in vector blocks.
        return ("".join(rng.choices(alphabet, k=rng.choice((3, 6, 12, 90)))) for _ in range(rounds))

    for kind, alphabet in ALPHABETS.items():
        yield kind, mixes(alphabet)
    yield "mixed", mixes([piece for alphabet in ALPHABETS.values() for piece in alphabet])
    vocabulary = binding.vocabulary
    added = [t["content"] for t in vocabulary.added] if isinstance(vocabulary, Pipeline) else [*vocabulary.controls]
    some = added[:20] + rng.sample(added, min(20, len(added)))
    yield "added tokens", (f"a {name} b{name}\n{name[:-1]}" for name in (added if long else some))
    yield "added tokens", mixes([*some, *(name[: len(name) // 2] for name in some), *"   \n\na1<>|\u0338" * 4])
    words = [token.decode(errors="ignore") for _, token in vocabulary.tokens()]
    yield "vocabulary", words if long else rng.sample(words, min(rounds, len(words)))
    yield "vocabulary", mixes(words)
    lengths = (255, 256, 257, 4097, 25_000, 70_000, 300_000) if long else (257, 4097)
    units = [*"a A1\n\t.=中é\u0301👩\u3000", "ab", " a", "\r\n", " \n", "'s", "aB", "word, "]
    yield "long runs", (f"x{unit * (length // len(unit))}y" for unit in units for length in lengths)
    yield "long texts", ("".join(rng.choices(words + [*SPACES] * 500, k=lengths[-1] // 4)) for _ in range(4))


def sequences(binding: Binding, seed: int, long: bool) -> Iterator[list[str]]:
    """Yield runs of texts that start alike, then part or repeat, to show what one text leaves behind for the next."""
    rng = random.Random(seed)
    vocabulary = binding.vocabulary
    words = [token.decode(errors="ignore") for _, token in vocabulary.tokens()]
    # A pattern that splits by case cuts a token such as "中A" or not, depending on how the capitals end.
    mixed_case = [word for word in words if re.fullmatch(" ?[一-龥]+[A-Z]+", word)]
    pieces = [piece for alphabet in ALPHABETS.values() for piece in alphabet]
    stems = [f"a{run * n}" for run in _RUNS for n in ((1, 2, 3, 100, 2000) if long else (2,))]
    stems += [f".\n{word}{'A' * 100}" for word in rng.sample(mixed_case, min(len(mixed_case), 20 if long else 2))]
    stems += ["a\n", *("".join(rng.choices(pieces, k=6)) for _ in range(150 if long else 2))]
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


def _finest(engine: Counter) -> Ask:
    return engine.encode if isinstance(engine, Engine) else engine.count


def _differs(answer: Any, ids: list[int] | None) -> bool:
    return answer is not None and ids is not None and answer not in (ids, len(ids))


def _in_sequence(
    engine: Counter, cache: Cache, texts: list[str], expected: dict[str, list[int] | None]
) -> Iterator[tuple[str, str]]:
    """Yield the differences that show when the texts come in this order."""
    for kind, answers in (
        ("after another call", [_answers(_finest(engine), [text], True)[0] for text in texts]),
        ("later in a batch", _answers(_finest(engine), texts, True)),
    ):
        answered = [(text, answer) for text, answer in zip(texts, answers, strict=True) if answer and expected[text]]
        yield from ((kind, text) for text, answer in answered if _differs(answer, expected[text]))
    texts = [text for text, _ in answered]
    counts = [*(cache.count([text], True)[0] for text in texts), *cache.count(texts, True)]
    for text, count in zip(texts * 2, counts, strict=True):
        if count != len(expected[text] or ()):
            yield "through the prefix cache", text


def _cache(engine: Counter, cuts: re.Pattern[str] | None) -> Cache:
    return Cache(lambda texts, special: [*engine.count(texts, special)], cuts)


def compare(
    binding: Binding, truth: Engine, engines: dict[str, Counter], seed: int, long: bool, guarded: bool = True
) -> dict[str, Outcome]:
    outcomes = {name: Outcome() for name in engines}
    for kind, texts in cases(binding, seed, long) if engines else ():
        pieces = (piece for text in texts for piece in (kimi_cuts.cut(text) if binding.cuts else [text]))
        while batch := list(itertools.islice(pieces, 2048)):
            for special in (True, False) if kind in ("added tokens", "vocabulary") else (True,):
                expected = dict(zip(batch, _answers(truth.encode, batch, special), strict=True))
                for name, engine in engines.items():
                    outcome = outcomes[name]
                    trusted = [text for text in batch if not (guarded and engine.doubts(text, special))]
                    outcome.texts += len(batch)
                    outcome.doubted += len(batch) - len(trusted)
                    for text, answer in zip(trusted, _answers(_finest(engine), trusted, special), strict=True):
                        if answer is None:
                            outcome.raised += 1
                        elif _differs(answer, expected[text]):
                            outcome.differences.append((kind, text))
    cuts = seams.find(binding.vocabulary)
    caches = {name: _cache(engine, cuts) for name, engine in engines.items()}
    for run in sequences(binding, seed, long) if engines else ():
        expected = {text: _answers(truth.encode, [text], True)[0] for text in set(run)}
        for name, engine in engines.items():
            trusted = [text for text in run if not (guarded and engine.doubts(text, True))]
            outcomes[name].texts += len(run)
            outcomes[name].doubted += len(run) - len(trusted)
            outcomes[name].differences += dict.fromkeys(_in_sequence(engine, caches[name], trusted, expected))
    return outcomes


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
            truth = backends.load_reference(name, binding.vocabulary)
        except SetupError as error:
            parser.error(str(error))
        engines = {}
        for backend in arguments.backend or backends.FAST:
            verdict = backends.load_fast(backend, binding.vocabulary, lambda truth=truth: truth)  # type: ignore[misc]
            if isinstance(verdict, str):
                print(f"{name}: {backend} {verdict}")
            else:
                engines[backend] = verdict
        outcomes = compare(binding, truth, engines, arguments.seed, arguments.long, not arguments.unguarded)
        for backend, outcome in outcomes.items():
            found += len(outcome.differences)
            print(
                f"{name}: {backend}: {outcome.texts:,} texts, {outcome.doubted:,} sent to the reference, "
                f"{outcome.raised:,} refused, {len(outcome.differences):,} differences",
                flush=True,
            )
            for kind, text in sorted(outcome.differences, key=lambda difference: len(difference[1]))[:20]:
                shown = text if len(text) <= 80 else f"{text[:30]} ... {text[-45:]}"
                print(f"  {kind}: {shown!a}")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
