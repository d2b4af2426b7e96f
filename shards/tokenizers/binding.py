"""Turn a tokenizer's name into everything that decides a count, and a digest of it."""

import codecs
import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from shards.errors import BadTokenizer, SetupError, describe
from shards.options import CountOptions, read_object, read_text
from shards.tokenizers import auto_tokenizer, kimi
from shards.tokenizers.loading import AS_PUBLISHED, Loading
from shards.tokenizers.vocabulary import Pipeline, Ranks, Vocabulary


class Binding(msgspec.Struct, kw_only=True):
    name: str
    family: str  # tokenizer.json, kimi, tiktoken or wrapper
    vocabulary: Vocabulary
    location: str  # loads the same tokenizer from any working directory
    revision: str | None = None  # the Hub commit
    templates: dict[str, str] = {}
    variables: dict[str, str] = {}  # bos_token and the like, for templates
    named: list[str] = []  # Kimi's named special tokens, at which a rendered chat is split
    renders_in_python: bool = False
    code: Any = None  # the model's own tokenizer object, where it renders chats and is trusted
    sources: dict[str, str] = {}  # the model's code, where it runs
    code_error: str | None = None  # why trusted code did not load; only a chat that needs it fails
    architecture: str = ""  # the first of `architectures` in config.json
    model_type: str = ""  # from config.json
    leading: int = 0  # how many tokens `add_special_tokens` puts before a text, such as a BOS
    trailing: int = 0  # and after it
    mistral_file: str | None = None  # the file that mistral-common renders chats with, where it does
    doubt: str | None = None  # why the server may have loaded another tokenizer than this

    def digest(self) -> str:
        parts = [self.family, self.vocabulary.identity(), self.templates, self.variables, self.sources]
        return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()


def bind(name: str, options: CountOptions, loading: Loading = AS_PUBLISHED) -> Binding:
    path = Path(name).expanduser()
    if not name:
        raise BadTokenizer("the tokenizer's name is empty; give a Hub id, a folder or a tokenizer.json")
    if os.path.exists(path):
        binding = _from_files(name, path.absolute(), options)
    elif name.startswith((".", "/", "~")) or name.endswith(".json"):
        raise BadTokenizer(f"cannot load tokenizer {name!r}: no such folder or file; check the path, or give a Hub id")
    elif encoding := _encoding(name):
        binding = Binding(name=name, family="tiktoken", vocabulary=encoding, location=name)
    else:
        binding = _from_hub(name, options)
    if options["chat_template"]:
        binding.templates = {"default": read_text(options["chat_template"], "the chat template")}
        if not binding.templates["default"].strip():
            raise BadTokenizer(f"the chat template {options['chat_template']} is empty; give a file of Jinja")
        if binding.renders_in_python:  # such code would ignore the template
            binding.renders_in_python, binding.code = False, None
    return binding


def _encoding(name: str) -> Ranks | None:
    import tiktoken

    # gpt2 is a Hub id too, with the same tokens.
    if "/" in name or name == "gpt2" or name not in tiktoken.list_encoding_names():
        return None
    try:
        encoding = tiktoken.get_encoding(name)
    except Exception as error:
        raise BadTokenizer(
            f"tiktoken cannot download {name} ({describe(error)[:120]}); check the network, or set TIKTOKEN_CACHE_DIR"
        ) from None
    return Ranks(encoding._mergeable_ranks, encoding._pat_str, encoding._special_tokens)


def _from_hub(name: str, options: CountOptions) -> Binding:
    from shards.tokenizers import hub

    folder = hub.fetch(name, options["revision"], options["loader"] == "transformers")
    if "auto_map" in _config(folder):
        folder = hub.fetch(name, folder.name, True)
    return msgspec.structs.replace(_from_files(name, folder, options), location=name, revision=folder.name)


def _config(folder: Path) -> dict[str, Any]:
    config, legacy = (
        read_object(path, "the tokenizer's config") if path.exists() else {}
        for path in (folder / "tokenizer_config.json", folder / "special_tokens_map.json")
    )
    # As in transformers, the older file counts only for a config from before `added_tokens_decoder`.
    return config if "added_tokens_decoder" in config else config | legacy


def _from_files(name: str, path: Path, options: CountOptions) -> Binding:
    folder = path if path.is_dir() else path.parent
    config = _config(folder)
    try:
        return _assemble(name, path, folder, config, options)
    except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
        if isinstance(error, SetupError):
            raise
        raise BadTokenizer(
            f"{path} is not a tokenizer, or its config is damaged ({describe(error)}); "
            "give the model's folder or its tokenizer.json"
        ) from None


def _assemble(name: str, path: Path, folder: Path, config: dict[str, Any], options: CountOptions) -> Binding:
    file = folder / "tokenizer.json" if path.is_dir() else path
    declared = dict(sorted((int(key), token) for key, token in (config.get("added_tokens_decoder") or {}).items()))
    variables, special = _special_tokens(config)
    templates = _templates(folder, config)
    sources = {p.name: read_text(p, "model code") for p in sorted(folder.glob("*.py"))} if "auto_map" in config else {}
    trusted = options["trust_remote_code"] and bool(sources)
    source = folder if file.name in ("tokenizer.json", "tiktoken.model") else file
    tokenizer, family, named = None, "tokenizer.json", []
    vocabulary: Vocabulary
    if source == folder and kimi.is_kimi(folder, config):
        # AutoTokenizer runs the wrapper whose cuts are made here, so both loaders are one.
        names = {index: token["content"] for index, token in declared.items()}
        family, vocabulary, named = "kimi", kimi.load(folder, names), list(names.values())
        in_python = not templates
    else:
        if options["loader"] == "transformers" or (trusted and not file.exists()):
            tokenizer = auto_tokenizer.load(source, "auto_map" in config, options["trust_remote_code"])
            vocabulary = auto_tokenizer.vocabulary(tokenizer)
            family = "tokenizer.json" if isinstance(vocabulary, Pipeline) else "wrapper"
            variables = {key: value for key, value in tokenizer.special_tokens_map.items() if isinstance(value, str)}
        elif file.exists():
            vocabulary = Pipeline(_spec(file), list(declared.values()), special)
        else:
            way = "--trust-remote-code to run its own code" if sources else "--loader transformers for other formats"
            raise BadTokenizer(
                f"{name} has no tokenizer.json and no Kimi tiktoken.model; check the name, or pass {way}"
            )
        in_python = any("def apply_chat_template" in code for code in sources.values())
    if trusted and tokenizer is None:
        tokenizer = auto_tokenizer.load(folder, True, True)
    return Binding(
        name=name,
        family=family,
        vocabulary=vocabulary,
        location=str(path),
        templates=templates,
        variables=variables,
        named=named,
        renders_in_python=in_python,
        code=tokenizer if trusted and auto_tokenizer.overrides(tokenizer, "apply_chat_template") else None,
        sources=sources if trusted else {},
    )


def _spec(file: Path) -> dict[str, Any]:
    """The file may be a model's weights, so its start is checked before all of it is read."""
    with suppress(OSError), file.open("rb") as stream:
        start = stream.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()
        if start.startswith(b"version https://git-lfs"):
            raise BadTokenizer(f"{file} is a Git LFS pointer, not the tokenizer; run git lfs pull")
        if start and not start.startswith(b"{"):
            raise BadTokenizer(
                f"{file} is not a tokenizer.json, which is JSON in UTF-8; give the model's folder or its Hub id"
            )
    return read_object(file, "the tokenizer file")


def _special_tokens(config: dict[str, Any]) -> tuple[dict[str, str], list[str]]:
    """Return the tokens that have a name in templates, and all that the config calls special."""

    def content(token: Any) -> Any:
        return token.get("content") if isinstance(token, dict) else token

    extra = config.get("extra_special_tokens") or {}
    entries = config | extra if isinstance(extra, dict) else config
    variables = {
        key: content(token) for key, token in entries.items() if key.endswith("_token") and type(content(token)) is str
    }
    listed = [*(config.get("additional_special_tokens") or []), *(extra if isinstance(extra, list) else [])]
    return variables, [*variables.values(), *map(content, listed)]


def _templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path, "the chat template") for name, path in files.items()}
    declared = config.get("chat_template")
    if not declared and (folder / "chat_template.json").exists():
        declared = read_object(folder / "chat_template.json", "the chat template")["chat_template"]
    if isinstance(declared, list):
        return {entry["name"]: entry["template"] for entry in declared}
    return {"default": declared} if isinstance(declared, str) else dict(declared or {})
