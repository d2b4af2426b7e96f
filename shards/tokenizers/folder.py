"""The files beside a vocabulary: the tokenizer's config, the model's config, templates and code."""

import functools
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from shards.errors import BadFile
from shards.options import read_object, read_text
from shards.text import Json


class Folder:
    """Each file is read when it is first needed, so a format that needs none is not stopped by a damaged one."""

    def __init__(self, path: Path, listing: Iterable[str] = ()) -> None:
        """`listing` names the files of a Hub repository, of which `path` holds only a few."""
        self.path = path
        self._listing = listing

    @functools.cached_property
    def names(self) -> list[str]:
        return sorted({*os.listdir(self.path), *self._listing})

    def read(self, name: str, what: str) -> Json:
        """Return the object in a JSON file, which is empty if there is no such file."""
        return read_object(self.path / name, what) if (self.path / name).exists() else {}

    @functools.cached_property
    def config(self) -> Json:
        config = self.read("tokenizer_config.json", "the tokenizer's config")
        legacy = self.read("special_tokens_map.json", "the tokenizer's config")
        # As in transformers, the older file counts only for a config from before `added_tokens_decoder`.
        return config if "added_tokens_decoder" in config else config | legacy

    @functools.cached_property
    def model(self) -> Json | None:
        """The model's config.json: empty if there is none, and None if it is damaged, since texts need none."""
        with suppress(BadFile):
            return self.read("config.json", "the model's config")
        return None

    @property
    def architecture(self) -> str:
        listed = (self.model or {}).get("architectures")
        return str(listed[0]) if listed and isinstance(listed, list) else ""

    @property
    def model_type(self) -> str:
        return str((self.model or {}).get("model_type") or "")

    @property
    def tokenizer_class(self) -> str | None:
        return self.config.get("tokenizer_class")

    @property
    def has_code(self) -> bool:
        return "auto_map" in self.config

    @functools.cached_property
    def sources(self) -> dict[str, str]:
        paths = sorted(self.path.glob("*.py")) if self.has_code else []
        return {path.name: read_text(path, "model code") for path in paths}

    @property
    def declared(self) -> dict[int, Json]:
        """The config's added tokens, by id."""
        tokens = self.config.get("added_tokens_decoder") or {}
        return dict(sorted((int(key), token) for key, token in tokens.items()))

    @property
    def variables(self) -> dict[str, str]:
        """The tokens that have a name in templates."""
        extra = self.config.get("extra_special_tokens")
        entries = self.config | extra if isinstance(extra, dict) else self.config
        tokens = {key: _content(token) for key, token in entries.items() if key.endswith("_token")}
        return {key: token for key, token in tokens.items() if type(token) is str}

    @property
    def special(self) -> list[str]:
        """All the tokens that the config calls special."""
        extra = self.config.get("extra_special_tokens")
        listed = [*(self.config.get("additional_special_tokens") or []), *(extra if isinstance(extra, list) else [])]
        return [*self.variables.values(), *map(_content, listed)]

    @functools.cached_property
    def templates(self) -> dict[str, str]:
        files = {path.stem: path for path in self.path.glob("additional_chat_templates/*.jinja")}
        default = self.path / "chat_template.jinja"
        if default.exists():
            files["default"] = default
        if files:
            return {name: read_text(path, "the chat template") for name, path in files.items()}
        declared = self.config.get("chat_template")
        if not declared and (self.path / "chat_template.json").exists():
            declared = self.read("chat_template.json", "the chat template")["chat_template"]
        if isinstance(declared, list):
            return {entry["name"]: entry["template"] for entry in declared}
        return {"default": declared} if isinstance(declared, str) else dict(declared or {})


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
