"""Keep a redirected client in the recording. A request that it sends again to the new place is still one request."""

import asyncio
import logging
from urllib.parse import urljoin, urlsplit

import msgspec

from aggregator.integrations.exchange import Exchange
from aggregator.integrations.proxy.config import Address

log = logging.getLogger("tokenlane")

# A client follows a redirect at once or never. This allows for one that is very busy.
_PATIENCE_S = 5.0
_SAME_REQUEST = (307, 308)  # after the others, clients send a GET

_Key = tuple[bytes, bytes]  # the target and the body of the request that is expected


class Redirect(msgspec.Struct, frozen=True):
    status: int
    asked: bytes
    target: bytes | None  # as `Redirects.inside` gave it
    body: bytes  # of the request
    t_ns: int


class Redirects:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._waiting: dict[_Key, dict[Exchange, Redirect]] = {}
        self._warned = False

    def inside(self, location: bytes, asked: bytes) -> bytes | None:
        """Return the proxy's own target for a `Location` in the reply to `asked`, or None if it has none."""
        address = self._address
        try:
            url = urlsplit(urljoin(str(address) + asked.decode("latin-1"), location.decode("latin-1")))
            port = url.port or (443 if url.scheme == "https" else 80)
        except ValueError:
            return None
        if (url.scheme == "https", url.hostname, port) != (address.secure, address.host, address.port):
            return None
        if not f"{url.path}/".startswith(f"{address.prefix}/"):
            return None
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
            key = target.partition(b"#")[0], redirect.body
            self._waiting.setdefault(key, {})[exchange] = redirect
            asyncio.get_running_loop().call_later(_PATIENCE_S, self._give_up, key, exchange)

    def followed(self, target: bytes, body: bytes) -> Exchange | None:
        """Return the request that this one goes on with, if any."""
        if not self._waiting:  # which saves hashing the body
            return None
        for exchange in self._waiting.get((target, body), ()):
            self._remove((target, body), exchange)
            return exchange
        return None

    def _remove(self, key: _Key, exchange: Exchange) -> Redirect:
        found = self._waiting[key].pop(exchange)
        if not self._waiting[key]:
            del self._waiting[key]
        return found

    def _give_up(self, key: _Key, exchange: Exchange) -> None:
        if exchange in self._waiting.get(key, ()):
            redirect = self._remove(key, exchange)
            exchange.fail(f"the client did not follow a redirect (HTTP {redirect.status})", redirect.t_ns)

    def close(self) -> None:
        for key, exchanges in list(self._waiting.items()):
            for exchange in list(exchanges):
                self._give_up(key, exchange)
