"""What only some rows need, kept off the default path: a tool's outline of a reply, and other definitions' counts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aggregator.counting.measure import Counts, Measurement
from aggregator.counting.recounts import RECOUNTS
from aggregator.model import caveats
from aggregator.model.record import Outline, Record
from aggregator.model.row import Row


class Amended:
    """A `Measurement`, whose row is then corrected and added to."""

    def __init__(self, record: Record, row: Row, batch: list[Any], definitions: Sequence[str]) -> None:
        self.record, self.row = record, row
        self._plain = Measurement(record, row, batch)
        self._recounts = [] if record.problem else [RECOUNTS[name](record, batch) for name in definitions]
        self.times: Sequence[int] = ()
        self.sizes: Sequence[int] = ()

    def finish(self, counts: Counts) -> None:
        record, row = self.record, self.row
        self._plain.finish(counts)
        self.times, self.sizes = self._plain.times, self._plain.sizes
        if outline := record.outline:
            marks = list(outline.caveats)
            if not record.problem:
                _count(row, outline, marks)
            self.times = _time(row, outline)
            self.sizes = _shares(row.output_bytes or len(self.times), len(self.times))
            row.caveats = " ".join(marks) or None
        for recount in self._recounts:
            recount(row, counts)


def _count(row: Row, outline: Outline, marks: list[str]) -> None:
    """The file's figures stand in where it has no text."""
    row.file_isl, row.file_osl = outline.isl, outline.osl
    if row.isl is None and outline.isl is not None and caveats.NO_PROMPT in marks:
        row.isl, row.isl_source = outline.isl, "file"
    if row.osl is None and outline.osl is not None and caveats.NO_REPLY in marks:
        row.osl, row.osl_source = outline.osl, "file"
    # A chunk has a token at least. The margin is for text that encodes shorter than it was generated.
    elif outline.partial and row.osl is not None and row.server_osl and len(outline.times) > row.osl * 1.1 + 2:
        row.osl, row.osl_source = row.server_osl, "server"
        marks.append(caveats.PARTIAL_REPLY)
    if outline.partial:
        row.reasoning_tokens = row.tool_call_tokens = None
    if row.reasoning_tokens is None:
        row.reasoning_tokens = outline.reasoning
    if row.isl is not None and row.osl is not None and row.e2e_ms is not None:
        row.problem = None


def _time(row: Row, outline: Outline) -> list[int]:
    """Replace the row's timing with the outline's, and return the chunks' times if all are known."""
    times, marks, start = sorted(set(outline.times)), outline.caveats, row.start_ns or 0
    row.chunks = row.first_ns = row.last_ns = row.ttft_ms = row.first_answer_ms = row.tpot_ms = row.tpot_source = None
    if caveats.NO_START in marks:
        row.start_ns, row.end_ns, row.window_ns = None, None, outline.window_ns
    if caveats.NO_FIRST_TEXT in marks or not times:
        row.first_chunk_tokens = None
    if times and times[0] < start:
        row.e2e_ms, row.problem = None, "its first chunk is before its start; the clock may have been set back"
    if not times or row.e2e_ms is None:
        return []
    last = (row.end_ns or 0) if caveats.NO_LAST_TIME in marks else times[-1]
    row.first_ns, row.last_ns, row.ttft_ms = times[0], last, (times[0] - start) / 1e6
    if outline.answer_ns is not None:
        row.first_answer_ms = (outline.answer_ns - start) / 1e6
    hidden = row.server_reasoning_tokens if row.osl_source == "server" and not row.reasoning_tokens else None
    first = row.first_chunk_tokens
    if last > times[0] and (later := (row.osl or 0) - (hidden or 0) - (1 if first is None else first)) >= 1:
        guessed = first is None or caveats.NO_LAST_TIME in marks or caveats.UNTIMED in marks
        row.tpot_ms, row.tpot_source = (last - times[0]) / 1e6 / later, "estimate" if guessed else row.osl_source
    if caveats.NO_GAPS in marks:
        return []
    row.chunks = len(times)
    return times


def _shares(total: int, count: int) -> list[int]:
    """No outline has each chunk's length, so the chunks share the reply evenly."""
    each, more = divmod(total, count or 1)
    return [each + 1] * more + [each] * (count - more) if count else []
