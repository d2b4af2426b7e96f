"""One record's bytes: a head, extents, the rest of the request's body, and all else as MessagePack."""

import json
import struct

import msgspec

from aggregator.model import reads
from aggregator.model.record import Record
from shards.errors import describe
from shards.text import dumps

# The length of what follows, a checksum, the number of extents, and the length of the rest of the body.
HEAD = struct.Struct("<IQII")
_AS_JSON = 1
# Counting a byte of a raw stream takes about this much less than one of a prompt.
_LIGHTER = 10

_ENCODER = msgspec.msgpack.Encoder()
_DECODER = msgspec.msgpack.Decoder(Record, ext_hook=lambda _, data: json.loads(bytes(data)))


def encode(record: Record) -> tuple[bytes, int]:
    """Return a frame that stands alone, and its weight: about how many bytes of text take as long to count."""
    body = b""
    if type(record.request) is bytes and record.request:
        body, record = record.request, msgspec.structs.replace(record, request=None)
    if record.parts and (packed := reads.pack(record.times, record.parts)):
        record = msgspec.structs.replace(record, times=[], parts=None, reads=packed)
    try:
        rest = _ENCODER.encode(record)
    except (UnicodeEncodeError, OverflowError):
        # MessagePack has no lone surrogates, and they must last until the chunks are joined.
        parts = [p if type(p) is bytes else msgspec.msgpack.Ext(_AS_JSON, dumps(p)) for p in record.parts or ()]
        rest = _ENCODER.encode(msgspec.structs.replace(record, parts=parts))
    frame = b"".join([HEAD.pack(len(body) + len(rest), 0, 0, len(body)), body, rest])
    return frame, len(body) + len(rest) // (_LIGHTER if record.reads else 1)


def record(body: bytes, rest: bytes | memoryview, seq: int) -> Record:
    try:
        found = _DECODER.decode(rest)
    except (msgspec.DecodeError, RecursionError) as error:
        return Record(unreadable=f"journal record {seq + 1}: {describe(error)}")
    found.request = body or found.request
    return found


def damaged(seq: int) -> Record:
    return Record(unreadable=f"journal record {seq + 1} is damaged")
