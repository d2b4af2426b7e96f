"""One record's bytes: a head, extents, the rest of the request's body, and all else as MessagePack."""

import json
import re
import struct
from collections.abc import Callable, Iterator
from io import BufferedIOBase

import msgspec

from aggregator.model.record import Record
from aggregator.store import credentials
from aggregator.store.capture import remove_credentials
from shards.errors import describe
from shards.text import dumps

# The length of what follows, a checksum, the number of extents, and the length of the rest of the body.
HEAD = struct.Struct("<IQII")
_AS_JSON = 1
# Counting a byte of a raw stream, as it was before folding, takes about this much less than one of a prompt.
_LIGHTER = 32
# As an error's name, type or event has it. Folding keeps each of those whole, and the model's word is seldom so.
_ERROR = re.compile(rb'error["\r\n:]')

# A record as it is read: its checksum, its extents, the rest of its body, and what follows the body.
Stored = tuple[int, memoryview, memoryview, memoryview]
Fields = Callable[[memoryview], Record]  # decodes what follows the body

_ENCODER = msgspec.msgpack.Encoder()


def decoder(kind: type[Record]) -> Fields:
    return msgspec.msgpack.Decoder(kind, ext_hook=lambda _, data: json.loads(bytes(data))).decode


fields = decoder(Record)


def encode(record: Record) -> tuple[bytes, int]:
    """Return its bytes, which stand alone, and its weight: about how many bytes of text take as long to count."""
    body = b""
    if type(record.request) is bytes and record.request:
        body = record.request
        record = msgspec.structs.replace(record, request=None)
    try:
        rest = _ENCODER.encode(record)
    except (UnicodeEncodeError, OverflowError):
        # MessagePack has no lone surrogates, and they must last until the chunks are joined.
        parts = [msgspec.msgpack.Ext(_AS_JSON, dumps(part)) for part in record.parts or ()]
        rest = _ENCODER.encode(msgspec.structs.replace(record, parts=parts))
    encoded = b"".join([HEAD.pack(len(body) + len(rest), 0, 0, len(body)), body, rest])
    return encoded, len(encoded) + (record.folded.size // _LIGHTER if record.folded else 0)


def cleaned(
    encoded: bytes, weight: int, failed: bool, headers: credentials.Headers, settings: bytes | None
) -> tuple[bytes, int]:
    """Return what `encode` gave, as it may be stored: without credentials, and with its errors cut short.

    `settings` is the body without its messages, where those are known to be kept whole.
    """
    start = HEAD.size + HEAD.unpack_from(encoded)[-1]
    body = sent = encoded[HEAD.size : start]
    secrets = credentials.of_headers(headers)
    if not settings or credentials.from_body(settings)[0] != settings:
        body, withheld = credentials.from_body(sent)
        secrets += withheld
    at = encoded.find(b"error", start)  # many times as fast as the pattern
    may_have_error = at >= 0 and _ERROR.search(encoded, at)
    if not (secrets or failed or body != sent or may_have_error):
        return encoded, weight
    found = fields(memoryview(encoded)[start:])
    found.request = body or None
    remove_credentials(found, secrets)
    return encode(found)


def split(stream: BufferedIOBase, count: int, extent_size: int) -> Iterator[Stored]:
    """Yield this many records. Those past the end of the stream are empty."""
    for _ in range(count):
        length, checksum, extents, size = HEAD.unpack(stream.read(HEAD.size).ljust(HEAD.size, b"\0"))
        view = memoryview(stream.read(length))
        start = extents * extent_size
        yield checksum, view[:start], view[start : start + size], view[start + size :]


def record(body: bytes, rest: memoryview, seq: int, decode: Fields = fields) -> Record:
    try:
        found = decode(rest)
    except (msgspec.DecodeError, RecursionError) as error:
        return Record(unreadable=f"journal record {seq + 1}: {describe(error)}")
    found.request = body or found.request
    return found


def damaged(seq: int) -> Record:
    return Record(unreadable=f"journal record {seq + 1} is damaged")
