"""Take out of errors and replies what they repeat of a request's secrets. What the model wrote is never changed.

A *secret* is a value that the request carried and the run does not keep. All searches take linear time.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import msgspec

from shards import gil
from shards.text import ANY, BAD_JSON, loads

# Of an error's text. The patterns take about 2 ms over this much.
CAP = 4096
SHORTEST = 8  # a shorter value is no key, and may well be a word of the error's own

NAMES = (
    r"api[ _-]?key|authorization|password|secret|secret[_-]?(?:access[_-]?)?key|credential"
    r"|(?:access|auth|authorization|session|bearer|hf)[ _-]?token"
)
# The patterns are for keys that we were never shown, as when a runner records by hand. Each starts only at a mark that
# the run after it cannot hold, or has a bounded length, so none goes over the same text again and again.
IN_URL = (
    r'(?:(?<=://)|(?<=:\\/\\/))(?:[^/\s"\\]+|[^/\s"\\:@]*:(?!\d+/)[^\s"\\@]{1,512})(?=@)'
    r'|(?<=://)[^/\s"\\:@]+:(?!\d*$)[^/\s"\\@]+$'  # a URL that was cut short
    r"|(?<=[?&])[\w-]*(?:key|token|secret|sig|signature|password|auth)=[^&\s\"'\\]+"
)
NAMED = (
    rf"(?:{NAMES})s?(?:\\?['\"]\s*,|\\?['\"]?\s*[:=])\s*(?:b?\\?['\"])?(?:(?:bearer|basic|token|api-?key) )?"
    r"(?P<value>[^\s'\"\\,&{}]{6,})"
)
# Clients quote a refused header's value and the URL in their errors, and servers quote a wrong key.
_IN_ERROR = re.compile(
    rf"{IN_URL}|{NAMED}|(?<=\S\?)[\w%.-]+=[^\s'\")\\]+|(?<=header value).*|(?<=bearer )[\w.~+/=-]{{6,}}"
    r"|\b(?:sk-|gsk_|hf_|xai-|nvapi-|AIza)[\w*-]{6,}|(?<![\w.%/:-])[\w.%-]+:[^\s'\"\\:@/]+(?=@\w)"
    r"|(?:(?<=key: )|(?<=token: )|(?<=provided: ))(?=[\w-]*\d)[\w.~+/=-]{12,}",
    re.I,
)
# No encoder escapes these characters, so a long run of them is found however the rest of its value is written.
_RUN = re.compile(r"[\w-]{16,}", re.A)
_KEY = re.compile(r"(?=sk-|(?=.*\d).*[A-Za-z])[!#-~]{12,2048}", re.A)
_MOST_KEYS = 64  # each takes a pass over the reply

# The fields in which replies have the model's text, and those that hold its output or its counts.
_TEXT = re.compile(
    rb'(?:\\|"(?:\w*(?:content|text|token|arguments)|delta|thinking|reasoning|refusal|response|partial_json|code'
    rb"|name|text_output|transcript|generation|completion))$"
)
_OUTPUT = frozenset({"choices", "output", "candidates", "usage", "usageMetadata"})
_OF_ERROR = frozenset({"type", "object", "status", "response", "error", "message", "detail"})
_DEPTH = 3  # as in `response.error.message`

_STREAM = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:data:|event:|id:|:|\{[^\n]*\}\r?\n\{)")
_JSON_LINES = re.compile(rb"\{[^\n]*\}\r?\n")
_BEFORE_DATA = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s+|(?:event|id|retry|):[^\n]*)*(?:data:|error:)? ?")
_NAMED_ERROR = re.compile(rb"^(?:event: ?error\r?$|error:)", re.M)
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def fields_of(data: bytes) -> dict[str, bytes] | None:
    """Return the JSON of each field, if this is an object."""
    try:
        return {name: bytes(raw) for name, raw in _FIELDS.decode(data).items()}
    except msgspec.ValidationError:
        return None
    except BAD_JSON:  # it may have a NaN or a lone surrogate, which Python's own reader takes
        try:
            return {name: json.dumps(value).encode() for name, value in loads(data, ANY).items()}
        except (*BAD_JSON, AttributeError):
            return None


def as_object(fields: dict[str, bytes]) -> bytes:
    return b"{%b}" % b",".join([b"%b:%b" % (json.dumps(name).encode(), raw) for name, raw in fields.items()])


def starred(match: re.Match[str]) -> str:
    kept = match.start("value") - match.start() if match.lastgroup else 0
    return match[0][:kept] + "*" * (len(match[0]) - kept)


def _escaped(text: str) -> set[str]:
    plain = json.dumps(text)[1:-1]
    return {plain, plain.replace("/", r"\/"), json.dumps(text, ensure_ascii=False)[1:-1], repr(text)[1:-1]}


def _spellings(secrets: Sequence[str]) -> list[str]:
    """Return the ways in which an error may write them, the longest first."""
    found = set(secrets)
    for secret in gil.sharing(secrets):
        once = _escaped(secret)
        found.update(once, *map(_escaped, once))  # twice, where a message quotes the body's JSON
        found.update(_RUN.findall(secret))
    return sorted(found, key=len, reverse=True)


def _masked(text: str, spellings: list[str]) -> str:
    text = text[:CAP]
    for secret in gil.sharing(spellings):
        text = text.replace(secret, "*" * len(secret))
        # Where the text was cut, by us or by a client, it may end in the start of one.
        at = text.find(secret[:SHORTEST], -len(secret))
        if at >= 0 and secret.startswith(text[at:]):
            text = text[:at] + "*" * (len(text) - at)
    return _IN_ERROR.sub(starred, text)


def from_text(error: str, secrets: Sequence[str]) -> str:
    return _masked(error, _spellings(secrets))


def _field(name: str, raw: bytes, spellings: list[str], depth: int) -> dict[str, bytes]:
    """Return one field of an error. It stays JSON, and becomes a string if it must."""
    is_long = len(raw) > CAP - len(name) - len('{"":}')
    fields = fields_of(raw) if depth and (is_long or name == "response") else None
    if fields:
        return {_masked(name, spellings): _object(fields, spellings, depth - 1)}
    if not is_long:
        named = as_object({name: raw}).decode(errors="replace")  # the patterns go by its name too
        if field := fields_of(_masked(named, spellings).encode()):
            return field
    text = raw.decode(errors="replace")
    text = loads(text, ANY) if text.startswith('"') else text
    return {_masked(name, spellings): json.dumps(_masked(text, spellings)).encode()}


def _object(fields: dict[str, bytes], spellings: list[str], depth: int) -> bytes:
    """Once it has had its room, only what a parser reads is kept."""
    kept: dict[str, bytes] = {}
    room = CAP
    for name, raw in gil.sharing(fields.items()):
        if name in _OUTPUT and raw.startswith((b"[", b"{")):
            kept[name] = raw
        elif room > 0 or name in _OF_ERROR:
            kept |= _field(name, raw, spellings, depth)
            room -= len(name) + len(raw)
    return as_object(kept)


def _error(data: bytes, spellings: list[str]) -> bytes:
    if fields := fields_of(data):
        return _object(fields, spellings, _DEPTH)
    return _masked(data[:CAP].decode(errors="replace"), spellings).encode()


def _is_error(data: bytes) -> bool:
    """Only an event's own fields count: what the model writes, such as a tool's input, may have an `error` too."""
    fields = fields_of(data) or {}
    kind = fields.get("type") or fields.get("object")
    return kind in (b'"error"', b'"response.failed"') or fields.get("error", b"null") != b"null"


def is_stream(data: bytes) -> bool:
    return bool(_STREAM.match(data))


def _errors(data: bytes, refused: bool) -> Iterator[tuple[int, int]]:
    """Yield where each error starts and stops."""
    if refused and not is_stream(data):
        yield 0, len(data)
        return
    between = b"\n\n"
    if _JSON_LINES.match(data):
        between = b"\n"
    elif b"\r\n\r\n" in data:
        between = b"\r\n\r\n"
    at = data.find(b"error")
    stop = 0
    while at >= 0:
        start = max(data.rfind(between, stop, at), stop)
        stop = data.find(between, at)
        stop = len(data) if stop < 0 else stop
        event = data[start:stop].rstrip()
        payload = _BEFORE_DATA.sub(b"", event, count=1)
        before = event.removesuffix(payload)
        if _NAMED_ERROR.search(before) or _is_error(payload):
            yield start + len(before), start + len(event)
        at = data.find(b"error", stop)
        gil.share()


def _without_key(data: bytes, key: bytes) -> bytes:
    """It stays where it is in the model's text, which the name of the field before it tells."""
    *pieces, last = data.split(key)
    kept = []
    is_text = False
    for piece in gil.sharing(pieces):
        colon = piece.rfind(b'":')
        if colon >= 0:
            is_text = bool(_TEXT.search(piece, max(colon - 32, 0), colon))
        kept += [piece, key if is_text else b"*" * len(key)]
    return b"".join([*kept, last])


def from_reply(
    data: bytes, ends: Sequence[int], secrets: Sequence[str], body: bytes, refused: bool
) -> tuple[bytes, Sequence[int]]:
    """Return a reply's bytes, and where its reads end. `refused` says that its status is that of an error."""
    if errors := list(_errors(data, refused)):
        spellings = _spellings(secrets)
        kept = bytearray()
        moved: list[int] = []
        done = 0
        for start, stop in errors:
            # A read that ends inside an error now ends before it, so every event ends in the read that it did.
            moved += [len(kept) + min(end, start) - done for end in ends[len(moved) : bisect_left(ends, stop)]]
            kept += data[done:start] + _error(data[start:stop], spellings)
            done = stop
        ends = moved + [len(kept) + end - done for end in ends[len(moved) :]]
        data = bytes(kept) + data[done:]
    keys = [secret.encode() for secret in secrets if _KEY.fullmatch(secret)]
    for key in gil.sharing(keys[:_MOST_KEYS]):
        if key in data and key not in body:  # the model may put what its prompt has anywhere in a tool's input
            data = _without_key(data, key)
    return data, ends
