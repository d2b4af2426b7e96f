"""Load a fast engine, hold it to the reference, and let the reference take over where it must."""

import functools
import importlib
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast

from shards.engines import Counter, Engine, probes, reference
from shards.errors import BadTokenizer, TokenError, describe, is_fault
from shards.text import mend
from shards.tokenizers.vocabulary import Vocabulary, Wrapper

T = TypeVar("T")

FAST = {name: f"shards.engines.{name}" for name in ("native", "fastokens", "basetenkenizer")}
_TRIED = {"auto": ("native", "fastokens"), "native": ("native", "fastokens"), "reference": ()}


def load_reference(name: str, vocabulary: Vocabulary) -> Engine:
    try:
        return reference.load(vocabulary)
    except BaseException as error:
        if not is_fault(error):
            raise
        raise BadTokenizer(f"{name} is not a usable tokenizer ({describe(error)}); download it again") from None


class _Differs(Exception):
    pass


def load_fast(backend: str, vocabulary: Vocabulary, truth: Callable[[], Engine]) -> Counter | str:
    """Return the engine if it loads and agrees with `truth()` on the probes, else the reason why not."""
    if isinstance(vocabulary, Wrapper):
        return "cannot run a wrapper's own encode"

    def check(engine: Counter) -> None:
        samples = probes.texts(vocabulary)
        for special in (True, False):
            texts = [text for text in samples if not engine.doubts(text, special)]
            counts = _answers(engine.count, texts, special)
            found = _answers(engine.encode, texts, special) if isinstance(engine, Engine) else {}
            for text, ids in zip(texts, truth().encode(texts, special), strict=True):
                if (counts.get(text, len(ids)), found.get(text, ids)) != (len(ids), ids):
                    raise _Differs(f"differs from the reference on the probe {text[:40]!a}")

    try:
        engine: Counter = importlib.import_module(FAST[backend]).load(vocabulary, check)
    except _Differs as error:
        return str(error)
    except ImportError as error:
        return f"is not installed ({error})"
    except BaseException as error:
        if not is_fault(error):
            raise
        return f"cannot load this model ({str(error) if isinstance(error, ValueError) else describe(error):.400})"
    return engine


def _answers(ask: Callable[[list[str], bool], list[T]], texts: list[str], special: bool) -> dict[str, T]:
    """An engine may refuse a few texts, as it does a byte that the vocabulary lacks."""
    try:
        return dict(zip(texts, ask(texts, special), strict=True))
    except ValueError:
        answers: dict[str, T] = {}
        for text in texts:
            with suppress(ValueError):
                [answers[text]] = ask([text], special)
        if len(answers) < len(texts) * 0.7:
            raise
        return answers


class Backend:
    """Counts with the fast engine what it can be trusted with, and the rest with the reference."""

    def __init__(self, choice: str, model: str, vocabulary: Vocabulary) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self.fast: Counter | None = None
        self.name = "reference"
        refusals = {}
        for name in _TRIED.get(choice, (choice,)):
            if not isinstance(verdict := load_fast(name, vocabulary, lambda: self.reference), str):
                self.fast = verdict
                self.name = name
                break
            refusals[name] = verdict
        if not self.fast:
            self.reference.count([], True)  # a bad tokenizer is refused now
        # Under `auto`, fastokens after the kernel is no surprise.
        wanted = "fastokens" if choice == "auto" else choice
        instead = self.name if self.fast else "the reference"
        self.warning = (
            refusals.get(wanted) and f"{wanted} {refusals[wanted]}; {instead} counts instead, exactly but more slowly"
        )

    @functools.cached_property
    def reference(self) -> Engine:
        return load_reference(self._model, self._vocabulary)

    @functools.cached_property
    def _encoder(self) -> Counter | None:
        """The kernel makes no ids, so fastokens is loaded if any are asked for."""
        if self.name != "native":
            return self.fast
        verdict = load_fast("fastokens", self._vocabulary, lambda: self.reference)
        return None if isinstance(verdict, str) else verdict

    def count(self, texts: list[str], special: bool) -> list[int | TokenError]:
        try:
            return [*self._batch(texts, special)]
        except BaseException as error:
            if not is_fault(error):
                raise
        # One lone surrogate or panic fails a whole batch.
        return [self._alone(mend(text), special) for text in texts]

    def _batch(self, texts: list[str], special: bool) -> list[int]:
        if self.fast is None:
            return self.reference.count(texts, special)
        doubts = self.fast.doubts
        doubted = [doubts(text, special) for text in texts]
        if not any(doubted):
            return self.fast.count(texts, special)
        counts = [
            iter(engine.count([text for text, doubt in zip(texts, doubted, strict=True) if doubt == which], special))
            for which, engine in enumerate((cast(Engine, self.fast), self.reference))
        ]
        return [next(counts[doubt]) for doubt in doubted]

    def _alone(self, text: str, special: bool) -> int | TokenError:
        try:
            return self._either(self.fast, text, special, lambda engine: engine.count([text], special)[0])
        except TokenError as error:
            return error

    def encode(self, text: str, special: bool) -> list[int]:
        return self._either(self._encoder, text, special, lambda engine: engine.encode([text], special)[0])

    def _either(self, fast: Counter | None, text: str, special: bool, ask: Callable[[Engine], T]) -> T:
        for use_fast in (True, False) if fast and not fast.doubts(text, special) else (False,):
            try:
                return ask(cast(Engine, fast) if use_fast else self.reference)
            except TokenError:
                raise
            except BaseException as error:
                if not is_fault(error):
                    raise
                cause = describe(error)
        raise TokenError("engine_failed", f"the tokenizer failed on this text: {cause}")
