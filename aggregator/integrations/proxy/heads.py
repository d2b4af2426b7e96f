"""The headers that belong to one connection, and the few replies that the proxy makes itself."""

import json
from http import HTTPStatus

Headers = list[tuple[bytes, bytes]]

MAX_BYTES = 1 << 20
ID, TAGS = b"x-tokenlane-id", b"x-tokenlane-tags"
_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authenticate", b"proxy-authorization", b"upgrade"}
)
FRAMING = frozenset({b"content-length", b"transfer-encoding"})


def value(headers: Headers, name: bytes) -> bytes:
    return b",".join([text.strip() for key, text in headers if key.lower() == name])


def passed_on(headers: Headers, without: frozenset[bytes] = frozenset()) -> Headers:
    named = {name.strip() for name in value(headers, b"connection").lower().split(b",")}
    dropped = _HOP_BY_HOP | (named - FRAMING) | without
    return [header for header in headers if header[0].lower() not in dropped]


def write(first_line: bytes, headers: Headers) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, headers), b"", b""])


def refusal(status: int, message: str, with_body: bool) -> bytes:
    """Return a whole reply, with an error in OpenAI's shape."""
    body = json.dumps({"error": {"message": f"tokenlane proxy: {message}", "type": "proxy_error", "code": status}})
    headers = [
        (b"Content-Type", b"application/json"),
        (b"Content-Length", b"%d" % len(body)),
        (b"Connection", b"close"),
    ]
    return write(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode(), headers) + body.encode() * with_body
