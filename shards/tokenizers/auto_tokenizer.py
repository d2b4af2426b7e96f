"""All use of transformers: `--loader transformers`, a server's way of loading, and a model's own code."""

import os
from pathlib import Path
from typing import Any

import msgspec

from shards.errors import BadTokenizer, MissingPackage, describe
from shards.tokenizers.contents import Contents
from shards.tokenizers.folder import Folder
from shards.tokenizers.formats import tokenizer_json
from shards.tokenizers.vocabulary import Pipeline, Wrapper


def load(folder: Folder, trust: bool, file: Path | None = None, class_name: str | None = None) -> Any:
    """Return the transformers tokenizer of a folder, or of a `file` that stands alone.

    `trust` lets the model's own code run. `class_name` overrules AutoTokenizer's choice; the result is None if the
    library has no such class.
    """
    # Without this, the import advises installing PyTorch, which counting does not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        import transformers
    except ImportError:
        raise MissingPackage("this needs transformers: install Tokenlane with its 'transformers' extra") from None
    path = str(file or folder.path)
    try:
        if file:
            return transformers.PreTrainedTokenizerFast(tokenizer_file=path)
        if class_name:
            kind = getattr(transformers, class_name, None)
            return kind and kind.from_pretrained(path, trust_remote_code=False)
        # Otherwise the result for a Mistral folder would depend on whether mistral-common is installed.
        return transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trust, mistral_format=False)
    except Exception as error:
        if folder.has_code and not trust:
            raise BadTokenizer(f"{path} needs its own code to load; pass --trust-remote-code if you trust it") from None
        raise BadTokenizer(f"transformers cannot load {path} ({describe(error)}); check its files") from None


def overrides(tokenizer: Any, *methods: str) -> bool:
    """Tell whether the model's own code, not the library's, defines one of these methods."""
    defined = (getattr(type(tokenizer), name, None) for name in methods)
    return any(method and not method.__module__.startswith("transformers.") for method in defined)


def contents(tokenizer: Any) -> Contents:
    """Return the vocabulary of a transformers tokenizer, with the tokenizer itself as its `code`."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or overrides(tokenizer, "encode", "_encode_plus", "__call__"):
        found = Contents(family="wrapper", vocabulary=Wrapper(tokenizer))
        found.leading, found.trailing = _framing(tokenizer)
    else:
        spec = msgspec.json.decode(backend.to_str())
        found = Contents(family="tokenizer.json", vocabulary=Pipeline(spec))
        found.leading, found.trailing = tokenizer_json.framing(spec["post_processor"])
    found.variables = {key: value for key, value in tokenizer.special_tokens_map.items() if isinstance(value, str)}
    found.code = tokenizer
    return found


def _framing(tokenizer: Any) -> tuple[int, int]:
    """Return how many tokens a wrapper's `encode` puts before a text, and how many after it."""
    # transformers puts None where a wrapper has no CLS or SEP token.
    around = [each for each in tokenizer.encode("") if each is not None]
    ids = [each for each in tokenizer.encode("a") if each is not None] if around else []
    leading = max(size for size in range(len(around) + 1) if around[:size] == ids[:size])
    return leading, len(around) - leading
