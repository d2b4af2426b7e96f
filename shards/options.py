"""The options that choose a tokenizer and how it counts, and where an option's value comes from."""

from __future__ import annotations

import datetime
import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from shards.errors import SetupError

S = TypeVar("S", bound=msgspec.Struct)


class CountOptions(msgspec.Struct, frozen=True, kw_only=True):
    backend: Literal["auto", "fastokens", "basetenkenizer", "reference"] = "auto"
    loader: Literal["file", "transformers"] = "file"
    special_tokens: Literal["recognize", "literal"] = "recognize"
    trust_remote_code: bool = False
    revision: str | None = None
    no_cache: bool = False
    chat_template: str | None = None  # a file's path
    date: datetime.date | None = None  # what a template takes as today


def unknown(kind: str, name: str, known: Iterable[str]) -> SetupError:
    """Return the error for a mistyped name."""
    names = sorted(known)
    close = difflib.get_close_matches(name, names, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return SetupError(f"unknown {kind} {name!r}{hint}; known: {', '.join(names) or 'none'}")


def read_text(path: str | os.PathLike[str], what: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {what} {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{what} {path} is not UTF-8 text; save it as UTF-8") from None


def read_object(path: str | os.PathLike[str], what: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(read_text(path, what), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise SetupError(f"{what} {path} is not a whole JSON object ({error}); repair or replace it") from None


def chosen(
    kind: type[msgspec.Struct], given: Mapping[str, Any], config: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Return the options that the user set: `given` beats `TOKENLANE_*`, which beats the config file."""
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    environment = {name: os.environ.get(f"TOKENLANE_{name.upper()}") or None for name in types}
    layers = [
        (f" in {config}", read_object(config, "the config file") if config else {}),
        (" in the environment", environment),
        ("", given),
    ]
    found: dict[str, tuple[str, Any]] = {}
    for where, layer in layers:
        for name, value in layer.items():
            if name not in types:
                raise unknown(f"option{where}", name, types)
            if value is not None:
                found[name] = where, value
    return {name: _convert(name, types[name], where, value) for name, (where, value) in found.items()}


def _convert(name: str, kind: Any, where: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if get_origin(kind) is tuple and isinstance(value, str):
        value = value.split(",")
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise unknown(f"{name}{where}", str(value), get_args(kind))
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"bad value {value!r} for {name}{where}: {error}") from None


def narrow(options: msgspec.Struct, kind: type[S]) -> S:
    """Return the part of `options` that `kind` has."""
    return kind(**{name: getattr(options, name) for name in kind.__struct_fields__})
