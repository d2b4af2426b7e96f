"""Requests and the heads of replies, the headers of one connection, and the replies that the proxy makes itself."""

import json
import re
from collections.abc import Set
from http import HTTPStatus

import msgspec

Headers = list[tuple[bytes, bytes]]

MAX_BYTES = 1 << 20
ID = b"x-tokenlane-id"
TAGS = b"x-tokenlane-tags"
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authenticate proxy-authorization te upgrade".split()
)
FRAMING = frozenset({b"content-length", b"transfer-encoding"})
CHUNKED = b"Transfer-Encoding: chunked\r\n"
START = b"HTTP/1."  # of every reply that a client gets

_ORIGIN = re.compile(rb"^\w+://[^/?]*/?")
_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) +([1-9]\d\d)(?: .*)?")
_FIELD = re.compile(rb"([\w!#$%&'*+.^`|~-]+)[ \t]*:(.*)")
_FOLD = re.compile(rb"\n[ \t]+")
_AS_SPACES = bytes.maketrans(b"\r\0", b"  ")


class Request(msgspec.Struct):
    method: bytes = b""  # set once the head is whole
    target: bytes = b""
    version: str = "1.1"
    headers: Headers = []
    body: bytearray = bytearray()
    keep: bool = False
    expects: bool = False  # a 100, before it sends its body
    refusal: tuple[int, str] | None = None
    status: int = 0  # of its reply, once that has begun
    location: bytes = b""  # where the reply points, if that is within the recording

    @property
    def path(self) -> bytes:
        """A target that names a host loses that part."""
        return _ORIGIN.sub(b"/", self.target)

    def head(self, target: bytes, headers: Headers) -> bytes:
        """It is in the client's own version, so that the reply is framed in a way that the client can read."""
        first_line = b"%b %b HTTP/%b" % (self.method, target, self.version.encode())
        return write(first_line, headers + connection(self.version, self.keep))


class ReplyHead(msgspec.Struct):
    first_line: bytes
    status: int
    headers: Headers
    framing: bytes = b""  # a header's line that says where its body ends; with none, it ends with the connection
    keep: bool = False  # whether the server takes another request on this connection


def value(headers: Headers, name: bytes) -> bytes:
    return b",".join([text.strip() for key, text in headers if key.lower() == name])


def listed(headers: Headers, name: bytes) -> list[bytes]:
    """Return the members of a header that is a list, in lower case."""
    return value(headers, name).lower().replace(b",", b" ").split()


def read_reply(head: bytes, to_head: bool) -> ReplyHead:
    """Read a reply's head as leniently as RFC 9112 allows, since clients do. httptools would refuse more.

    `to_head` says that it answers a HEAD. Raises ValueError.
    """
    text = head.strip(b"\r\n").replace(b"\r\n", b"\n").translate(_AS_SPACES)
    first_line, *lines = _FOLD.sub(b" ", text).split(b"\n")
    parts = _STATUS_LINE.fullmatch(first_line)
    if not parts:
        raise ValueError("it has no status line")
    found = ReplyHead(first_line, int(parts[2]), [_field(line) for line in lines])
    if found.status == 101:
        raise ValueError("it switches protocols")
    if to_head or found.status < 200 or found.status in (204, 304):
        found.framing = b"Content-Length: 0\r\n"
    else:
        _settle_framing(found)
    options = listed(found.headers, b"connection")
    persistent = parts[1] == b"1" or b"keep-alive" in options
    found.keep = bool(found.framing) and persistent and b"close" not in options
    return found


def _field(line: bytes) -> tuple[bytes, bytes]:
    if parts := _FIELD.fullmatch(line):
        return parts[1], parts[2].strip()
    raise ValueError("a header is malformed")


def _settle_framing(found: ReplyHead) -> None:
    """Settle where the body ends, and leave one header that says so (RFC 9112, section 6.3)."""
    codings = listed(found.headers, b"transfer-encoding")
    lengths = listed(found.headers, b"content-length")
    if codings:
        found.framing = CHUNKED if codings[-1] == b"chunked" else b""
        found.headers = _without(found.headers, {b"content-length"})
    elif lengths:
        if len(set(lengths)) > 1 or not lengths[0].isdigit():
            raise ValueError("its Content-Length is not one number")
        found.framing = b"Content-Length: %b\r\n" % lengths[0]
        if len(lengths) > 1:
            found.headers = [*_without(found.headers, {b"content-length"}), (b"Content-Length", lengths[0])]


def _without(headers: Headers, names: Set[bytes]) -> Headers:
    return [header for header in headers if header[0].lower() not in names]


def passed_on(headers: Headers, ours: frozenset[bytes] = frozenset()) -> Headers:
    named = set(listed(headers, b"connection"))
    return _without(headers, _HOP_BY_HOP | (named - FRAMING) | ours)


def connection(version: str, keep: bool) -> Headers:
    if keep and version == "1.1":
        return []
    return [(b"Connection", b"keep-alive" if keep else b"close")]


def write(first_line: bytes, headers: Headers) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, headers), b"", b""])


def refusal(status: int, message: str, with_body: bool) -> bytes:
    """Return a whole reply, with an error in OpenAI's shape."""
    body = json.dumps({"error": {"message": f"tokenlane proxy: {message}", "type": "proxy_error", "code": status}})
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return (head + body if with_body else head).encode()
