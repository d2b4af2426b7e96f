"""What a proxy's workers are told."""

from urllib.parse import quote, unquote, urlsplit

import msgspec

from aggregator.store.about import About
from shards.errors import BadOption

PORTS = {"http": 80, "https": 443}


class Address(msgspec.Struct, frozen=True):
    """The one server that the proxy talks to."""

    scheme: str
    host: str
    port: int
    authority: str  # its Host header
    prefix: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.prefix}"


class Config(msgspec.Struct, frozen=True):
    upstream: Address
    run: str
    keep_text: bool
    durable: bool
    max_body: int
    tags: dict[str, str]
    paths: tuple[str, ...]
    about: About


def address(url: str) -> Address:
    """No error quotes the URL, which may hold a key."""
    try:
        parts = urlsplit(url)
        port = parts.port or PORTS[parts.scheme]
        authority = parts.netloc.encode("idna").decode()
        if parts.scheme not in PORTS or not parts.hostname:
            raise ValueError
    except (ValueError, KeyError):
        raise BadOption("UPSTREAM is not a server's URL; write it like http://127.0.0.1:8000") from None
    if "@" in authority or parts.query or parts.fragment:
        raise BadOption("UPSTREAM may have a path, but no password or query; let the runner send those")
    prefix = quote(parts.path.rstrip("/"), "/%:@!$&'()*+,;=")
    return Address(parts.scheme, parts.hostname, port, authority, prefix)


def tags(pairs: list[str]) -> dict[str, str]:
    """Read NAME=VALUE pairs, in which a comma or an equals sign may be percent-encoded."""
    found = {}
    for pair in filter(str.strip, pairs):
        name, equals, value = pair.partition("=")
        if not (equals and name.strip()):
            raise BadOption(f"bad tag {pair.strip()[:60]!r}; write it like phase=steady")
        found[unquote(name.strip())] = unquote(value.strip())
    return found
