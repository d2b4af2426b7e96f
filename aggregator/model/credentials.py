"""Keep keys and passwords out of a run. Nothing that a model reads or writes is touched, so no count changes."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from shards.text import ANY, BAD_JSON, dumps, loads

_NAMES = (
    r"api[ _-]?key|authorization|password|secret|secret[_-]?(?:access[_-]?)?key|credential"
    r"|(?:access|auth|authorization|session|bearer|hf)[ _-]?token"
)
_KEY = re.compile(rf"(?:^|[\W_]|(?-i:(?<=[a-z])(?=[A-Z])))(?:(?:{_NAMES})s?|headers|authentication|extra_query)$", re.I)
# The fields of a body that may reach the prompt. A tool's parameter or a message may well be named `api_key`.
PROMPT_FIELDS = frozenset(
    {"messages", "prompt", "input", "system", "instructions", "contents", "text", "documents", "functions", "tools"}
    | {"chat_template", "chat_template_kwargs", "response_format", "format", "output_config", "tool_choice"}
    | {"input_ids", "token_ids", "stop"}
)
# A tool with one of these is a function, whose definition the model reads.
_OF_FUNCTIONS = {"name", "function", "custom", "functionDeclarations", "function_declarations"}

# No pattern takes a double quote or a backslash, so JSON stays JSON.
_IN_URL = (
    r'(?:(?<=://)|(?<=:\\/\\/))(?:[^/\s"\\]+|[^/\s"\\:@]*:(?!\d+/)[^\s"\\@]{1,512})(?=@)'
    r'|(?<=://)[^/\s"\\:@]+:(?!\d*$)[^/\s"\\@]+$'  # a URL that was cut short
    r"|(?<=[?&])[\w-]*(?:key|token|secret|sig|signature|password|auth)=[^&\s\"'\\]+"
)
_NAMED = (
    rf"(?:{_NAMES})s?(?:\\?['\"]\s*,|\\?['\"]?\s*[:=])\s*(?:b?\\?['\"])?(?:(?:bearer|basic|token|api-?key) )?"
    r"(?P<value>[^\s'\"\\,&{}]{6,})"
)
_IN_LINK, _IN_TAG = re.compile(_IN_URL, re.I), re.compile(f"{_IN_URL}|{_NAMED}", re.I)
# Clients quote a refused header's value and the URL in their errors, and servers quote a wrong key.
_IN_ERROR = re.compile(
    rf"{_IN_URL}|{_NAMED}|(?<=\S\?)[\w%.-]+=[^\s'\")\\]+|(?<=header value).*|(?<=bearer )[\w.~+/=-]{{6,}}"
    r"|\b(?:sk-|gsk_|hf_|xai-|nvapi-|AIza)[\w*-]{6,}|(?<![\w.%/:-])[\w.%-]+:[^\s'\"\\:@/]+(?=@\w)"
    r"|(?:(?<=key: )|(?<=token: )|(?<=provided: ))(?=[\w-]*\d)[\w.~+/=-]{12,}",
    re.I,
)
_NAMES_A_SECRET = re.compile("key|auth|token|secret|password|credential|cookie|sig", re.I)
_LAST_READS = 8  # an error ends its stream, but for such frames as the usage
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_TOOLS = msgspec.json.Decoder(list[dict[str, msgspec.Raw]] | None)


def _starred(match: re.Match[str]) -> str:
    """The length stays, so that the sizes of a reply's reads do."""
    kept = match.start("value") - match.start() if match.lastgroup else 0
    return match[0][:kept] + "*" * (len(match[0]) - kept)


def from_error(text: str, known: Iterable[str] = ()) -> str:
    for secret in known:
        text = text.replace(secret, "*" * len(secret))
    return _IN_ERROR.sub(_starred, text)


def from_tag(name: str, value: str) -> str:
    return "***" if _KEY.search(name) else _IN_TAG.sub(_starred, value) if ":" in value or "=" in value else value


def secrets(name: str, value: Any) -> list[str]:
    """Return what to star out if a reply repeats it. A date, or a word such as "EMPTY", may be the model's own."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else [(name, item) for item in value]
        return [text for key, item in items for text in secrets(key, item)]
    word = "".join(value.split()[-1:]) if isinstance(value, str) else ""
    shape = r"[!-~]{8,}" if _NAMES_A_SECRET.search(name) else r"[\w.~+-]{16,}=*"
    marks = r"[a-z]", r"\d|^sk-|secret"
    return [word] if re.fullmatch(shape, word, re.A) and all(re.search(it, word, re.I) for it in marks) else []


def _cleaned(value: Any, removed: list[str]) -> Any:
    if isinstance(value, list):
        return [_cleaned(item, removed) for item in value]
    if isinstance(value, dict):
        removed += secrets("", {key: item for key, item in value.items() if _KEY.search(key)})
        return {key: _cleaned(item, removed) for key, item in value.items() if not _KEY.search(key)}
    if isinstance(value, str) and "://" in value:
        removed += secrets("key", [found.rpartition("=")[2] for found in _IN_LINK.findall(value)])
        return _IN_LINK.sub(_starred, value)
    return value


def _is_function(tool: dict[str, Any]) -> bool:
    return not _OF_FUNCTIONS.isdisjoint(tool) and "mcp" not in str(tool.get("type"))


def _field(name: str, value: Any, removed: list[str]) -> Any:
    if name == "extra_body" and isinstance(value, dict):
        return _fields(value, removed)
    if name == "tools" and isinstance(value, list):
        return [_cleaned(it, removed) if isinstance(it, dict) and not _is_function(it) else it for it in value]
    return value if name in PROMPT_FIELDS else _cleaned(value, removed)


def _fields(body: dict[str, Any], removed: list[str]) -> dict[str, Any]:
    removed += secrets("", {name: value for name, value in body.items() if _KEY.search(name)})
    return {name: _field(name, value, removed) for name, value in body.items() if not _KEY.search(name)}


_SUSPECT = re.compile(rf"{_NAMES}|headers|authentication|extra_query|:\\?/|\\u00".encode(), re.I)


def from_body(body: bytes) -> tuple[bytes, list[str]]:
    """Return a request's JSON without its credentials, and those of them that a reply may repeat."""
    removed: list[str] = []
    try:
        fields = _FIELDS.decode(body)
        others = dumps({name: raw for name, raw in fields.items() if name not in PROMPT_FIELDS})
        tools = bytes(fields.get("tools", b"null"))
        if not (_SUSPECT.search(others) or b"mcp" in tools or not all(map(_is_function, _TOOLS.decode(tools) or ()))):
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


def _is_error(event: bytes) -> bool:
    """Only an event's own fields count: what the model writes, such as a tool's input, may have an `error` too."""
    try:
        fields = _FIELDS.decode(event.removeprefix(b"data:"))
    except BAD_JSON:
        return event.startswith(b"error:")
    kind = bytes(fields.get("type") or fields.get("object") or b"")
    return kind in (b'"error"', b'"response.failed"') or bytes(fields.get("error", b"null")) != b"null"


def _joined(reads: list[Any]) -> bytes:
    return b"".join([read for read in reads if type(read) is bytes])


def from_reads(reads: list[Any], known: list[str], refused: bool) -> list[Any]:
    """Star out what a server has echoed. `refused` says that the whole reply is an error."""
    suspect = b"error" in _joined(reads[-_LAST_READS:])
    if not (known or refused or suspect):
        return reads
    data = before = _joined(reads)
    for secret in known:
        data = data.replace(secret.encode(), b"*" * len(secret))
    if refused or (suspect and _is_error(data)):
        data = _in_bytes(data, [])
    elif suspect:
        data = b"\n".join(_in_bytes(it, []) if b"error" in it and _is_error(it) else it for it in data.split(b"\n"))
    if data == before:
        return reads
    at = 0
    return [data[at : (at := at + len(read))] if type(read) is bytes else read for read in reads]
