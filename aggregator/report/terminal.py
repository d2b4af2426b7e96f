"""A report as a terminal shows it."""

from __future__ import annotations

import io
import re
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

LABELS = {
    "isl": "ISL (tokens)",
    "osl": "OSL (tokens)",
    "ttft_ms": "TTFT (ms)",
    "tpot_ms": "TPOT (ms)",
    "e2e_ms": "E2E (ms)",
    "chunk_gap_ms": "Chunk gap (ms)",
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
    if isinstance(value, int) or abs(value) >= 10_000:
        return f"{value:,.0f}"
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.2f}" if abs(value) >= 0.1 else f"{value:.2g}"


def new_table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1), show_edge=False)
    table.add_column(plain(first), no_wrap=True)
    for name in others:
        table.add_column(plain(name), justify="right", no_wrap=True)
    return table


def metrics_table(metrics: dict[str, dict[str, Any]]) -> Table:
    percentiles = [name for name in metrics["isl"] if re.fullmatch(r"p[\d.]+", name)]
    columns = ["count", "mean", "min", *percentiles, "max"]
    table = new_table("", *columns)
    for name, label in LABELS.items():
        if name in metrics:
            table.add_row(label, *(number(metrics[name][column]) for column in columns))
    return table


def heading(data: dict[str, Any]) -> Text:
    tokenizer = data["tokenizer"]
    counted = "the server's counts"
    if data["counts"] == "client" and tokenizer["name"]:
        counted = f"{tokenizer['name']} ({tokenizer['digest'][:12]}, {tokenizer['backend']})"
    return plain(f"{counted}, {data['definition']} definition", "bold")


def totals(data: dict[str, Any]) -> Table:
    requests, rates, metrics = data["requests"], data["throughput"], data["metrics"]
    shown = [f"{n:,} {name}" for name, n in requests.items() if n or name in ("total", "ok", "failed")]
    lines = Table.grid(padding=(0, 2))
    lines.add_row("Requests", ", ".join(shown))
    lines.add_row("Tokens", f"{number(metrics['isl']['total'])} in, {number(metrics['osl']['total'])} out")
    lines.add_row("Duration", f"{number(rates['duration_s'])} s")
    lines.add_row("Throughput", per_second(rates))
    return lines


def per_second(rates: dict[str, Any]) -> str:
    requests, tokens_in, tokens_out = (
        number(rates[f"{n}_per_s"]) for n in ("requests", "input_tokens", "output_tokens")
    )
    return f"{requests} requests/s, {tokens_in} tokens/s in, {tokens_out} tokens/s out"


def render(data: dict[str, Any]) -> RenderableType:
    parts: list[RenderableType] = [heading(data), "", metrics_table(data["metrics"]), "", totals(data)]
    if not data["complete"]:
        parts += ["", Text("INCOMPLETE: see the warnings", "bold red")]
    return Group(*parts)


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
