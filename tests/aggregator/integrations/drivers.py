"""One way to drive each client. A driver returns the status and bytes that its caller got, or raises as it does.

With `until`, it streams, and hangs up once it has those bytes; without, it asks the client for the whole reply.
"""

import asyncio
import json
from functools import partial

import aiohttp
import httpx
import httpx2
import requests
from geventhttpclient.useragent import UserAgent

HEADERS = {"Authorization": "Bearer sk-secret"}


def _httpx(library, prepare, url, body, until=None, timeout=60, follow=True):
    with prepare(library.Client(timeout=timeout, follow_redirects=follow, headers=HEADERS, verify=False)) as client:
        if until is None:
            response = client.post(url, json=body)
            assert response.elapsed
            return response.status_code, response.content
        with client.stream("POST", url, json=body) as response:
            return response.status_code, _read(response.iter_bytes(), until)


async def _httpx_async(library, prepare, url, body, until=None, timeout=60, follow=True):
    client = library.AsyncClient(timeout=timeout, follow_redirects=follow, headers=HEADERS, verify=False)
    async with prepare(client):
        if until is None:
            response = await client.post(url, json=body)
            assert response.elapsed
            return response.status_code, response.content
        async with client.stream("POST", url, json=body) as response:
            return response.status_code, await _aread(response.aiter_bytes(), until)


async def _aiohttp(prepare, url, body, until=None, timeout=60, follow=True):
    session = prepare(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout), headers=HEADERS))
    async with session, session.post(url, json=body, allow_redirects=follow) as response:
        return response.status, await (response.read() if until is None else _aread(response.content, until))


def _requests(prepare, url, body, until=None, timeout=60, follow=True):
    options = {"json": body, "headers": HEADERS, "timeout": timeout, "allow_redirects": follow}
    with prepare(requests.Session()) as session, session.post(url, stream=bool(until), **options) as response:
        return response.status_code, response.content if until is None else _read(response.iter_content(512), until)


def _gevent(prepare, url, body, until=None, timeout=60, follow=True):
    with prepare(UserAgent(network_timeout=timeout, max_retries=0, max_redirects=int(follow))) as agent:
        agent.valid_response_codes |= {307, 503}
        with agent.urlopen(url, "POST", HEADERS, json.dumps(body)) as response:
            pieces = iter(partial(response.read, 1), b"")
            return response.status_code, response.content if until is None else _read(pieces, until)


def _read(pieces, until):
    received = b""
    for piece in pieces:
        if until in (received := received + piece):
            break
    return received


async def _aread(pieces, until):
    received = b""
    async for piece in pieces:
        if until in (received := received + piece):
            break
    return received


def _run(driver, *arguments, **keywords):
    return asyncio.run(driver(*arguments, **keywords))


ASYNC = {
    "async httpx": partial(_httpx_async, httpx),
    "async httpx2": partial(_httpx_async, httpx2),
    "aiohttp": _aiohttp,
}
DRIVERS = {
    "httpx": partial(_httpx, httpx),
    "httpx2": partial(_httpx, httpx2),
    "requests": _requests,
    "geventhttpclient": _gevent,
    **{name: partial(_run, driver) for name, driver in ASYNC.items()},
}
