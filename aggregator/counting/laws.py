"""The laws that every row must obey, whatever dialect or file it came from. They guard against unknown shapes.

A figure that breaks one is an estimate or is missing, and the row's note says why. One more law, that all text is
accounted for, needs a reply's frames, so `streams.unread` checks it while they are read.
"""

from aggregator.model import finish_reasons
from aggregator.model.codes import Code
from aggregator.model.row import Row, remark

# Text may encode to more tokens than were generated, and a count may leave out the markers around reasoning.
_FAR_LONGER = 1.5
_SPARE_TOKENS = 12
_FASTEST_TPOT_MS = 0.1  # 10,000 tokens a second for one user
_REASON_LENGTH = 40


def enforce(row: Row, choices_asked: int | None) -> None:
    """Call this once the row has all its figures. `choices_asked` is None where the request was not kept."""
    if row.status == "failed":
        return
    _parts_fit(row, choices_asked)
    _witnesses_agree(row)
    _times_are_possible(row)
    _success_is_seen(row)


def _doubt_output(row: Row) -> None:
    row.osl_source = row.osl_source and "estimate"
    row.tpot_source = row.tpot_source and "estimate"
    row.server_tpot_source = row.server_tpot_source and "estimate"


def _parts_fit(row: Row, choices_asked: int | None) -> None:
    prompt = row.server_isl or row.isl
    if row.cached_tokens and prompt and row.cached_tokens > prompt:
        remark(row, Code.PARTS_DO_NOT_FIT, f"{row.cached_tokens:,} cached tokens in a prompt of {prompt:,}")
        row.cached_tokens = None
        if row.isl_source == "server":
            row.isl_source = "estimate"
    thoughts = row.server_reasoning_tokens
    output = row.server_osl
    if thoughts and output is not None and thoughts > output:
        remark(row, Code.PARTS_DO_NOT_FIT, f"{thoughts:,} reasoning tokens in an output of {output:,}")
        row.server_reasoning_tokens = None
        row.server_tpot_source = row.server_tpot_source and "estimate"
        if row.osl_source == "server":
            _doubt_output(row)
    if row.choices and choices_asked and row.choices > choices_asked:
        remark(row, Code.PARTS_DO_NOT_FIT, f"{row.choices:,} choices where `n` asked for {choices_asked:,}")
        _doubt_output(row)


def _witnesses_agree(row: Row) -> None:
    if row.osl is None or row.osl_source != "client":
        return
    if row.server_osl is not None and row.status == "ok":  # one that was cut short may be stale
        witness = "the server's usage"
        allowed = row.server_osl
        seen = row.osl
    elif row.max_tokens:
        # Some APIs do not hold reasoning to the limit.
        witness = "the token limit"
        allowed = row.max_tokens * (row.choices or 1)
        seen = row.osl - (row.reasoning_tokens or 0)
    else:
        return
    if seen > _FAR_LONGER * allowed + _SPARE_TOKENS:
        remark(row, Code.TEXT_TOO_LONG, f"{seen:,} tokens of text where {witness} allows {allowed:,}")
        _doubt_output(row)


def _times_are_possible(row: Row) -> None:
    """A reply that was held back also took less time to come than to begin."""
    tpot = row.tpot_ms or row.server_tpot_ms
    if tpot is None or tpot >= _FASTEST_TPOT_MS or row.first_ns is None or row.last_ns is None:
        return
    if (row.last_ns - row.first_ns) / 1e6 < (row.ttft_ms or 0):
        remark(row, Code.BUFFERED_CHUNKS)
        row.tpot_ms = row.tpot_source = row.server_tpot_ms = None
        row.server_tpot_source = "estimate"  # or `--counts server` would work it out again


def _success_is_seen(row: Row) -> None:
    if row.status == "ok" and row.finish_reason and not finish_reasons.is_finished(row.finish_reason):
        remark(row, Code.UNKNOWN_FINISH_REASON, f"the finish reason is {row.finish_reason[:_REASON_LENGTH]!r}")
        _doubt_output(row)
