"""The engines that define a right count: tokenizers, tiktoken, or a wrapper's own `encode`.

tiktoken overflows its stack on about a million spaces in a row. Such a text gets the error `engine_failed`.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from shards.engines import Engine
from shards.errors import TokenError
from shards.tokenizers.vocabulary import Pipeline, Ranks, Vocabulary, Wrapper

# An Encoding takes about 100 bytes a token, so only this many are held at once.
_BATCH = 256


class Tokenizers(Engine):
    def __init__(self, vocabulary: Pipeline) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_str(vocabulary.json())

    def encodings(self, texts: list[str], special: bool) -> Iterator[Any]:
        self._tokenizer.encode_special_tokens = not special
        for start in range(0, len(texts), _BATCH):
            yield from self._tokenizer.encode_batch_fast(texts[start : start + _BATCH], add_special_tokens=False)


class Tiktoken(Engine):
    def __init__(self, vocabulary: Ranks) -> None:
        self._encoding = vocabulary.encoding()

    def encoding(self, text: str, special: bool) -> list[int]:
        return self._encoding.encode(text, allowed_special="all") if special else self._encoding.encode_ordinary(text)


class OwnEncode(Engine):
    """Passes only keywords that the wrapper takes: some change their behaviour on any other."""

    def __init__(self, vocabulary: Wrapper) -> None:
        self._encode = vocabulary.tokenizer.encode
        self._controls = vocabulary.controls
        parameters = inspect.signature(self._encode).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self._plain: dict[str, bool] = {}
        self._literal: dict[str, bool] = {}
        if "add_special_tokens" in parameters or (takes_any and self._encode("")):
            self._plain = {"add_special_tokens": False}
        if "allow_special_tokens" in parameters:
            self._literal = {"allow_special_tokens": False}
        elif takes_any or "split_special_tokens" in parameters:
            self._literal = {"split_special_tokens": True}
        if self._encode("", **self._plain):
            raise ValueError("its encode adds tokens to every text, and has no add_special_tokens to stop it")

    def encoding(self, text: str, special: bool) -> Any:
        text.encode()  # a lone surrogate must fail here as it does in other engines
        if special or not any(name in text for name in self._controls):
            return self._encode(text, **self._plain)
        if not self._literal:
            raise TokenError("unsupported", "this wrapper cannot take a special token's text as ordinary text")
        return self._encode(text, **self._plain, **self._literal)


def load(vocabulary: Vocabulary) -> Engine:
    if isinstance(vocabulary, Pipeline):
        return Tokenizers(vocabulary)
    return Tiktoken(vocabulary) if isinstance(vocabulary, Ranks) else OwnEncode(vocabulary)
