"""One request in a terminal."""

from collections.abc import Iterable, Iterator
from statistics import median

from msgspec.structs import astuple
from rich.cells import cell_len, set_cell_size
from rich.console import Group, RenderableType
from rich.table import Table

from aggregator.figures.words import group_name, number, some
from aggregator.model.row import Row
from aggregator.render.layout import Line, lines
from aggregator.render.terminal import WIDTH, new_table, plain, printable, wrapped
from aggregator.report.parting import Parting
from aggregator.report.trace import Attempt, TpotWorking, TraceData, Waiting

_SOURCES: dict[str | None, str] = {
    "client": "counted by Tokenlane",
    "server": "the server's count",
    "estimate": "an estimate",
    "file": "the file's own count",
}
_EDGE = 3
_ATTEMPTS = 10
_BEFORE = 22  # characters
_NAME = 14


def _ms(value: float | None) -> str:
    return "none" if value is None else f"{number(value)} ms"


def _under(label: str, texts: Iterable[str]) -> Iterator[Line]:
    for text in texts:
        yield label, text
        label = ""


def _count(tokens: int | None, source: str | None, server: int | None, parts: dict[str, int | None]) -> str:
    found = ["missing" if tokens is None else f"{some(tokens, 'token')}, {_SOURCES[source]}"]
    found += [f"{count:,} {what}" for what, count in parts.items() if count is not None]
    if server is not None and source != "server":
        found.append(f"the server counted {server:,}")
    return "; ".join(found)


def _tpot(row: Row, how: TpotWorking | None) -> Iterator[str]:
    if not how:
        yield "none: it takes tokens in two chunks, and their times"
        return
    figure = f"{number(row.tpot_ms)} ms ({_SOURCES[row.tpot_source]})"
    if not how.span_ms:
        yield f"{figure}, the mean of its {row.choices} choices' own" if (row.choices or 1) > 1 else figure
    elif how.tokens:
        yield f"{figure} = {number(how.span_ms)} ms from the first chunk to the last / {how.tokens:,.10g} tokens"
        assumed = " (assumed)" if row.first_chunk_tokens is None else ""
        yield f"those are the {row.osl:,} of OSL, less {row.first_chunk_tokens or 1}{assumed} in the first chunk"
    else:
        yield f"{figure}. It is not the whole {number(how.span_ms)} ms from the first chunk to the last over OSL:"
        if not how.reasons:
            yield "it takes only the tokens and chunks that belong together, as when reasoning is hidden or summarized"
    yield from how.reasons


def _wait(row: Row, waiting: Waiting | None) -> Iterator[str]:
    told = {"in the server's queue": row.queue_ms, "of prefill": row.prefill_ms}
    parts = {what: ms for what, ms in told.items() if ms is not None}
    rest = (row.ttft_ms or 0) - sum(parts.values())
    if parts:
        if rest > 0:
            parts["elsewhere"] = rest
        yield ", ".join(f"{number(ms)} ms {what}" for what, ms in parts.items())
    if waiting and waiting.requests:
        others = some(waiting.requests, "other prompt")
        yield f"meanwhile {others}, of {some(waiting.tokens, 'uncached token')}, waited for a first token too"
    elif waiting:
        yield "no other prompt was waiting for its first token"


def _parted(parting: Parting, id: str) -> Iterator[RenderableType]:
    """Each text is one line, and both begin with the same few characters."""
    shared = some(parting.characters, "character")
    yield wrapped(f"This prompt parts from request {parting.earlier} after {shared}", style="bold")
    before = printable(parting.before)[-_BEFORE:]
    names = [printable(name)[:_NAME] for name in (parting.earlier, id)]
    width = max(map(cell_len, names)) + 2
    for name, rest in zip(names, (parting.theirs, parting.ours), strict=True):
        line = f"  {set_cell_size(name, width)}{before}{printable(rest) or '[the end]'}"
        yield plain(set_cell_size(line, WIDTH).rstrip())
    yield plain(f"{'^':>{3 + width + cell_len(before)}}")


def _facts(data: TraceData) -> Iterator[Line]:
    row = data.request
    ending = [row.status, f"HTTP {row.http_status}" if row.http_status else None, row.finish_reason]
    yield "Status", ", ".join(filter(None, ending))
    texts = {
        "Error": row.error,
        "Problem": row.problem,
        "Note": row.note,
        "Model": row.model,
        "Server's id": row.response_id,
    }
    for label, text in texts.items():
        if text:
            yield label, text
    if row.tags:
        yield "Tags", group_name(row.tags)
    yield "In flight", f"{row.in_flight:,} as it started, itself included" if row.in_flight else "not known"
    # That nothing was cached is news. That a reply has no reasoning is not.
    yield "ISL", _count(row.isl, row.isl_source, row.server_isl, {"from the server's cache": row.cached_tokens})
    if row.reusable_tokens is not None:
        giver = f", which request {row.reuses} gave the server" if row.reuses else ""
        yield "Reusable", f"{some(row.reusable_tokens, 'token')}{giver}"
    parts = {"of reasoning": row.reasoning_tokens or None, "in tool calls": row.tool_call_tokens or None}
    yield "OSL", _count(row.osl, row.osl_source, row.server_osl, parts)
    if row.drafted_tokens is not None:
        yield "", f"the server drafted {some(row.drafted_tokens, 'token')}, and accepted {row.accepted_tokens:,}"
    yield from _under("TTFT", [_ms(row.ttft_ms), *_wait(row, data.waiting)])
    yield "E2E", _ms(row.e2e_ms)
    yield from _under("TPOT", _tpot(row, data.tpot))
    gaps = [chunk.gap_ms or 0 for chunk in data.chunks[1:]]
    usual = f", with a median gap of {_ms(median(gaps))}" if gaps else ""
    yield "Chunks", f"{len(data.chunks):,}{usual}" if data.chunks else "none with a time"
    stalls = (f"{_ms(it.gap_ms)} before chunk {it.number:,}, which came at {_ms(it.at_ms)}" for it in data.stalls)
    yield from _under("Longest stalls", stalls)


def _chunks(data: TraceData) -> Table:
    """Unless all are asked for: the first, the last, and those after the longest stalls."""
    chunks = data.chunks
    table = new_table("Chunk", "at (ms)", "gap (ms)", "bytes or ids")
    previous = 0
    kept = chunks if data.full else [*chunks[:_EDGE], *data.stalls, *chunks[-_EDGE:]]
    for place in sorted({chunk.number for chunk in kept}):
        if place > previous + 1:
            table.add_row("...")
        table.add_row(*map(number, astuple(chunks[place - 1])))
        previous = place
    return table


def _attempts(attempts: list[Attempt], full: bool) -> Iterator[Line]:
    several = len({attempt.writer for attempt in attempts}) > 1
    shown = attempts if full else attempts[-_ATTEMPTS:]
    if len(shown) < len(attempts):
        yield "Attempts", f"{len(attempts):,}, of which these are the last"
    for it in shown:
        where = f" (writer {it.writer} of {it.source})" if several else ""
        if it.shown:
            where += " (shown here)"
        error = f": {it.error}" if it.error else ""
        yield f"Attempt {it.attempt}", f"{it.status} after {number(it.e2e_ms)} ms{where}{error}"


def render(data: TraceData) -> RenderableType:
    row = data.request
    parts: list[RenderableType] = [
        wrapped(f"Request {row.id} of {row.source}", style="bold"),
        "",
        lines([*_facts(data)]),
    ]
    if len(data.attempts) > 1:
        parts += ["", lines([*_attempts(data.attempts, data.full)])]
    if data.parting:
        parts += ["", *_parted(data.parting, row.id)]
    if data.no_parting:
        parts += ["", wrapped(f"The prompt cannot be set beside earlier ones: {data.no_parting}")]
    if data.chunks:
        parts += ["", _chunks(data)]
    for title, passages in (("Prompt", data.prompt), ("Reply", data.reply)):
        if passages:
            parts += ["", plain(title, "bold"), *(wrapped(f"{it.role}: {it.text}", "  ") for it in passages)]
    if data.no_text:
        parts += ["", wrapped(f"Text is missing: {data.no_text}")]
    return Group(*parts)
