"""Undo a reply's Content-Encoding, read by read."""

import zlib
from typing import Any

import brotli
import zstandard


class Inflater:
    def __init__(self, encoding: str = "") -> None:
        names = [name.strip() for name in encoding.lower().split(",")]
        self._names = [name for name in reversed(names) if name not in ("", "identity")]
        self._states: list[Any] = [None] * len(self._names)

    def inflate(self, data: bytes) -> bytes:
        for layer, name in enumerate(self._names):
            pieces = []
            while data:
                state = self._states[layer] = self._states[layer] or _decompressor(name, data[0])
                pieces.append(state.process(data) if name == "br" else state.decompress(data))
                data = b""
                if getattr(state, "eof", False):  # gzip and zstd may go on with another member
                    self._states[layer] = None
                    data = state.unused_data
            data = b"".join(pieces)
        return data


def _decompressor(name: str, first: int) -> Any:
    if name in ("gzip", "x-gzip"):
        return zlib.decompressobj(16 + zlib.MAX_WBITS)
    if name == "deflate":  # with zlib's header, as the standard says, or without, as some servers send it
        return zlib.decompressobj(zlib.MAX_WBITS if first & 0x0F == zlib.DEFLATED else -zlib.MAX_WBITS)
    if name == "br":
        return brotli.Decompressor()
    if name == "zstd":
        return zstandard.ZstdDecompressor().decompressobj()
    raise LookupError(name)
