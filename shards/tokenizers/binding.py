"""Turn a tokenizer's name into everything that decides a count, and a digest of it."""

import hashlib
import os
from pathlib import Path

import msgspec

from shards.disk_cache import fingerprint, remembered_value
from shards.errors import BadTokenizer, describe
from shards.options import CountOptions, read_text
from shards.tokenizers import files
from shards.tokenizers.contents import Contents
from shards.tokenizers.folder import Folder
from shards.tokenizers.formats import table
from shards.tokenizers.loading import AS_PUBLISHED, Loading
from shards.tokenizers.vocabulary import Ranks


class Binding(Contents, kw_only=True):
    name: str
    location: str  # loads the same tokenizer from any working directory
    revision: str | None = None  # the Hub commit

    def digest(self) -> str:
        vocabulary = self.vocabulary
        rest = [self.templates, self.variables, self.sources]
        if self.settings:  # stored runs hold the digests of families that have none
            rest.append(self.settings)

        def make() -> str:
            whole = msgspec.json.encode([self.family, vocabulary.identity(), *rest], order="sorted")
            return hashlib.sha256(whole).hexdigest()

        return str(remembered_value("digest", fingerprint(self.family, vocabulary.fingerprint, rest), make))


def bind(name: str, options: CountOptions, loading: Loading = AS_PUBLISHED) -> Binding:
    path = Path(name).expanduser().absolute()
    location = name
    revision = None
    if not name:
        raise BadTokenizer("the tokenizer's name is empty; give a Hub id, a folder or a tokenizer.json")
    if os.path.exists(path):
        folder = Folder(path if path.is_dir() else path.parent)
        contents = files.load(name, path, folder, options, loading)
        location = str(path)
    elif name.startswith((".", "/", "~")) or name.endswith(".json") or _names_a_file(name):
        raise BadTokenizer(f"cannot load tokenizer {name!r}: no such folder or file; check the path, or give a Hub id")
    elif encoding := _encoding(name):
        contents = Contents(family="tiktoken", vocabulary=encoding)
    else:
        contents, revision = _from_hub(name, options, loading)
    binding = Binding(name=name, location=location, revision=revision, **msgspec.structs.asdict(contents))
    if file := options["chat_template"]:
        template = read_text(file, "the chat template")
        if not template.strip():
            raise BadTokenizer(f"the chat template {file} is empty; give a file of Jinja")
        binding.templates = {"default": template}
        if binding.renders_in_python:  # such code would ignore the template
            binding.renders_in_python = False
            binding.code = None
    return binding


def _names_a_file(name: str) -> bool:
    """Tell a mistyped path from a Hub id, which may end in .gguf too."""
    path = Path(name)
    return path.parent.is_dir() and bool(table.find([path.name]))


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


def _from_hub(name: str, options: CountOptions, loading: Loading) -> tuple[Contents, str]:
    """Return the contents and the commit. Only the vocabulary that will be loaded is downloaded."""
    from shards.tokenizers import hub, hub_gguf

    repository, wanted = hub_gguf.split_name(name)
    path = hub.fetch(repository, options["revision"], options["loader"] == "transformers")
    commit = path.name
    listing = hub.listing(repository, path)
    folder = Folder(path, listing)
    chosen = files.choose(folder, options, loading)
    needs_all = folder.has_code or (loading.auto_tokenizer and not chosen)
    absent = [chosen] if chosen and not (path / chosen).exists() else []
    if wanted or (chosen or "").endswith(".gguf"):
        path = hub_gguf.fetch(repository, commit, listing, wanted)
    elif needs_all or absent:
        hub.fetch(repository, commit, needs_all, absent)
    return files.load(name, path, folder, options, loading), commit
