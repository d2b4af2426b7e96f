"""The facts about one request. Reports are functions of these alone."""

import msgspec

from aggregator.model.record import elapsed_ms


class Row(msgspec.Struct, kw_only=True, gc=False):
    """One row of the `requests` table. A value that does not exist is None, never 0."""

    id: str
    status: str  # ok, failed or unfinished; in storage also unreadable, for input that is no request
    isl: int | None = None
    osl: int | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None
    first_answer_ms: float | None = None
    isl_source: str | None = None  # client, server, estimate, or file for a tool's own count
    osl_source: str | None = None
    tpot_source: str | None = None
    reasoning_tokens: int | None = None
    tool_call_tokens: int | None = None
    first_chunk_tokens: int | None = None
    server_isl: int | None = None
    server_osl: int | None = None
    server_reasoning_tokens: int | None = None
    cached_tokens: int | None = None
    server_tpot_ms: float | None = None  # TPOT by the server's count
    server_tpot_source: str | None = None  # null where the first release, or a file's own times, made the row
    # The server's own account.
    queue_ms: float | None = None
    prefill_ms: float | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    model: str | None = None
    response_id: str | None = None
    max_tokens: int | None = None
    requested_choices: int | None = None
    choices: int | None = None
    chunks: int | None = None
    output_bytes: int | None = None
    finish_reason: str | None = None
    http_status: int | None = None
    error: str | None = None
    error_code: str | None = None
    problem: str | None = None  # why a figure is missing
    note: str | None = None  # what to know of a figure that is there; `caveats` has its code
    isl_agrees_with: str | None = None  # where ISL is not the server's and was checked: whose rules give that count
    scheduled_ns: int | None = None
    start_ns: int | None = None
    first_ns: int | None = None
    last_ns: int | None = None
    end_ns: int | None = None
    tags: dict[str, str] = {}
    caveats: str | None = None  # of `model.codes`, between spaces
    window_ns: int | None = None  # how long its run took, where its file has that and no start times
    file_isl: int | None = None  # as the tool that wrote its file counted
    file_osl: int | None = None
    file_summary: str | None = None  # on a run's first row: that tool's own figures for the run, as JSON
    # Counted only where the run names that definition.
    aiperf_isl: int | None = None
    aiperf_osl: int | None = None
    mlperf_osl: int | None = None
    mlperf_later_tokens: int | None = None  # after the first chunk
    backend: str | None = None
    writer: str = ""
    seq: int = 0
    source: str | None = None  # added when rows are read


class Hashes(msgspec.Struct, gc=False):
    """What is stored beside a row, so that it can be matched with others without its text."""

    marks: bytes | None = None  # of its prompt's tokens and then its reply's: see `shards.engines.prints`
    prompt_hash: int | None = None  # the chain at the prompt's end; None if only a start of the prompt is known
    cache_scope: int = 0  # of its model and `cache_salt`; null only in the rows of an earlier release
    message_hashes: bytes | None = None  # a u64 of the messages before each of an assistant's, and one of them all


def remark(row: Row, code: str, note: str | None = None) -> None:
    row.caveats = f"{row.caveats} {code}" if row.caveats else code
    row.note = "; ".join(filter(None, [row.note, note])) or None


def set_chunk_times(row: Row, start_ns: int, first_ns: int, last_ns: int, answer_ns: int | None) -> None:
    row.first_ns = first_ns
    row.last_ns = last_ns
    row.ttft_ms = elapsed_ms(start_ns, first_ns)
    row.first_answer_ms = None if answer_ns is None else elapsed_ms(start_ns, answer_ns)
