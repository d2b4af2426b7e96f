"""Complete a row from what a tool's file says of a reply whose stream it did not keep."""

from aggregator.figures import tpot
from aggregator.figures.formulas import first_of, sent_tokens
from aggregator.model.codes import Code
from aggregator.model.record import Outline, clearly_more
from aggregator.model.row import Row, set_chunk_times


def apply(row: Row, outline: Outline, counted: bool) -> tuple[list[int], list[int]]:
    """Return the chunks' times and sizes. The file has no size for each, so they share the reply evenly."""
    marks = list(dict.fromkeys([*(row.caveats or "").split(), *outline.caveats]))
    if counted:
        _count(row, outline, marks)
    times = _time(row, outline, marks)
    if Code.CONTENT_CHUNKS_ONLY in marks and row.osl is not None and clearly_more(row.server_osl or 0, row.osl):
        # OSL takes in the reasoning and calls that only the server counted. TPOT stays that of the timed content.
        marks.append(Code.PARTIAL_REPLY_TEXT)
        row.osl = row.server_osl
        row.osl_source = "server"
        row.reasoning_tokens = row.tool_call_tokens = None
        row.tpot_source = row.tpot_source and "estimate"
    if Code.NO_START_TIMES in marks and outline.window_ns is None:
        marks.append(Code.NO_DURATION)
    row.caveats = " ".join(marks) or None
    if not times:
        return [], []
    each, more = divmod(row.output_bytes or len(times), len(times))
    return times, [each + 1] * more + [each] * (len(times) - more)


def _count(row: Row, outline: Outline, marks: list[str]) -> None:
    """The file's figures stand in where it has no text."""
    row.file_isl = outline.isl
    row.file_osl = outline.osl
    if row.isl is None and outline.isl is not None and Code.NO_PROMPT_TEXT in marks:
        row.isl = outline.isl
        row.isl_source = "file"
    # The best length that needs no text, and its source.
    lengths = (row.server_osl, "server"), (outline.likely_osl, "estimate"), (outline.osl, "file")
    length = next((each for each in lengths if each[0] is not None), (None, None))
    if Code.NO_OUTPUT in marks:
        row.osl = row.osl_source = None
    elif row.osl is None:
        if Code.NO_REPLY_TEXT in marks:
            row.osl, row.osl_source = length
        elif Code.MAYBE_REQUESTED_LENGTH in marks:
            row.osl, row.osl_source = length
            marks.append(Code.NOT_RECOUNTED)
    # A chunk has a token at least.
    elif outline.partial and length[0] and clearly_more(max(len(outline.times), row.server_osl or 0), row.osl):
        row.osl, row.osl_source = length
        marks.append(Code.PARTIAL_REPLY_TEXT)
    if outline.partial:
        row.reasoning_tokens = row.tool_call_tokens = None
    if row.reasoning_tokens is None:
        row.reasoning_tokens = outline.reasoning
    if Code.NO_CHUNK_OR_TEXT in marks:
        row.problem = Code.NO_CHUNK_OR_TEXT.message
    elif row.isl is not None and (row.osl is not None or Code.NO_OUTPUT in marks) and row.e2e_ms is not None:
        row.problem = None


def _set_tpot(row: Row, outline: Outline, marks: list[str], times: list[int]) -> None:
    """Find the tokens that these chunks held."""
    chunks = len(set(outline.times))
    seen = row.osl if row.osl_source == "client" else outline.likely_osl
    source: str | None = "estimate"
    if outline.partial and row.osl is not None and clearly_more(chunks, row.osl):
        ms = tpot.over(times, chunks, 1)  # no count covers all these chunks, so each is taken as one token
    elif seen and not outline.partial and Code.NO_CHUNK_TIMES in marks and clearly_more(row.server_osl or 0, seen):
        # The times are those of the text, so tokens that only the server's count has are no part of TPOT.
        marks.append(Code.UNSEEN_TOKENS)
        ms = tpot.over(times, seen, 1)
    else:
        tokens: float = row.osl or 0
        if row.osl_source == "server":
            tokens = sent_tokens(tokens, row.reasoning_tokens, row.server_reasoning_tokens)
        ms = tpot.over(times, tokens, first_of(row.first_chunk_tokens, row.choices))
        if row.first_chunk_tokens is not None and {Code.NO_LAST_CHUNK_TIME, Code.UNTIMED_OUTPUT}.isdisjoint(marks):
            source = row.osl_source
    if ms > 0:
        row.tpot_ms = ms
        row.tpot_source = source
    if Code.UNSEEN_TOKENS in marks:
        row.server_tpot_ms = row.tpot_ms
        row.server_tpot_source = "estimate"


def _time(row: Row, outline: Outline, marks: list[str]) -> list[int]:
    """Replace the row's timing with the outline's, and return the chunks' times if all are known."""
    times = sorted(set(outline.times))
    start = row.start_ns or 0
    end = row.end_ns or 0
    row.chunks = row.first_ns = row.last_ns = row.ttft_ms = row.first_answer_ms = None
    row.tpot_ms = row.tpot_source = row.server_tpot_ms = row.server_tpot_source = None
    if Code.NO_START_TIMES in marks or Code.SAMPLED_REQUESTS in marks:
        row.start_ns = row.end_ns = None
        row.window_ns = outline.window_ns
    if Code.NO_LATENCY in marks:
        row.e2e_ms = None
    if Code.NO_FIRST_CHUNK_TEXT in marks or outline.first_tokens or not times:
        row.first_chunk_tokens = outline.first_tokens
    if times and times[0] < start:
        row.e2e_ms = None
        row.problem = "its first chunk is before its start; the clock may have been set back"
    if not times or row.e2e_ms is None:
        return []
    last = end if Code.NO_LAST_CHUNK_TIME in marks else times[-1]
    set_chunk_times(row, start, times[0], last, outline.answer_ns)
    _set_tpot(row, outline, marks, [times[0], last])
    if Code.NO_CHUNK_TIMES in marks:
        return []
    row.chunks = len(times)
    return times
