"""Keep a redirected client in the recording. A request that it sends again to the new place is still one request."""

import asyncio
import logging
from urllib.parse import urljoin, urlsplit

import msgspec

from aggregator.integrations.exchange import Exchange
from aggregator.integrations.proxy.config import PORTS, Address
from aggregator.integrations.proxy.heads import Request

log = logging.getLogger("tokenlane")

# A client follows a redirect at once or never. This allows for one that is very busy.
_PATIENCE_S = 5.0
_SAME_REQUEST = (307, 308)  # after the others, clients send a GET


class Redirects(msgspec.Struct):
    _address: Address
    _waiting: dict[Exchange, tuple[Request, int]] = {}  # each with the time of its reply, the oldest first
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

    def answered(self, exchange: Exchange, request: Request, t_ns: int) -> None:
        """Take over a request that was redirected."""
        status = request.status
        if not request.location:
            exchange.fail(f"the server redirected the client out of the recording (HTTP {status})", t_ns)
            if not self._warned:
                self._warned = True
                log.warning("the server redirects requests out of the recording; give its new URL as UPSTREAM")
        elif status not in _SAME_REQUEST or request.location == request.path:  # or any request might pass for this one
            exchange.fail(f"the server answered with a redirect (HTTP {status})", t_ns)
        else:
            self._waiting[exchange] = request, t_ns
            asyncio.get_running_loop().call_later(_PATIENCE_S, self._give_up, exchange)

    def followed(self, request: Request) -> Exchange | None:
        """Return the request that this one goes on with, if any."""
        for exchange, (earlier, _) in self._waiting.items():
            if earlier.location.partition(b"#")[0] == request.path and earlier.body == request.body:
                del self._waiting[exchange]
                return exchange
        return None

    def _give_up(self, exchange: Exchange) -> None:
        if exchange in self._waiting:
            request, t_ns = self._waiting.pop(exchange)
            exchange.fail(f"the client did not follow a redirect (HTTP {request.status})", t_ns)

    def close(self) -> None:
        for exchange in list(self._waiting):
            self._give_up(exchange)
