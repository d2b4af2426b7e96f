"""A process that relays and records, and does nothing else. It runs until its standard input closes."""

import asyncio
import functools
import gc
import logging
import os
import signal
import socket
import ssl
import sys
from pathlib import Path

import msgspec
import numpy  # noqa: F401 (the journal would import it in the middle of the streams)
import uvloop

from aggregator.integrations.proxy import sockets
from aggregator.integrations.proxy.client import Client, Shared
from aggregator.integrations.proxy.config import Config
from aggregator.integrations.proxy.lateness import Lateness
from aggregator.integrations.proxy.redirects import Redirects
from aggregator.integrations.watch import Watch
from aggregator.live.recorder import Recorder
from aggregator.live.request import begin
from aggregator.store.roster import Session
from shards.errors import describe


async def _serve(config: Config, listener: socket.socket, recorder: Recorder) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    address = config.upstream
    tls = ssl.create_default_context() if address.scheme == "https" else None
    watch = Watch(functools.partial(begin, recorder), config.tags, config.paths)
    shared = Shared(address, tls, config.max_body, watch, Lateness(), Redirects(address))
    server = await loop.create_server(lambda: Client(shared), sock=listener, backlog=65535)
    loop.add_reader(0, stop.set)
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        loop.add_signal_handler(signal.SIGHUP, stop.set)
    gc.freeze()  # a full collection would otherwise walk every module, in the middle of the streams
    os.write(1, f"{recorder.name}\n".encode())
    await stop.wait()
    loop.remove_reader(0)
    server.close()
    for client in list(shared.clients):
        if client.has_left:
            client.hang_up()
    shared.redirects.close()
    recorder.close()  # first, so that what is in flight ends as unfinished, and not as given up by its client
    for client in list(shared.clients):
        client.hang_up()


def main(descriptor: str) -> None:
    logging.basicConfig(format="warning: %(message)s")
    sockets.raise_descriptor_limit()
    sys.setswitchinterval(0.0005)  # the journal's thread is the only other
    config = msgspec.json.decode(sys.stdin.buffer.readline(), type=Config)
    try:
        run = Path(config.run)
        recorder = Recorder(run, config.keep_text, config.durable, Session(run, config.about))
    except OSError as error:
        sys.exit(f"tokenlane: cannot write to {config.run} ({describe(error)})")
    try:
        uvloop.run(_serve(config, socket.socket(fileno=int(descriptor)), recorder))
    finally:
        recorder.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
