"""The options that decide how a tokenizer counts, and where any option's value comes from.

An option is one line of a TypedDict. Its name is the keyword and the config file's key, and gives the flag
(`--no-cache`) and the variable (`TOKENLANE_NO_CACHE`). Its `Option` has the rest.
"""

import datetime
import difflib
import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, TypeVar, cast, get_args, get_origin, get_type_hints

import msgspec

from shards.errors import BadFile, BadOption, SetupError
from shards.text import Json

T = TypeVar("T")
StrPath = str | os.PathLike[str]
_SERVERS = Literal["none", "vllm", "sglang", "llama.cpp"]
SERVERS: tuple[str, ...] = get_args(_SERVERS)


class Option(msgspec.Struct, frozen=True):
    default: Any
    metavar: str | None  # None for a flag that takes no value
    help: str
    parsed: Any = None  # the type that every value becomes, if that is narrower than the keyword's
    repeats: bool = False
    short: str | None = None


class CountOptions(TypedDict, total=False):
    backend: Annotated[
        Literal["auto", "native", "fastokens", "basetenkenizer", "reference"],
        Option("auto", "NAME", "auto (default), native, fastokens, basetenkenizer or reference."),
    ]
    server: Annotated[
        _SERVERS | None,
        Option("none", "NAME", "Count prompts as vllm, sglang or llama.cpp does. Default: none.", _SERVERS),
    ]
    loader: Annotated[
        Literal["file", "transformers"],
        Option("file", "NAME", "file (default), or transformers to count as AutoTokenizer does."),
    ]
    special_tokens: Annotated[
        Literal["recognize", "literal"],
        Option("recognize", "POLICY", "recognize (default), or literal to count their names as ordinary text."),
    ]
    trust_remote_code: Annotated[bool, Option(False, None, "Let the model's own code run.")]
    revision: Annotated[str | None, Option(None, "REVISION", "The Hub branch, tag or commit.")]
    chat_template: Annotated[StrPath | None, Option(None, "FILE", "A Jinja template in place of the model's.", str)]
    date: Annotated[
        datetime.date | str | None,
        Option(None, "YYYY-MM-DD", "What a template takes as today. Default: the run's first day.", datetime.date),
    ]
    no_cache: Annotated[bool, Option(False, None, "Turn off Tokenlane's own cache of counted text.")]


@functools.cache
def table(kind: Any) -> dict[str, Option]:
    """Return a TypedDict's options by name, each with its `parsed` type."""
    found = {}
    for name, hint in get_type_hints(kind, include_extras=True).items():
        keyword, option = get_args(hint)
        found[name] = msgspec.structs.replace(option, parsed=option.parsed or keyword)
    return found


def filled(kind: type[T], values: Mapping[str, Any]) -> T:
    """Return every option of `kind`, and no other, with its default where `values` lacks it."""
    return cast(T, {name: values.get(name, option.default) for name, option in table(cast(type, kind)).items()})


def today(options: CountOptions) -> datetime.date:
    return datetime.date.fromisoformat(str(options["date"] or datetime.date.today()))


def unknown(kind: str, name: str, known: Iterable[str]) -> SetupError:
    """Return the error for a mistyped name."""
    names = sorted(known)
    close = difflib.get_close_matches(name, names, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return BadOption(f"unknown {kind} {name!r}{hint}; known: {', '.join(names) or 'none'}")


def read_text(path: StrPath, what: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadFile(f"cannot read {what} {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadFile(f"{what} {path} is not UTF-8 text; save it as UTF-8") from None


def read_object(path: StrPath, what: str, values: Any = Any) -> Json:
    try:
        return msgspec.json.decode(read_text(path, what), type=dict[str, values])
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadFile(f"{what} {path} is not a whole JSON object ({error}); repair or replace it") from None


def chosen(kind: type, given: Mapping[str, Any], config: StrPath | None = None) -> Json:
    """Return the options that the user set: `given` beats `TOKENLANE_*`, which beats the config file."""
    environment = {name: os.environ.get(f"TOKENLANE_{name.upper()}") or None for name in table(kind)}
    layers = [
        (f" in {config}", read_object(config, "the config file") if config else {}),
        (" in the environment", environment),
        ("", given),
    ]
    found: dict[str, tuple[str, Any]] = {}
    for where, layer in layers:
        for name, value in layer.items():
            if name not in table(kind):
                raise unknown(f"option{where}", name, table(kind))
            if value is not None:
                found[name] = where, value
    return {name: parse(kind, name, value, where) for name, (where, value) in found.items()}


def parse(kind: type, name: str, value: Any, where: str = "") -> Any:
    parsed = table(kind)[name].parsed
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if get_origin(parsed) is tuple and isinstance(value, str):
        value = value.split(",")
    if get_origin(parsed) is Literal and value not in get_args(parsed):
        raise unknown(f"{name}{where}", str(value), get_args(parsed))
    try:
        return msgspec.convert(value, parsed, strict=False)
    except msgspec.ValidationError as error:
        raise BadOption(f"bad value {value!r} for {name}{where}: {error}") from None
