"""One request in a terminal."""

from collections.abc import Iterator
from statistics import median
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table

from aggregator.figures.words import group_name, number, some
from aggregator.render.conclusions import Line
from aggregator.render.report_text import lines
from aggregator.render.terminal import new_table, plain, wrapped

Data = dict[str, Any]
_SOURCES = {
    "client": "counted by Tokenlane",
    "server": "the server's count",
    "estimate": "an estimate",
    "file": "the file's own count",
}
_PARTS = {
    "isl": {"cached_tokens": "from the server's cache"},
    "osl": {"reasoning_tokens": "of reasoning", "tool_call_tokens": "in tool calls"},
}
_EDGE = 3
_ATTEMPTS = 10


def _is_said(row: Data, part: str) -> bool:
    """That nothing was cached is news. That a reply has no reasoning is not."""
    return part == "cached_tokens" and row[part] is not None


def _count(row: Data, name: str) -> str:
    found = ["missing" if row[name] is None else f"{some(row[name], 'token')}, {_SOURCES[row[f'{name}_source']]}"]
    found += [f"{row[part]:,} {what}" for part, what in _PARTS[name].items() if row[part] or _is_said(row, part)]
    if row[f"server_{name}"] is not None and row[f"{name}_source"] != "server":
        found.append(f"the server counted {row[f'server_{name}']:,}")
    return "; ".join(found)


def _tpot(row: Data, how: Data | None) -> Iterator[str]:
    if not how:
        yield "none: it takes tokens in two chunks, and their times"
        return
    figure = f"{number(row['tpot_ms'])} ms ({_SOURCES[row['tpot_source']]})"
    if not how["span_ms"]:
        yield figure + f", the mean of its {row['choices']} choices' own" * ((row["choices"] or 1) > 1)
    elif how["tokens"]:
        yield f"{figure} = {number(how['span_ms'])} ms from the first chunk to the last / {how['tokens']:,.10g} tokens"
        assumed = " (assumed)" * (row["first_chunk_tokens"] is None)
        yield f"those are the {row['osl']:,} of OSL, less {row['first_chunk_tokens'] or 1}{assumed} in the first chunk"
    else:
        yield f"{figure}. It is not the whole {number(how['span_ms'])} ms from the first chunk to the last over OSL:"
        if not how["reasons"]:
            yield "it takes only the tokens and chunks that belong together, as when reasoning is hidden or summarized"
    yield from how["reasons"]


def _facts(data: Data) -> Iterator[Line]:
    row = data["request"]
    ending = [row["status"], row["http_status"] and f"HTTP {row['http_status']}", row["finish_reason"]]
    yield "Status", ", ".join(filter(None, ending))
    for name in filter(row.get, ("error", "problem", "note")):
        yield name.title(), row[name]
    if row["tags"]:
        yield "Tags", group_name(row["tags"])
    yield "In flight", f"{row['in_flight']:,} as it started, itself included" if row["in_flight"] else "not known"
    yield from ((name.upper(), _count(row, name)) for name in _PARTS)
    for label, name in (("TTFT", "ttft_ms"), ("E2E", "e2e_ms")):
        yield label, "none" if row[name] is None else f"{number(row[name])} ms"
    yield from (("" if at else "TPOT", text) for at, text in enumerate(_tpot(row, data["tpot"])))
    gaps = [chunk["gap_ms"] for chunk in data["chunks"][1:]]
    usual = f", with a median gap of {number(median(gaps))} ms" if gaps else ""
    yield "Chunks", f"{len(data['chunks']):,}{usual}" if data["chunks"] else "none with a time"
    for at, it in enumerate(data["stalls"]):
        text = f"{number(it['gap_ms'])} ms before chunk {it['number']:,}, which came at {number(it['at_ms'])} ms"
        yield "" if at else "Longest stalls", text


def _chunks(data: Data) -> Table:
    """Unless all are asked for: the first, the last, and those after the longest stalls."""
    chunks = data["chunks"]
    table = new_table("Chunk", "at (ms)", "gap (ms)", "bytes or ids")
    previous = 0
    kept = chunks if data["full"] else [*chunks[:_EDGE], *data["stalls"], *chunks[-_EDGE:]]
    for place in sorted({chunk["number"] for chunk in kept}):
        if place > previous + 1:
            table.add_row("...")
        table.add_row(*map(number, chunks[(previous := place) - 1].values()))
    return table


def _attempts(attempts: list[Data], full: bool) -> Iterator[Line]:
    several = len({attempt["writer"] for attempt in attempts}) > 1
    shown = attempts if full else attempts[-_ATTEMPTS:]
    if len(shown) < len(attempts):
        yield "Attempts", f"{len(attempts):,}, of which these are the last"
    for it in shown:
        where = f" (writer {it['writer']} of {it['source']})" * several + " (shown here)" * it["shown"]
        error = f": {it['error']}" if it["error"] else ""
        yield f"Attempt {it['attempt']}", f"{it['status']} after {number(it['e2e_ms'])} ms{where}{error}"


def render(data: Data) -> RenderableType:
    row = data["request"]
    parts: list[RenderableType] = [wrapped(f"Request {row['id']} of {row['source']}", style="bold"), ""]
    parts.append(lines([*_facts(data)]))
    if len(data["attempts"]) > 1:
        parts += ["", lines([*_attempts(data["attempts"], data["full"])])]
    if data["chunks"]:
        parts += ["", _chunks(data)]
    for name in filter(data.get, ("prompt", "reply")):
        parts += ["", plain(name.title(), "bold")]
        parts += [wrapped(f"{part['role']}: {part['text']}", "  ") for part in data[name]]
    if data["no_text"]:
        parts += ["", wrapped(f"Text is missing: {data['no_text']}")]
    return Group(*parts)
