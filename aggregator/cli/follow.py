"""What `drain --follow` shows while it waits: running figures, the backlog and warnings."""

import math
import time
from collections import Counter, deque
from contextlib import ExitStack
from itertools import pairwise
from statistics import fmean

import msgspec
from rich.console import Group, RenderableType
from rich.table import Table

from aggregator.cli import common
from aggregator.cli.progress import Progress
from aggregator.figures.separation import Unpooled
from aggregator.figures.words import number, some
from aggregator.live.snapshot import Running
from aggregator.model.codes import Code, Notice
from aggregator.model.options import Settings
from aggregator.render import report_text, terminal
from aggregator.render.terminal import plain
from aggregator.report.results import Throughput
from aggregator.store.ledger import Ledger
from shards.text import Json

_SECONDS_SHOWN = 40


class Follower(Progress):
    """`snapshot` may be called from any thread."""

    def __init__(self, name: str, settings: Settings, quiet: bool = False) -> None:
        """`quiet` leaves the terminal to another program."""
        super().__init__()
        # The view is the point of following, so it does not wait to see whether the work is long.
        if self.on_terminal:
            self._due = 0
        if quiet:
            self._due = math.inf
        self._name = name
        self._running = Running(settings)
        self._writers: Counter[str] = Counter()
        self._snapshot: Json = self._running.figures | {"backlog": 0, "dropped": 0}
        self._output: deque[tuple[float, float]] = deque(maxlen=_SECONDS_SHOWN + 1)
        self._last_line = ""

    def begin(self, settings: Settings) -> None:
        """Take the run's own settings, once there is a run. The view shows warnings itself; a log gets each once."""
        self._running = Running(settings, log=not self.on_terminal)

    def serve(self, address: str | None, stack: ExitStack) -> None:
        if address:
            from aggregator.integrations.prometheus import serve

            host, port = common.address(address, "--prometheus")
            common.say(f"serving {stack.enter_context(serve(self, port, host)).url}")

    def snapshot(self) -> Json:
        return self._snapshot

    def __call__(self, ledger: Ledger) -> None:
        self._running.update(ledger)
        figures = self._running.figures
        accounts = ledger.accounts.values()
        self._writers = Counter(account.writer.state for account in accounts)
        dropped = sum(account.writer.dropped for account in accounts)
        notices = [Code.DROPPED(requests=some(dropped))] if dropped else []
        if self._writers["gone"]:
            notices.append(Code.WRITER_DIED(writer="a writer"))
        backlog = sum(account.waiting for account in accounts)
        self._snapshot = figures | {
            "backlog": backlog,
            "dropped": dropped,
            "warnings": [*figures["warnings"], *msgspec.to_builtins(notices)],
        }
        if not self._output or time.monotonic() - self._output[-1][0] >= 1:
            self._output.append((time.monotonic(), figures["metrics"]["osl"]["total"] or 0))
        super().__call__(ledger)

    def _backlog(self) -> str:
        return f"{self.waiting:,}{self.time_left() if self.waiting else ''}"

    def _requests(self) -> str:
        requests = self._snapshot["requests"]
        return ", ".join(f"{n:,} {name}" for name, n in requests.items() if name != "total" and (n or name == "ok"))

    def line(self) -> str | None:
        """An idle run adds nothing to a log."""
        metrics = self._snapshot["metrics"]
        rates = self._snapshot["throughput"]
        ttft, tpot = (number(metrics[name]["mean"]) for name in ("ttft_ms", "tpot_ms"))
        figures = f"mean TTFT {ttft} ms, TPOT {tpot} ms; {number(rates['output_tokens_per_s'])} tokens/s out"
        codes = "".join(f"; warning: {warning['code']}" for warning in self._snapshot["warnings"])
        line = f"counted {self.done:,} ({self._requests()}); {figures}; backlog {self._backlog()}{codes}"
        if line == self._last_line:
            return None
        self._last_line = line
        return line

    def _pace(self) -> str:
        rates = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(self._output)]
        if not any(rates):
            return "idle"
        return f"{terminal.bars(rates)} {number(fmean(rates[-5:]))} tokens/s"

    def picture(self) -> RenderableType:
        snapshot = self._snapshot
        lines = Table.grid(padding=(0, 2))
        lines.add_row("Requests", self._requests())
        if snapshot["unpooled"]:
            rates = report_text.no_rates(Unpooled(**snapshot["unpooled"]))
        else:
            rates = report_text.per_second(Throughput(**snapshot["throughput"], concurrency=None))
        lines.add_row("Throughput", rates)
        lines.add_row("Counting", self._pace())
        lines.add_row("Backlog", self._backlog())
        lines.add_row("Writers", ", ".join(f"{n} {state}" for state, n in self._writers.items()) or "none yet")
        title = plain(f"Following {self._name}", "bold").append("  Ctrl-C stops and reports", "not bold dim")
        alerts = (plain(line, "yellow") for line in terminal.warning_lines(Notice(**it) for it in snapshot["warnings"]))
        return Group(title, *alerts, "", report_text.metrics_table(snapshot["metrics"]), "", lines)
