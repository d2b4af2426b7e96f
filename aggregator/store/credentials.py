"""Keep keys and passwords out of a run, by keeping only what is needed. No count changes.

A list of secret names is never complete, so these are lists of what to keep. A field that a count or a parser reads
must be in one of them, unless only its presence matters, or it is a number or a boolean.
"""

import codecs
import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from aggregator.store import echoes
from shards import gil
from shards.text import ANY, BAD_JSON, dumps, loads

Headers = Iterable[tuple[str | bytes, str | bytes]]

# The fields of a body that may reach the prompt. A tool's parameter or a message may well be named `api_key`.
PROMPT_FIELDS = frozenset(
    {"messages", "prompt", "input", "system", "instructions", "contents", "text", "documents", "functions", "tools"}
    | {"chat_template", "chat_template_kwargs", "response_format", "format", "output_config", "tool_choice"}
    | {"input_ids", "token_ids", "stop", "suffix", "template", "inputs", "text_input", "inputText", "content", "parts"}
    | {"systemInstruction", "system_instruction", "input_prefix", "input_suffix", "input_extra", "function_call"}
    | {"toolConfig", "tool_config"}
)
_SETTINGS = frozenset(
    {"model", "reasoning", "reasoning_effort", "thinking", "think", "thinkingConfig", "verbosity", "service_tier"}
    | {"continue_final_message", "truncation", "truncation_side", "encoding_format", "modalities", "prediction"}
    | {"stop_sequences", "stopSequences", "stop_words", "bad_words", "logit_bias", "structured_outputs"}
    | {"guided_json", "guided_regex", "guided_choice", "guided_grammar", "guided_whitespace_pattern"}
    | {"guided_decoding_backend", "structural_tag", "grammar", "json_schema", "regex", "ebnf", "responseSchema"}
    # Numbers, which protobuf's JSON may write as strings.
    | {"n", "max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "maxOutputTokens"}
    | {"maxTokens", "n_predict", "num_predict"}
)
_KEPT = PROMPT_FIELDS | _SETTINGS
# Where one of these is an object, it has prompts and settings of its own, among other things.
_CONTAINERS = frozenset(
    {"extra_body", "sampling_params", "sampling_parameters", "options", "stream_options", "parameters"}
    | {"generationConfig", "generation_config", "inferenceConfig", "textGenerationConfig", "input", "inputs", "prompt"}
)
_FUNCTION_TYPES = ("function", "custom")
# What counts read of a tool that the server runs, such as an MCP server.
_OF_TOOLS = frozenset(
    {"type", "name", "description", "parameters", "input_schema", "functionDeclarations", "function_declarations"}
)
_WITH_MEDIA = frozenset({"messages", "input", "inputs", "contents", "content", "parts", "system", "model", "prompt"})
_MEDIA = re.compile(r"ur[li]s?$|^(?:image|video|audio|file|model)s?$", re.I)
_NOT_MEDIA = frozenset({"input", "arguments", "args", "response", "json", "tool_calls", "tools"})
_OF_MESSAGES = frozenset({"content", "parts"})
_URL = re.compile(r"([a-z][a-z0-9+]{1,15}://)(?:([^/?#]*)@)?([^?#]*)(.*)", re.I | re.S)
_OPENS_URL = re.compile(rb'"[a-z][a-z0-9+]{1,15}:\\?/', re.I)
_WITHHELD = b'"***"'

_STANDARD_HEADER = re.compile(
    r"host|connection|date|expect|user-agent|cache-control|transfer-encoding|content-(?:type|length|encoding)"
    r"|accept(?:-\w+)?|anthropic-(?:version|beta)|x-(?:stainless|tokenlane)-.*",
    re.I,
)
# The token after a word such as "Bearer", a cookie's or a query parameter's value, and a URL's password.
_PART = re.compile(r'(?:^\w+ +(?=\S+\s*$)|="?|:(?=[^/@:]+@))([^\s;&"@]+)')

_KEY = re.compile(
    rf"(?:^|[\W_]|(?-i:(?<=[a-z])(?=[A-Z])))(?:(?:{echoes.NAMES})s?|headers|authentication|extra_query)$", re.I
)
_IN_TAG = re.compile(f"{echoes.IN_URL}|{echoes.NAMED}", re.I)


class _Tool(msgspec.Struct, gc=False):
    type: str | None = None
    name: str | None = None


_TOOLS = msgspec.json.Decoder(list[_Tool])  # it skips their schemas


def from_tag(name: str, value: str) -> str:
    """A tag is there to be kept, so only here is a secret told by its looks."""
    if _KEY.search(name):
        return "***"
    return _IN_TAG.sub(echoes.starred, value) if ":" in value or "=" in value else value


def from_error(text: str, body: Any) -> str:
    """Clean an error of a request that may not have been cleaned itself, as one in a file that is read in place."""
    try:
        _, secrets = from_body(dumps(body))
    except (TypeError, *BAD_JSON):
        secrets = []
    return echoes.from_text(text, secrets)


def of_headers(headers: Headers) -> list[str]:
    """Return their secrets."""
    values = [_text(value) for name, value in headers if not _STANDARD_HEADER.fullmatch(_text(name))]
    return _secrets(values)


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _secrets(values: list[str]) -> list[str]:
    found = []
    for value in gil.sharing(values):
        if len(value) >= echoes.SHORTEST:
            value = value[: echoes.CAP].strip()  # no error that we keep can hold more of it
            found += [value, *_PART.findall(value)]
    return [secret for secret in dict.fromkeys(found) if len(secret) >= echoes.SHORTEST]


def from_body(body: bytes) -> tuple[bytes, list[str]]:
    """Return what is kept of a request's JSON, and its secrets."""
    body = body.removeprefix(codecs.BOM_UTF8)
    withheld: list[str] = []
    try:
        kept = _kept_object(body, _may_have_signed_url(body), withheld)
    except BAD_JSON:
        kept = None
    if kept is None:
        # Nothing tells its prompt from its keys. What stands for it is no JSON object either, so its row says so.
        kept = body and b"***"
        withheld = _text(body[: 4 * echoes.CAP]).split('"')
    return kept, _secrets(withheld)


def _may_have_signed_url(body: bytes) -> bool:
    """Tell whether a string starts as a URL does, and has a query or a user. It spares most prompts a walk."""
    for mark in (b"?", b"@"):
        at = body.find(mark)
        while at >= 0:
            if _OPENS_URL.match(body, body.rfind(b'"', 0, at)):
                return True
            closing = body.find(b'"', at)
            at = -1 if closing < 0 else body.find(mark, closing)
    return False


def _kept_object(data: bytes, has_urls: bool, withheld: list[str]) -> bytes | None:
    if (fields := echoes.fields_of(data)) is None:
        return None
    kept = {name: _kept_field(name, raw, has_urls, withheld) for name, raw in gil.sharing(fields.items())}
    return data if kept == fields else echoes.as_object(kept)


def _kept_field(name: str, raw: bytes, has_urls: bool, withheld: list[str]) -> bytes:
    if name in _CONTAINERS and raw.startswith(b"{"):
        return _kept_object(raw, has_urls, withheld) or _WITHHELD
    if name == "tools":
        return _kept_tools(raw, withheld)
    if name in _WITH_MEDIA and has_urls:
        count = len(withheld)
        value = _unsigned(name, loads(raw, ANY), withheld)
        return raw if len(withheld) == count else json.dumps(value).encode()
    if name in _KEPT:
        return raw
    kept = _without_text(raw, withheld)
    if name == "cache_salt" and kept != raw:  # requests with different salts share no cache, so they stay apart
        return b'"%b"' % hashlib.sha256(raw).hexdigest()[:16].encode()
    return kept


def _without_text(raw: bytes, withheld: list[str]) -> bytes:
    """Numbers, booleans, lists of them and empty values stay."""
    if b'"' not in raw or raw == b'""':
        return raw
    values = [loads(raw, ANY)]
    for value in gil.sharing(values):
        if isinstance(value, str):
            withheld.append(value)
        elif isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
    return _WITHHELD


def _is_function(tool: dict[str, Any]) -> bool:
    """The model reads all of its definition. Anthropic's have no type."""
    return tool.get("type") in _FUNCTION_TYPES or "function" in tool or bool(tool.get("name") and not tool.get("type"))


def _kept_tools(raw: bytes, withheld: list[str]) -> bytes:
    with suppress(*BAD_JSON):
        if all(_is_function(msgspec.structs.asdict(tool)) for tool in _TOOLS.decode(raw)):
            return raw
    if not isinstance(tools := loads(raw, ANY), list):
        return _without_text(raw, withheld)
    return json.dumps([_kept_tool(tool, withheld) for tool in tools]).encode()


def _kept_tool(tool: Any, withheld: list[str]) -> Any:
    if not isinstance(tool, dict) or _is_function(tool):
        return tool
    others = {name: json.dumps(value).encode() for name, value in tool.items() if name not in _OF_TOOLS}
    return tool | {name: json.loads(_without_text(raw, withheld)) for name, raw in others.items()}


def _unsigned(name: str, value: Any, withheld: list[str]) -> Any:
    """Take the user and the query out of each media URL. A text, or a tool's input, may be a URL too, and stays."""
    if isinstance(value, list):
        return [_unsigned(name, item, withheld) for item in gil.sharing(value)]
    if isinstance(value, dict):
        names = value.keys() - _NOT_MEDIA
        if "role" in value:
            names = {inner for inner in names if inner in _OF_MESSAGES or _MEDIA.search(inner)}
        return value | {inner: _unsigned(inner, value[inner], withheld) for inner in names}
    if isinstance(value, str) and _MEDIA.search(name) and (url := _URL.match(value)):
        scheme, user, place, query = url.groups()
        withheld += filter(None, [user, user and user.rpartition(":")[2], query[1:] or query])
        return scheme + place
    return value
