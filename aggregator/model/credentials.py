"""Keep keys and passwords out of a run. Nothing that a model reads or writes is touched, so no count changes."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from shards.text import ANY, BAD_JSON, dumps, loads

_NAMES = (
    r"api[_-]?key|authorization|password|secret|secret[_-]?(?:access[_-]?)?key|credentials?"
    r"|(?:access|auth|authorization|session|bearer|hf)[_-]?token"
)
_KEY = re.compile(rf"(?:^|[_-])(?:{_NAMES}|headers|authentication|extra_query)$", re.I)
# The fields of a body that may reach the prompt. A tool's parameter or a message may well be named `api_key`.
PROMPT_FIELDS = frozenset(
    {"messages", "prompt", "input", "system", "instructions", "contents", "text", "documents", "functions", "tools"}
    | {"chat_template", "chat_template_kwargs", "response_format", "format", "output_config", "tool_choice"}
    | {"input_ids", "token_ids", "stop"}
)
_IN_URL = r"(?<=://)[^/\s\"'\\]+(?=@)|(?<=://)[^/\s:@]+:(?!\d*$)[^/\s@]+$"  # the second is for a URL that was cut short
_IN_LINK = re.compile(rf"{_IN_URL}|(?<=[?&])[\w-]*(?:key|token|secret|sig|signature|password)=[^&\s\"'\\]+", re.I)
# Clients quote a refused header's value and the URL's query in their errors, and servers quote a wrong key.
_IN_ERROR = re.compile(
    rf"{_IN_URL}|(?<=\S\?)[\w%.-]+=[^\s'\")\\]+|(?<=header value).*|(?<=bearer )[\w.~+/=-]{{6,}}|\bsk-[\w*-]{{6,}}"
    rf"|(?:{_NAMES})\\?['\"]?\s*[:=]\s*\\?['\"]?(?:bearer |basic )?(?P<value>[\w.~+/=-]{{6,}})",
    re.I,
)
_ERROR_LINE = re.compile(rb'^.*(?:"error": ?[{"]|^error:).*$', re.M)
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def _starred(match: re.Match[str]) -> str:
    """The length stays, so that the sizes of a reply's reads do."""
    kept = match.start("value") - match.start() if match.lastgroup else 0
    return match[0][:kept] + "*" * (len(match[0]) - kept)


def from_error(text: str, known: Iterable[str] = ()) -> str:
    for secret in known:
        text = text.replace(secret, "*" * len(secret))
    return _IN_ERROR.sub(_starred, text)


def from_tag(name: str, value: str) -> str:
    return "***" if _KEY.search(name) else _IN_LINK.sub(_starred, value) if "://" in value else value


def _texts(value: Any) -> list[str]:
    """Return those that a reply may repeat. A placeholder such as "EMPTY" may be a word of the model's own."""
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)]
    words = value.split()[-1:] if isinstance(value, str) else []
    return [word for word in words if len(word) >= 8 and word.isascii() and re.search(r"\d|^sk-|secret", word, re.I)]


def _cleaned(value: Any, removed: list[str]) -> Any:
    if isinstance(value, list):
        return [_cleaned(item, removed) for item in value]
    if isinstance(value, dict):
        removed += _texts([item for key, item in value.items() if _KEY.search(key)])
        return {key: _cleaned(item, removed) for key, item in value.items() if not _KEY.search(key)}
    if isinstance(value, str) and "://" in value:
        removed += _texts([found.rpartition("=")[2] for found in _IN_LINK.findall(value)])
        return _IN_LINK.sub(_starred, value)
    return value


def _field(name: str, value: Any, removed: list[str]) -> Any:
    if name == "extra_body" and isinstance(value, dict):
        return _fields(value, removed)
    if name == "tools" and isinstance(value, list):
        return [_cleaned(it, removed) if isinstance(it, dict) and "mcp" in str(it.get("type")) else it for it in value]
    return value if name in PROMPT_FIELDS else _cleaned(value, removed)


def _fields(body: dict[str, Any], removed: list[str]) -> dict[str, Any]:
    removed += _texts([value for name, value in body.items() if _KEY.search(name)])
    return {name: _field(name, value, removed) for name, value in body.items() if not _KEY.search(name)}


_SUSPECT = re.compile(rf"{_NAMES}|headers|authentication|extra_query|:\\?/|\\u00".encode(), re.I)


def from_body(body: bytes) -> tuple[bytes, list[str]]:
    """Return a request's JSON without its credentials, and those of them that a reply may repeat."""
    removed: list[str] = []
    try:
        fields = _FIELDS.decode(body)
        others = dumps({name: raw for name, raw in fields.items() if name not in PROMPT_FIELDS})
        if not (_SUSPECT.search(others) or b"mcp" in bytes(fields.get("tools", b""))):
            return body, removed
    except BAD_JSON:
        pass
    try:
        whole = loads(body, ANY)
        cleaned = _fields(whole, removed) if isinstance(whole, dict) else whole
        kept = body if cleaned == whole else dumps(cleaned)
        # The model may repeat one that is in its prompt too, and to star that out would change a count.
        return kept, [secret for secret in removed if secret.encode() not in kept]
    except BAD_JSON:  # it will not be counted
        return _in_bytes(body, []), removed


def _in_bytes(data: bytes, known: Iterable[str]) -> bytes:
    return from_error(data.decode("latin-1"), known).encode("latin-1")


def from_reads(reads: list[Any], known: list[str], refused: bool) -> list[Any]:
    """Star out what a server has echoed. `refused` says that the whole reply is an error."""
    if not (known or refused or any(type(read) is bytes and b"error" in read for read in reads[-2:])):
        return reads
    data = b"".join([read for read in reads if type(read) is bytes])
    for secret in known:
        data = data.replace(secret.encode(), b"*" * len(secret))
    data = _in_bytes(data, []) if refused else _ERROR_LINE.sub(lambda line: _in_bytes(line[0], []), data)
    at = 0
    return [data[at : (at := at + len(read))] if type(read) is bytes else read for read in reads]
