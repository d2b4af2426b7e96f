"""What everything shown in a terminal is made of: safe text, numbers and tables."""

from __future__ import annotations

import io
import math
import re
import textwrap
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

WIDTH = 80
LABELS = {
    "isl": "ISL (tokens)",
    "osl": "OSL (tokens)",
    "requested_osl": "Requested OSL",
    "reasoning_tokens": "Reasoning tokens",
    "hidden_reasoning_tokens": "Hidden reasoning",
    "tool_call_tokens": "Tool-call tokens",
    "cached_tokens": "Cached tokens",
    "ttft_ms": "TTFT (ms)",
    "first_answer_ms": "First answer (ms)",
    "tpot_ms": "TPOT (ms)",
    "e2e_ms": "E2E (ms)",
    "chunk_gap_ms": "Chunk gap (ms)",
    "tokens_per_s_per_user": "Tokens/s per user",
    "send_delay_ms": "Send delay (ms)",
    "scheduled_ttft_ms": "Sched. TTFT (ms)",
    "scheduled_e2e_ms": "Sched. E2E (ms)",
}
# Control characters, and those that reorder a line.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out what a terminal would act on."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def plain(text: str, style: str = "") -> Text:
    """Users' text is never markup."""
    return Text(printable(text), style)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int) or abs(value) >= 1000 or not value:
        return f"{value:,.0f}"
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.2f}" if abs(value) >= 0.1 else f"{value:.2g}"


def share(value: float | None) -> str:
    """Rounded down, so that 100% means all."""
    return "-" if value is None else f"{math.floor(round(value * 1000, 6)) / 10:.1f}%"


def new_table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1), show_edge=False)
    table.add_column(plain(first), no_wrap=True)
    for name in others:
        table.add_column(plain(name), justify="right", no_wrap=True)
    return table


def metrics_table(metrics: dict[str, dict[str, Any]], names: Iterable[str] = LABELS) -> Table:
    columns = ["count", "mean", "min", *percentiles(metrics), "max"]
    table = new_table("", *columns)
    for name in names:
        if name in metrics:
            values = [metrics[name][column] for column in columns]
            if isinstance(metrics[name]["total"], int):
                values = [int(value) if value == int(value) else value for value in values]
            table.add_row(LABELS[name], *map(number, values))
    return table


def percentiles(metrics: dict[str, dict[str, Any]]) -> list[str]:
    return [name for name in metrics["isl"] if re.fullmatch(r"p[\d.]+", name)]


def heading(data: dict[str, Any]) -> Text:
    tokenizer = data["tokenizer"]
    counted = "the server's counts"
    if data["counts"] == "client" and tokenizer["name"]:
        counted = f"{tokenizer['name']} ({tokenizer['digest'][:12]}, {tokenizer['backend']})"
    definition = "default" if data["definition"] == "all" else data["definition"]
    return wrapped(f"{counted}, {definition} definition", style="bold")


def wrapped(text: str, label: str = "", style: str = "") -> Text:
    """Fill lines, the first of which starts with `label`."""
    filled = textwrap.TextWrapper(WIDTH, label, " " * len(label), break_long_words=False, break_on_hyphens=False)
    return Text(filled.fill(printable(text)), style)


def per_second(rates: dict[str, Any]) -> str:
    requests, tokens_in, tokens_out = (
        number(rates[f"{n}_per_s"]) for n in ("requests", "input_tokens", "output_tokens")
    )
    return f"{requests} requests/s, {tokens_in} tokens/s in, {tokens_out} tokens/s out"


def render(data: dict[str, Any]) -> RenderableType:
    from aggregator.render import report_text

    return report_text.report(data)


def warning_lines(data: dict[str, Any]) -> list[str]:
    return [printable(f"warning: {warning['code']}: {warning['message']}") for warning in data["warnings"]]


def show(renderable: RenderableType, console: Console | None = None) -> None:
    """A figure is never cut to fit: a narrow terminal wraps the line instead."""
    console = console or Console(highlight=False)
    needed = console.measure(renderable, options=console.options.update_width(10_000)).maximum
    console.size = max(console.width, needed), console.height
    console.print(renderable)


def as_text(renderable: RenderableType) -> str:
    file = io.StringIO()
    show(renderable, Console(file=file, force_terminal=False, force_jupyter=False, highlight=False))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())
