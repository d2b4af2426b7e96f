"""Keep a redirected client in the recording. A request that it sends again to the new place is still one request."""

import asyncio
import logging
from urllib.parse import urljoin, urlsplit

import msgspec

from aggregator.integrations.exchange import Exchange
from aggregator.integrations.proxy.config import PORTS, Address

log = logging.getLogger("tokenlane")

# A client follows a redirect at once or never. This allows for one that is very busy.
_PATIENCE_S = 5.0
_SAME_REQUEST = (307, 308)  # after the others, clients send a GET


class Redirect(msgspec.Struct, frozen=True):
    status: int
    asked: bytes
    target: bytes  # as `Redirects.inside` gave it
    body: bytearray  # of the request
    t_ns: int


class Redirects(msgspec.Struct):
    _address: Address
    _waiting: dict[Exchange, Redirect] = {}  # the oldest first
    _warned: bool = False

    def inside(self, location: bytes, asked: bytes) -> bytes:
        """Return the proxy's own target for a `Location` in the reply to `asked`, or nothing if it has none."""
        address = self._address
        try:
            url = urlsplit(urljoin(str(address) + asked.decode("latin-1"), location.decode("latin-1")))
            port = url.port or PORTS.get(url.scheme)
        except ValueError:
            return b""
        if (url.scheme, url.hostname, port) != (address.scheme, address.host, address.port):
            return b""
        if not f"{url.path}/".startswith(f"{address.prefix}/"):
            return b""
        path = url.path.removeprefix(address.prefix) or "/"
        if path.startswith("//"):  # a client would take it for a host
            path = "/." + path
        return url._replace(scheme="", netloc="", path=path).geturl().encode("latin-1")

    def answered(self, exchange: Exchange, redirect: Redirect) -> None:
        """Take over a request that was redirected."""
        status = redirect.status
        target = redirect.target
        if not target:
            exchange.fail(f"the server redirected the client out of the recording (HTTP {status})", redirect.t_ns)
            if not self._warned:
                self._warned = True
                log.warning("the server redirects requests out of the recording; give its new URL as UPSTREAM")
        elif status not in _SAME_REQUEST or target == redirect.asked:  # or any new request might pass for this one
            exchange.fail(f"the server answered with a redirect (HTTP {status})", redirect.t_ns)
        else:
            self._waiting[exchange] = redirect
            asyncio.get_running_loop().call_later(_PATIENCE_S, self._give_up, exchange)

    def followed(self, target: bytes, body: bytearray) -> Exchange | None:
        """Return the request that this one goes on with, if any."""
        for exchange, redirect in self._waiting.items():
            if redirect.target.partition(b"#")[0] == target and redirect.body == body:
                del self._waiting[exchange]
                return exchange
        return None

    def _give_up(self, exchange: Exchange) -> None:
        if redirect := self._waiting.pop(exchange, None):
            exchange.fail(f"the client did not follow a redirect (HTTP {redirect.status})", redirect.t_ns)

    def close(self) -> None:
        for exchange in list(self._waiting):
            self._give_up(exchange)
