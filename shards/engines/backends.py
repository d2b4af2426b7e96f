"""Load a fast engine, hold it to the reference, and let the reference take over where it must."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from shards.engines import Engine, probes, reference
from shards.engines.prints import Table
from shards.errors import BadTokenizer, Counts, TokenError, describe, is_fault
from shards.text import mend
from shards.tokenizers.vocabulary import Vocabulary, Wrapper

T = TypeVar("T")
Ask = Callable[[Engine, list[str]], list[T]]  # gives an answer for each text

FAST = ("native", "fastokens", "basetenkenizer")  # each is a module of this package
_TRIED = {"auto": ("native", "fastokens"), "native": ("native", "fastokens"), "reference": ()}


class _Differs(Exception):
    pass


class Backend:
    """Counts with the fast engine what it can be trusted with, and the rest with the reference."""

    def __init__(self, choice: str, model: str, vocabulary: Vocabulary) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self.table = Table(vocabulary)
        self.fast: Engine | None = None
        self.name = "reference"
        # Under `auto`, fastokens after the kernel is no surprise.
        wanted = "fastokens" if choice == "auto" else choice
        refusal = None
        for name in _TRIED.get(choice, (choice,)):
            verdict = self.load(name)
            if not isinstance(verdict, str):
                self.fast = verdict
                self.name = name
                break
            if name == wanted:
                refusal = verdict
        else:
            self.reference.count([], True)  # a bad tokenizer is refused now
        instead = self.name if self.fast else "the reference"
        self.warning = refusal and f"{wanted} {refusal}; {instead} counts instead, exactly but more slowly"

    def load(self, name: str) -> Engine | str:
        """Return a fast engine if it loads and agrees with the reference on the probes, else the reason why not."""
        if isinstance(self._vocabulary, Wrapper):
            return "cannot run a wrapper's own encode"
        try:
            engine: Engine = importlib.import_module(f"shards.engines.{name}").load(self._vocabulary, self._checked)
        except _Differs as error:
            return str(error)
        except ImportError as error:
            return f"is not installed ({error})"
        except BaseException as error:
            if not is_fault(error):
                raise
            return f"cannot load this model ({str(error) if isinstance(error, ValueError) else describe(error):.400})"
        return engine

    def _checked(self, engine: Engine) -> Engine:
        """An engine may refuse a few probes, as it does a byte that the vocabulary lacks."""
        texts = [text for text in probes.texts(self._vocabulary) if not engine.doubts(text)]
        for special in (True, False):
            refused = 0
            for text, ids in zip(texts, self.reference.encode(texts, special), strict=True):
                try:
                    wrong_ids = engine.makes_ids and engine.encode([text], special) != [ids]
                    if wrong_ids or engine.count([text], special) != [len(ids)]:
                        raise _Differs(f"differs from the reference on the probe {text[:40]!a}")
                except ValueError:
                    refused += 1
                    if refused > len(texts) * 0.3:
                        raise
        return engine

    @functools.cached_property
    def reference(self) -> Engine:
        try:
            return reference.load(self._vocabulary)
        except BaseException as error:
            if not is_fault(error):
                raise
            message = f"{self._model} is not a usable tokenizer ({describe(error)}); download it again"
            raise BadTokenizer(message) from None

    @functools.cached_property
    def _encoder(self) -> Engine | None:
        """The kernel makes no ids, so fastokens is loaded if any are asked for."""
        if self.name != "native":
            return self.fast
        verdict = self.load("fastokens")
        return None if isinstance(verdict, str) else verdict

    def count(self, texts: list[str], special: bool) -> Counts:
        return self._each(texts, lambda engine, some: engine.count(some, special))

    def prints(self, texts: list[str], special: bool) -> Sequence[bytes | TokenError]:
        return self._each(texts, lambda engine, some: engine.prints(some, special, self.table))

    def _each(self, texts: list[str], ask: Ask[T]) -> Sequence[T | TokenError]:
        fast = self.fast
        if not (fast and any(map(fast.doubts, texts))):
            try:
                return ask(fast or self.reference, texts)
            except BaseException as error:  # one lone surrogate or panic fails a whole batch
                if not is_fault(error):
                    raise
        return [self._alone(fast, mend(text), ask) for text in texts]

    def _alone(self, fast: Engine | None, text: str, ask: Ask[T]) -> T | TokenError:
        """Ask the fast engine if it can be trusted with the text, and the reference if not, or if that one fails."""
        engine = fast if fast and not fast.doubts(text) else self.reference
        try:
            return ask(engine, [text])[0]
        except TokenError as error:
            return error
        except BaseException as error:
            if not is_fault(error):
                raise
            if engine is not fast:
                return TokenError("engine_failed", f"the tokenizer failed on this text: {describe(error)}")
        return self._alone(None, text, ask)

    def encode(self, text: str) -> list[int]:
        """Return the ids of an ordinary text, whatever it spells."""
        ids = self._alone(self._encoder, text, lambda engine, some: engine.encode(some, False))
        if isinstance(ids, TokenError):
            raise ids
        return ids
