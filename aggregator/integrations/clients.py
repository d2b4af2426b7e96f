"""Find the adapter for a client."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from aggregator.integrations import aiohttp, fasthttp, httpx, requests
from aggregator.integrations.warm_up import warm_up
from aggregator.integrations.watch import Watch
from shards.errors import BadOption

if TYPE_CHECKING:
    from aggregator.api.aggregator import Aggregator

T = TypeVar("T")

# By the package and name of a client's class, or of one of its bases.
_ADAPTERS = {
    "httpx.Client": httpx.adapt,
    "httpx.AsyncClient": httpx.adapt_async,
    "httpx2.Client": httpx.adapt,
    "httpx2.AsyncClient": httpx.adapt_async,
    "aiohttp.ClientSession": aiohttp.adapt,
    "requests.Session": requests.adapt,
    "geventhttpclient.UserAgent": fasthttp.adapt,
}
# Clients that send through another, and the attribute that holds it.
_WRAPPERS = {
    "openai.BaseClient": "_client",
    "anthropic.BaseClient": "_client",
    "locust.FastHttpSession": "client",
    "locust.User": "client",
}


def instrument(client: T, agg: Aggregator, *, tags: Mapping[str, Any] | None = None, paths: Iterable[str] = ()) -> T:
    """Record every generation that `client` sends from now on, and return the client.

    `client` is an httpx client, an `openai` or `anthropic` client, an aiohttp or requests session, or a Locust user
    class. A generation is a POST to the path of a known API, such as `/completions`, or one ending in `paths`.
    Each gets `tags`. A second call replaces the first.
    """
    if not callable(getattr(agg, "request", None)) or not hasattr(agg, "drain"):
        raise BadOption(f"instrument takes a client and then an Aggregator, not {type(agg).__name__}")
    watch = Watch(agg.request, dict(tags or {}), (paths,) if isinstance(paths, str) else tuple(paths))
    if isinstance(client, type) and "locust.User" in _kinds(client):
        _adapt_users(client, watch)
    else:
        _adapt(client, watch)
    return client


def _kinds(kind: type) -> list[str]:
    return [f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__]


def _adapt(client: Any, watch: Watch) -> None:
    for kind in _kinds(type(client)):
        warm_up(kind.partition(".")[0])
        if kind in _WRAPPERS:
            return _adapt(getattr(client, _WRAPPERS[kind]), watch)
        if kind in _ADAPTERS:
            if "_tokenlane" not in vars(client):
                _ADAPTERS[kind](client)
            vars(client)["_tokenlane"] = watch
            return None
    what = f"the class {client.__name__}" if isinstance(client, type) else f"a {type(client).__name__}"
    raise BadOption(
        f"cannot instrument {what}; pass an httpx, openai or anthropic client, an aiohttp or requests session, "
        "or a Locust user class, or record by hand with Aggregator.request"
    )


def _adapt_users(users: Any, watch: Watch) -> None:
    create = users.__init__

    @functools.wraps(create)
    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        create(self, *arguments, **keywords)
        _adapt(self, watch)

    users.__init__ = __init__
