"""Tokenizer folders made for one test, and counters shared among tests."""

import functools
import json
from pathlib import Path
from unittest import mock

from shards.engines import backends, reference
from shards.options import CountOptions, filled
from shards.tokenizers.binding import bind
from shards.tokenizers.loading import AS_PUBLISHED
from tests.models import model
from tokenlane import TokenCounter, TokenError

BACKENDS = ("native", "fastokens", "basetenkenizer", "reference")
HI = [{"role": "user", "content": "Hi"}]


def variant(folder, spec=None, config=None, files=None):
    """Write the tiny tokenizer with some keys of its two files replaced, and other files beside them."""
    folder.mkdir(exist_ok=True)
    for name, changes in (("tokenizer.json", spec), ("tokenizer_config.json", config)):
        (folder / name).write_text(json.dumps(original(name) | (changes or {})))
    for name, text in (files or {}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def bound(name, loading=AS_PUBLISHED, **options):
    return bind(str(name), filled(CountOptions, options), loading)


def original(name="tokenizer.json"):
    return json.loads((Path(model("tiny")) / name).read_text())


@functools.lru_cache(3)  # a large vocabulary takes most of a gigabyte
def counter(name, **options):
    return TokenCounter(model(name), **options)


class Loads:
    """Makes real counters of one model. They share its binding and engines, which take seconds to load."""

    def __init__(self, name):
        self.name = name
        self._bindings = {}
        self._load_reference = functools.cache(reference.load)
        self._backend = functools.cache(backends.Backend)

    def _bind(self, name, options, loading=AS_PUBLISHED):
        key = options["loader"], options["trust_remote_code"], loading
        if key not in self._bindings:
            binding = bind(name, options, loading)
            if binding.family == "kimi":  # it has one vocabulary, however it is loaded
                binding.vocabulary = next(iter(self._bindings.values()), binding).vocabulary
            self._bindings[key] = binding
        return self._bindings[key]

    def counter(self, backend, **options):
        with (
            mock.patch.object(backends, "Backend", self._backend),
            mock.patch.object(reference, "load", self._load_reference),
            mock.patch("shards.counter.bind", self._bind),
        ):
            loaded = TokenCounter(model(self.name), backend=backend, date="2026-12-25", **options)
            assert loaded._backend.reference  # loaded now, while it can be shared
        return loaded


def rendered(loaded, body):
    return "".join(text for text, _ in loaded._prompts(body)[0].segments)


def outcomes(loaded, inputs):
    """Return each input's count, or its error's code."""
    return [result.code if isinstance(result, TokenError) else result for result in loaded.count(inputs)]
