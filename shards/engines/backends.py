"""Load a fast engine, hold it to the reference, and let the reference take over where it must."""

import importlib
from contextlib import suppress

from shards.engines import Engine, FastEngine, probes, reference
from shards.errors import BadTokenizer, TokenError, describe, is_fault
from shards.text import mend
from shards.tokenizers.vocabulary import Vocabulary, Wrapper

FAST = {"fastokens": "shards.engines.fastokens", "basetenkenizer": "shards.engines.basetenkenizer"}


def load_reference(name: str, vocabulary: Vocabulary) -> Engine:
    try:
        return reference.load(vocabulary)
    except BaseException as error:
        if not is_fault(error):
            raise
        raise BadTokenizer(f"{name} is not a usable tokenizer ({describe(error)}); download it again") from None


def load_fast(backend: str, vocabulary: Vocabulary, truth: Engine) -> FastEngine | str:
    """Return the engine if it loads and agrees with `truth` on the probes, else the reason why not."""
    if isinstance(vocabulary, Wrapper):
        return "cannot run a wrapper's own encode"
    samples = probes.texts(vocabulary)
    try:
        engine: FastEngine = importlib.import_module(FAST[backend]).load(vocabulary)
        for special in (True, False):
            texts = [text for text in samples if not engine.doubts(text, special)]
            answers = _answers(engine, texts, special)
            for text, ids in zip(texts, truth.encode(texts, special), strict=True):
                if text in answers and answers[text] != (ids, len(ids)):
                    return f"differs from the reference on the probe {text[:40]!a}"
    except ImportError as error:
        return f"is not installed ({describe(error)})"
    except BaseException as error:
        if not is_fault(error):
            raise
        return f"cannot load this model ({describe(error)})"
    return engine


def _answers(engine: Engine, texts: list[str], special: bool) -> dict[str, tuple[list[int], int]]:
    """Return each text's ids and count. An engine may refuse a few, as it does a byte that the vocabulary lacks."""

    def ask(batch: list[str]) -> dict[str, tuple[list[int], int]]:
        pairs = zip(engine.encode(batch, special), engine.count(batch, special), strict=True)
        return dict(zip(batch, pairs, strict=True))

    try:
        return ask(texts)
    except ValueError:
        answers: dict[str, tuple[list[int], int]] = {}
        for text in texts:
            with suppress(ValueError):
                answers |= ask([text])
        if len(answers) < len(texts) * 0.7:
            raise
        return answers


class Backend:
    """Counts with the fast engine what it can be trusted with, and the rest with the reference."""

    def __init__(self, choice: str, vocabulary: Vocabulary, truth: Engine) -> None:
        self.reference = truth
        self.fast: FastEngine | None = None
        self.name = "reference"
        self.warning: str | None = None
        if choice != "reference":
            wanted = "fastokens" if choice == "auto" else choice
            verdict = load_fast(wanted, vocabulary, truth)
            if isinstance(verdict, str):
                self.warning = f"{wanted} {verdict}; the reference counts instead, exactly but more slowly"
            else:
                self.fast, self.name = verdict, wanted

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
            for which, engine in enumerate((self.fast, self.reference))
        ]
        return [next(counts[doubt]) for doubt in doubted]

    def _alone(self, text: str, special: bool) -> int | TokenError:
        try:
            return len(self.encode(text, special))
        except TokenError as error:
            return error

    def encode(self, text: str, special: bool) -> list[int]:
        trusted = [self.fast] if self.fast and not self.fast.doubts(text, special) else []
        for engine in (*trusted, self.reference):
            try:
                return engine.encode([text], special)[0]
            except TokenError:
                raise
            except BaseException as error:
                if not is_fault(error):
                    raise
                cause = describe(error)
        raise TokenError("engine_failed", f"the tokenizer failed on this text: {cause}")
