"""`tokenlane proxy`"""

import errno
import io
import os
import signal
import sys
from contextlib import ExitStack, closing
from typing import Annotated, Any, TextIO

import typer

from aggregator.cli import common, output, progress
from aggregator.model.options import Chosen, KeepTextOption, ReportOptions, ShardOptions, TokenizerOption
from shards.errors import BadOption
from shards.inputs import MAX_BYTES
from shards.options import CountOptions

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_MOST_MB = MAX_BYTES >> 21  # half of what a recorded request may take


class _Output(io.FileIO):
    """Standard output or error, which goes on in a file once its terminal or its pipe has gone."""

    def __init__(self, descriptor: int, instead: str) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._instead = instead

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
        with open(self._instead, "ab") as file:
            os.dup2(file.fileno(), self.fileno())
        if self._instead != os.devnull:
            common.say(f"standard output has gone; writing to {self._instead}")
        return super().write(data)


def _lasting(stream: TextIO, instead: str) -> TextIO:
    buffer = io.BufferedWriter(_Output(stream.fileno(), instead))
    return io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True)


@common.with_options(TokenizerOption, ReportOptions, CountOptions, ShardOptions, KeepTextOption)
def proxy(
    options: Chosen,
    upstream: Annotated[str, typer.Argument(metavar="UPSTREAM", help="The server's URL. It may have a path prefix.")],
    listen: Annotated[str, typer.Option(metavar="[HOST:]PORT", help="Port 0 picks a free one.")] = "127.0.0.1:8400",
    out: common.Out = None,
    workers: Annotated[int, typer.Option(metavar="N", min=1, max=256, help="Processes that relay.")] = 1,
    tag: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A tag for every request.")] = None,
    path: Annotated[list[str] | None, typer.Option(metavar="ENDING", help="Record POSTs to such paths too.")] = None,
    max_body: Annotated[
        int, typer.Option(metavar="MB", min=1, max=_MOST_MB, help="A larger request gets 413.")
    ] = _MOST_MB,
    prometheus: common.Prometheus = None,
    as_json: common.AsJson = False,
    html: output.Html = None,
) -> None:
    """Stand between any runner and its server, and record. Ctrl-C, SIGTERM or SIGHUP stops it and reports."""
    from aggregator.api.sources import Sources
    from aggregator.cli.follow import Follower
    from aggregator.drain import run_folder
    from aggregator.integrations.proxy import config, sockets
    from aggregator.integrations.proxy.workers import Workers
    from aggregator.report import build

    sys.stdout = _lasting(sys.stdout, f"tokenlane-proxy-{os.getpid()}.{'json' if as_json else 'txt'}")
    sys.stderr = _lasting(sys.stderr, os.devnull)
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    signals = _SIGNALS if under_nohup else (*_SIGNALS, signal.SIGHUP)
    for number in signals:  # so that a temporary run is removed, however early one comes
        signal.signal(number, signal.default_int_handler)
    address = config.address(upstream)
    tags = config.tags(tag or [])
    build.checked(options)
    output.check(html, run=out)
    listeners = sockets.listeners(*common.address(listen, "--listen"), workers)
    host, port = listeners[0].getsockname()[:2]
    if sockets.reaches(address.host, address.port, listeners[0]):
        raise BadOption("UPSTREAM is the proxy's own address; give the server's, or another --listen")
    folder = run_folder.create(out, options)
    sources = Sources([out or folder.run], options, loaded=folder.loaded)
    given = config.Config(
        address, str(folder.run), folder.manifest.keep_text, bool(out), max_body << 20, tags, tuple(path or ())
    )
    with ExitStack() as stack:
        follower = Follower(str(address), sources.settings)
        follower.begin(sources.settings)
        follower.serve(prometheus, stack)
        relays = stack.enter_context(closing(Workers(given, listeners)))

        def stop(*_: object) -> None:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a terminal that closes may send several
            relays.stop()
            for number in _SIGNALS:  # a second one ends the counting
                signal.signal(number, signal.default_int_handler)

        for number in signals:
            signal.signal(number, stop)
        os.nice(10)  # counting can wait, and relaying cannot
        common.say(f"listening on http://{f'[{host}]' if ':' in host else host}:{port} for {address}")
        going = progress.follow(sources, relays.ended, follower)
    if going:
        progress.count(sources)
    relays.check_run()
    output.publish(sources, output.form_of(None, as_json), html)
