"""All use of transformers: `--loader transformers`, and a model's own code."""

import json
import os
from pathlib import Path
from typing import Any

from shards.errors import BadTokenizer, MissingPackage, describe
from shards.tokenizers.vocabulary import Pipeline, Wrapper


def load(path: Path, has_code: bool, trust_remote_code: bool) -> Any:
    """Return the transformers tokenizer of a folder, or of a file that stands alone."""
    # Without this, the import advises installing PyTorch, which counting does not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        import transformers
    except ImportError:
        raise MissingPackage("this needs transformers: install Tokenlane with its 'transformers' extra") from None
    library: Any = transformers
    try:
        if path.is_file():
            return library.PreTrainedTokenizerFast(tokenizer_file=str(path))
        return library.AutoTokenizer.from_pretrained(str(path), trust_remote_code=trust_remote_code)
    except Exception as error:
        if has_code and not trust_remote_code:
            raise BadTokenizer(f"{path} needs its own code to load; pass --trust-remote-code if you trust it") from None
        raise BadTokenizer(f"transformers cannot load {path} ({describe(error)}); check its files") from None


def overrides(tokenizer: Any, *methods: str) -> bool:
    """Tell whether the model's own code, not the library's, defines one of these methods."""
    defined = (getattr(type(tokenizer), name, None) for name in methods)
    return any(method and not method.__module__.startswith("transformers.") for method in defined)


def vocabulary(tokenizer: Any) -> Pipeline | Wrapper:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or overrides(tokenizer, "encode", "_encode_plus", "__call__"):
        return Wrapper(tokenizer)
    return Pipeline(json.loads(backend.to_str()), [], [])
