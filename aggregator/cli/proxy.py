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
_COMMAND = "A load tester to run. {url} in its arguments is the proxy's address, as in OPENAI_BASE_URL."
_LISTEN = "Default: 127.0.0.1:8400, or with a command a free port. Port 0 picks a free one."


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
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND", help=_COMMAND)] = None,
    listen: Annotated[str | None, typer.Option(metavar="[HOST:]PORT", help=_LISTEN)] = None,
    out: common.Out = None,
    workers: Annotated[int, typer.Option(metavar="N", min=1, max=256, help="Processes that relay.")] = 1,
    tag: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A tag for every request.")] = None,
    path: Annotated[list[str] | None, typer.Option(metavar="ENDING", help="Record POSTs to such paths too.")] = None,
    max_body: Annotated[
        int, typer.Option(metavar="MB", min=1, max=_MOST_MB, help="A larger request gets 413.")
    ] = _MOST_MB,
    prometheus: common.Prometheus = None,
    as_json: common.AsJson = False,
    form: output.Format = None,
    html: output.Html = None,
) -> None:
    """Stand between any runner and its server, and record.

    It reports when COMMAND ends or, without one, on Ctrl-C, SIGTERM or SIGHUP. With COMMAND, -t may be left out if the
    requests' model is a Hub id.

    \b
    tokenlane proxy http://localhost:8000 -- aiperf profile --url {url} ...
    """
    from aggregator.api.sources import Sources
    from aggregator.cli import tester
    from aggregator.cli.follow import Follower
    from aggregator.drain import run_folder
    from aggregator.integrations.proxy import config, sockets
    from aggregator.integrations.proxy.workers import Workers
    from aggregator.report import build
    from aggregator.store import about

    printed = output.form_of(form, as_json)
    sys.stdout = _lasting(sys.stdout, f"tokenlane-proxy-{os.getpid()}.{'json' if printed == 'json' else 'txt'}")
    sys.stderr = _lasting(sys.stderr, os.devnull)
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    signals = _SIGNALS if under_nohup else (*_SIGNALS, signal.SIGHUP)
    for number in signals:  # so that a temporary run is removed, however early one comes
        signal.signal(number, signal.default_int_handler)
    if command:
        tester.check(command)
    address = config.address(upstream)
    tags = config.tags(tag or [])
    build.checked(options)
    output.check(html, run=out)
    listeners = sockets.listeners(*common.address(listen or ("0" if command else "8400"), "--listen"), workers)
    host, port = listeners[0].getsockname()[:2]
    if sockets.reaches(address.host, address.port, listeners[0]):
        raise BadOption("UPSTREAM is the proxy's own address; give the server's, or another --listen")
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    finds_tokenizer = command and options.keys().isdisjoint(["tokenizer", "counts"]) and options.get("keep_text", True)
    folder = run_folder.create(out, options | {"counts": "server"} if finds_tokenizer else options)
    run = out or folder.run
    # The run keeps these, beside those of its earlier tests.
    options = {name: value for name, value in options.items() if name not in ("title", "meta")}
    sources = Sources([run], options, loaded=folder.loaded)
    test = about.recorded(folder.settings, f"{address.scheme}://{address.authority}")  # a path may hold a key
    given = config.Config(
        address, str(folder.run), folder.manifest.keep_text, bool(out), max_body << 20, tags, tuple(path or ()), test
    )
    with ExitStack() as stack:
        follower = Follower(str(address), sources.settings, quiet=bool(command))
        follower.begin(sources.settings)
        follower.serve(prometheus, stack)
        relays = stack.enter_context(closing(Workers(given, listeners)))

        def stop(*_: object) -> None:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a terminal that closes may send several
            relays.stop()
            for number in _SIGNALS:  # a second one ends the counting
                signal.signal(number, signal.default_int_handler)

        def ended() -> bool:
            if running and running.process.poll() is not None:
                stop()
            return relays.ended()

        for number in signals:
            signal.signal(number, stop)
        common.say(f"listening on {url} for {address}")
        running = tester.Tester(command, url, address.prefix, signals) if command else None
        if running:
            stack.callback(running.process.terminate)  # if the proxy fails first
        os.nice(10)  # counting can wait, and neither relaying nor the command can
        going = progress.follow(sources, ended, follower)
    if going:
        progress.count(sources)
    relays.check_run()
    failures = running.notices(relays.journals) if running else []
    if going and finds_tokenizer:
        sources = tester.with_named_tokenizer(sources, run, options)
        progress.count(sources)
    output.publish(sources, printed, html, True, failures)
