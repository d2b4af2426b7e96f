"""All use of transformers: `--loader transformers`, a server's way of loading, and a model's own code."""

import os
from pathlib import Path
from typing import Any

import msgspec

from shards.errors import BadTokenizer, MissingPackage, describe
from shards.tokenizers.contents import Contents
from shards.tokenizers.formats import tokenizer_json
from shards.tokenizers.vocabulary import Pipeline, Wrapper


def _library() -> Any:
    # Without this, the import advises installing PyTorch, which counting does not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        import transformers
    except ImportError:
        raise MissingPackage("this needs transformers: install Tokenlane with its 'transformers' extra") from None
    return transformers


def load(path: Path, has_code: bool, trust_remote_code: bool) -> Any:
    """Return the transformers tokenizer of a folder, or of a file that stands alone."""
    library = _library()
    try:
        if path.is_file():
            return library.PreTrainedTokenizerFast(tokenizer_file=str(path))
        # Otherwise the result for a Mistral folder would depend on whether mistral-common is installed.
        options = {"trust_remote_code": trust_remote_code, "mistral_format": False}
        return library.AutoTokenizer.from_pretrained(str(path), **options)
    except Exception as error:
        if has_code and not trust_remote_code:
            raise BadTokenizer(f"{path} needs its own code to load; pass --trust-remote-code if you trust it") from None
        raise _cannot_load(path, error) from None


def load_as(class_name: str, path: Path) -> Any:
    """Return a folder's tokenizer as one of the library's classes, or None if it has no such class."""
    kind = getattr(_library(), class_name, None)
    try:
        return kind and kind.from_pretrained(str(path), trust_remote_code=False)
    except Exception as error:
        raise _cannot_load(path, error) from None


def _cannot_load(path: Path, error: Exception) -> BadTokenizer:
    return BadTokenizer(f"transformers cannot load {path} ({describe(error)}); check its files")


def overrides(tokenizer: Any, *methods: str) -> bool:
    """Tell whether the model's own code, not the library's, defines one of these methods."""
    defined = (getattr(type(tokenizer), name, None) for name in methods)
    return any(method and not method.__module__.startswith("transformers.") for method in defined)


def contents(tokenizer: Any) -> Contents:
    """Return the vocabulary of a transformers tokenizer, with the tokenizer itself as its `code`."""
    variables = {key: value for key, value in tokenizer.special_tokens_map.items() if isinstance(value, str)}
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or overrides(tokenizer, "encode", "_encode_plus", "__call__"):
        found = Contents(family="wrapper", vocabulary=Wrapper(tokenizer))
        found.leading, found.trailing = _framing(tokenizer)
    else:
        spec = msgspec.json.decode(backend.to_str())
        found = Contents(family="tokenizer.json", vocabulary=Pipeline(spec, [], []))
        found.leading, found.trailing = tokenizer_json.framing(spec["post_processor"])
    found.variables = variables
    found.code = tokenizer
    return found


def _framing(tokenizer: Any) -> tuple[int, int]:
    """Return how many tokens a wrapper's `encode` puts before a text, and how many after it."""
    # transformers puts None where a wrapper has no CLS or SEP token.
    around = [each for each in tokenizer.encode("") if each is not None]
    ids = [each for each in tokenizer.encode("a") if each is not None] if around else []
    leading = max(size for size in range(len(around) + 1) if around[:size] == ids[:size])
    return leading, len(around) - leading
