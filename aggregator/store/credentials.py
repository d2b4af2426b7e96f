"""Keep keys and passwords out of a run, by keeping only what is needed. No count changes.

A list of secret names is never complete, so these are lists of what to keep. A field that a count or a parser reads
must be in one of them, unless only its presence matters, or it is a number or a boolean.
"""

import codecs
import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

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


def from_tag(name: str, value: str) -> str:
    """A tag is there to be kept, so only here is a secret told by its looks."""
    if _KEY.search(name):
        return "***"
    return _IN_TAG.sub(echoes.starred, value)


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
        value = value[: echoes.CAP].strip()  # no error that we keep can hold more of it
        found += [value, *_PART.findall(value)]
    return [secret for secret in dict.fromkeys(found) if len(secret) >= echoes.SHORTEST]


def from_body(body: bytes) -> tuple[bytes, list[str]]:
    """Return what is kept of a request's JSON, and its secrets."""
    body = body.removeprefix(codecs.BOM_UTF8)
    withheld: list[str] = []
    try:
        kept = _kept_object(body, withheld)
    except BAD_JSON:
        kept = None
    if kept is None:
        # Nothing tells its prompt from its keys. What stands for it is no JSON object either, so its row says so.
        kept = body and b"***"
        withheld = _text(body[: 4 * echoes.CAP]).split('"')
    return kept, _secrets(withheld)


def _may_have_signed_url(raw: bytes) -> bool:
    """Tell whether a string starts as a URL does, and has a query or a user. One search would hold the GIL too long."""
    for mark in (b"?", b"@"):
        at = raw.find(mark)
        while at >= 0:
            if _OPENS_URL.match(raw, raw.rfind(b'"', 0, at)):
                return True
            closing = raw.find(b'"', at)
            at = -1 if closing < 0 else raw.find(mark, closing)
    return False


def _kept_object(data: bytes, withheld: list[str]) -> bytes | None:
    fields = echoes.fields_of(data)
    if fields is None:
        return None
    kept = {name: _kept_field(name, raw, withheld) for name, raw in gil.sharing(fields.items())}
    return data if kept == fields else echoes.as_object(kept)


def _kept_field(name: str, raw: bytes, withheld: list[str]) -> bytes:
    """A field from which nothing is withheld keeps its very bytes."""
    if name in _CONTAINERS and raw.startswith(b"{"):
        return _kept_object(raw, withheld) or b'"***"'
    has_urls = name in _WITH_MEDIA and _may_have_signed_url(raw)
    if name in _KEPT and name != "tools" and not has_urls:
        return raw
    value = loads(raw, ANY)
    if has_urls:
        kept = _unsigned(name, value, withheld)
    elif name == "tools" and isinstance(value, list):
        kept = [_kept_tool(tool, withheld) for tool in value]
    else:
        kept = _without_text(value, withheld)
    if kept == value:
        return raw
    if name == "cache_salt":  # requests with different salts share no cache, so they stay apart
        kept = hashlib.sha256(raw).hexdigest()[:16]
    return json.dumps(kept).encode()


def _without_text(value: Any, withheld: list[str]) -> Any:
    """Numbers, booleans, lists of them and empty values stay."""
    if value == "" or b'"' not in dumps(value):
        return value
    items = [value]
    for item in gil.sharing(items):
        if isinstance(item, str):
            withheld.append(item)
        elif isinstance(item, dict):
            items += item.values()
        elif isinstance(item, list):
            items += item
    return "***"


def _kept_tool(tool: Any, withheld: list[str]) -> Any:
    """The model reads all of a function's definition. Anthropic's have no type."""
    if not isinstance(tool, dict) or tool.get("type") in _FUNCTION_TYPES or "function" in tool:
        return tool
    if tool.get("name") and not tool.get("type"):
        return tool
    return tool | {name: _without_text(tool[name], withheld) for name in tool.keys() - _OF_TOOLS}


def _unsigned(name: str, value: Any, withheld: list[str]) -> Any:
    """Take the user and the query out of each media URL. A text, or a tool's input, may be a URL too, and stays."""
    if isinstance(value, list):
        return [_unsigned(name, item, withheld) for item in gil.sharing(value)]
    if isinstance(value, dict):
        names = value.keys() - _NOT_MEDIA
        if "role" in value:
            names = {inner for inner in names if inner in _OF_MESSAGES or _MEDIA.search(inner)}
        return value | {inner: _unsigned(inner, value[inner], withheld) for inner in names}
    url = isinstance(value, str) and _MEDIA.search(name) and _URL.match(value)
    if url:
        scheme, user, place, query = url.groups()
        withheld += filter(None, [user, user and user.rpartition(":")[2], query[1:] or query])
        return scheme + place
    return value
