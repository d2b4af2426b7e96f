"""One record's bytes: a head, extents, the rest of the request's body, and all else as MessagePack."""

import json
import struct

import msgspec

from aggregator.model.record import Record, pack
from aggregator.store import credentials
from aggregator.store.capture import remove_credentials
from shards.errors import describe
from shards.text import dumps

# The length of what follows, a checksum, the number of extents, and the length of the rest of the body.
HEAD = struct.Struct("<IQII")
_AS_JSON = 1
# Counting a byte of a raw stream takes about this much less than one of a prompt.
_LIGHTER = 10
# An error is all of its reply, or ends it but for such frames as the usage. So it starts this near to an end.
_NEAR = 4096

_ENCODER = msgspec.msgpack.Encoder()
_DECODER = msgspec.msgpack.Decoder(Record, ext_hook=lambda _, data: json.loads(bytes(data)))


def encode(record: Record) -> tuple[bytes, int]:
    """Return its bytes, which stand alone, and its weight: about how many bytes of text take as long to count."""
    body = b""
    if type(record.request) is bytes and record.request:
        body = record.request
        record = msgspec.structs.replace(record, request=None)
    if packed := pack(record.times, record.parts or []):
        record = msgspec.structs.replace(record, times=[], parts=None, reads=packed)
    try:
        rest = _ENCODER.encode(record)
    except (UnicodeEncodeError, OverflowError):
        # MessagePack has no lone surrogates, and they must last until the chunks are joined.
        parts = [p if type(p) is bytes else msgspec.msgpack.Ext(_AS_JSON, dumps(p)) for p in record.parts or ()]
        rest = _ENCODER.encode(msgspec.structs.replace(record, parts=parts))
    encoded = b"".join([HEAD.pack(len(body) + len(rest), 0, 0, len(body)), body, rest])
    return encoded, len(body) + len(rest) // (_LIGHTER if record.reads else 1)


def cleaned(encoded: bytes, weight: int, failed: bool, headers: credentials.Headers) -> tuple[bytes, int]:
    """Return what `encode` gave, as it may be stored: without credentials, and with its errors cut short."""
    start = HEAD.size + HEAD.unpack_from(encoded)[-1]
    sent = encoded[HEAD.size : start]
    body, secrets = credentials.from_body(sent)
    secrets = credentials.of_headers(headers) + secrets
    if not (secrets or failed or body != sent or _may_have_error(encoded, start)):
        return encoded, weight
    found = _DECODER.decode(memoryview(encoded)[start:])
    found.request = body or None
    remove_credentials(found, secrets)
    return encode(found)


def _may_have_error(encoded: bytes, start: int) -> bool:
    """A search of every reply would add a tenth to the cost of recording."""
    last_lines = max(encoded.rfind(b"\n", start, -_NEAR), start)
    return encoded.find(b"error", last_lines) >= 0 or encoded.find(b"error", start, start + _NEAR) >= 0


def record(body: bytes, rest: bytes | memoryview, seq: int) -> Record:
    try:
        found = _DECODER.decode(rest)
    except (msgspec.DecodeError, RecursionError) as error:
        return Record(unreadable=f"journal record {seq + 1}: {describe(error)}")
    found.request = body or found.request
    return found


def damaged(seq: int) -> Record:
    return Record(unreadable=f"journal record {seq + 1} is damaged")
