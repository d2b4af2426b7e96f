"""Write a row's latencies, whether its times come from a stream or from a tool's file."""

from aggregator.figures import formulas
from aggregator.model.record import elapsed_ms
from aggregator.model.row import Row


def set_chunk_times(row: Row, start_ns: int, first_ns: int, last_ns: int, answer_ns: int | None) -> None:
    row.first_ns = first_ns
    row.last_ns = last_ns
    row.ttft_ms = elapsed_ms(start_ns, first_ns)
    row.first_answer_ms = None if answer_ns is None else elapsed_ms(start_ns, answer_ns)


def set_tpot(row: Row, span_ms: float, guessed: bool = False) -> None:
    """Call this once the row has its counts. `guessed` says that the span is not exact."""
    tokens: float = row.osl or 0
    if row.osl_source == "server":
        tokens = formulas.sent_tokens(tokens, row.reasoning_tokens, row.server_reasoning_tokens)
    if (pace := formulas.tpot_ms(span_ms, formulas.later_tokens(tokens, row.first_chunk_tokens, row.choices))) > 0:
        row.tpot_ms = pace
        row.tpot_source = "estimate" if guessed or row.first_chunk_tokens is None else row.osl_source
