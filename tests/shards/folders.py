"""Tokenizer folders made for one test, and counters shared among tests."""

import functools
import json
from pathlib import Path

from shards import TokenCounter, TokenError
from tests.models import model

BACKENDS = ("fastokens", "basetenkenizer", "reference")
NINE = ("smollm2", "qwen3", "deepseek-v3", "llama-3.1", "gpt-oss", "gemma-3", "llama-2", "kimi-k2", "kimi-k3")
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


def original(name="tokenizer.json"):
    return json.loads((Path(model("tiny")) / name).read_text())


@functools.lru_cache(3)  # a large vocabulary takes most of a gigabyte
def counter(name, **options):
    return TokenCounter(model(name), **options)


def rendered(loaded, body):
    return "".join(text for text, _ in loaded._renderer.render(body))


def outcomes(loaded, inputs):
    """Return each input's count, or its error's code."""
    return [result.code if isinstance(result, TokenError) else result for result in loaded.count(inputs)]
