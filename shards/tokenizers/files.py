"""Load a folder or a file: choose the vocabulary, and who reads it."""

from pathlib import Path

from shards.errors import MALFORMED, BadTokenizer, SetupError, describe
from shards.options import CountOptions
from shards.tokenizers import auto_tokenizer, served
from shards.tokenizers.contents import Contents
from shards.tokenizers.folder import Folder
from shards.tokenizers.formats import gguf, kimi, table
from shards.tokenizers.loading import Loading

# Naming one of these is naming its folder, as far as transformers goes.
_STANDARD_NAMES = (table.PIPELINE, kimi.FILE, "tokenizer.model")


def choose(folder: Folder, options: CountOptions, loading: Loading) -> str | None:
    """Return the name of the folder's vocabulary file."""
    if kimi.is_kimi(folder):
        return kimi.FILE
    mistral_file = table.find(folder.names, table.MISTRAL)
    if mistral_file and served.prefers_mistral(folder, loading):
        return mistral_file
    if folder.has_code:  # which may read a `tokenizer.model` in any way that it likes
        return table.PIPELINE if table.PIPELINE in folder.names else None
    if options["loader"] == "transformers" and folder.config:
        return table.find(name for name in folder.names if not name.endswith(".gguf"))
    return table.find(folder.names)


def load(name: str, path: Path, folder: Folder, options: CountOptions, loading: Loading) -> Contents:
    try:
        contents = _read(name, path, folder, options, loading)
        if contents.family == "gguf":
            contents.doubt = served.GGUF_DOUBT if loading.auto_tokenizer else None
            return contents
        contents.templates = folder.templates
        contents.architecture = folder.architecture
        contents.model_type = folder.model_type
        if loading.auto_tokenizer and folder.model is None:
            contents.doubt = f"{folder.path}/config.json is damaged, and the server chooses its tokenizer by that file"
        _add_code(contents, folder, options["trust_remote_code"])
        return contents
    except SetupError:
        raise
    except OSError as error:
        raise BadTokenizer(f"cannot read {error.filename or path}: {error.strerror}") from None
    except MALFORMED as error:
        raise BadTokenizer(
            f"{path} is not a tokenizer, or its config is damaged ({describe(error)}); "
            "give the model's folder or its tokenizer.json"
        ) from None


def _read(name: str, path: Path, folder: Folder, options: CountOptions, loading: Loading) -> Contents:
    file = path  # stays the folder if that has no vocabulary of a known format
    if path.is_dir():
        file = path / (choose(folder, options, loading) or "")
        if file.suffix == ".gguf":
            file = gguf.choose(folder)
    if file.name in (table.PIPELINE, kimi.FILE) and kimi.is_kimi(folder):
        # AutoTokenizer runs the wrapper whose cuts are made here, so both loaders are one.
        return kimi.load(folder)
    trust = options["trust_remote_code"]
    standard = path.is_dir() or path.name in _STANDARD_NAMES
    found = table.identify(file) if file.is_file() else None
    by_choice = options["loader"] == "transformers" and _transformers_reads(found, standard, folder)
    if found and not by_choice:
        contents = found.load(file, folder)
        return served.adjust(contents, folder, loading, trust) if loading.auto_tokenizer and standard else contents
    if by_choice or (trust and folder.sources) or (loading.auto_tokenizer and folder.config):
        return auto_tokenizer.contents(auto_tokenizer.load(folder, trust, None if standard else file))
    way = "--trust-remote-code to run its own code" if folder.sources else "--loader transformers for other formats"
    others = "Kimi tiktoken.model" if folder.has_code else "tekken.json, tokenizer.model or GGUF file"
    raise BadTokenizer(f"{name} has no tokenizer.json and no {others}; check the name, or pass {way}")


def _transformers_reads(found: table.VocabularyFormat | None, standard: bool, folder: Folder) -> bool:
    """It needs a config to know what any other file than a tokenizer.json is."""
    if found is None or found.pattern == table.PIPELINE:
        return True
    return standard and found.load is not gguf.load and bool(folder.config or folder.model)


def _add_code(contents: Contents, folder: Folder, trust: bool) -> None:
    """Keep the model's code if it renders chats. Code that fails to load costs only the chats that need it."""
    renders = any("def apply_chat_template" in code for code in folder.sources.values())
    contents.renders_in_python = not contents.templates if contents.family == "kimi" else renders
    tokenizer = contents.code
    contents.code = None
    if not (trust and folder.sources):
        return
    contents.sources = folder.sources
    try:
        tokenizer = auto_tokenizer.load(folder, trust) if tokenizer is None else tokenizer
    except SetupError as error:
        contents.code_error = str(error)
        return
    if auto_tokenizer.overrides(tokenizer, "apply_chat_template"):
        contents.code = tokenizer
