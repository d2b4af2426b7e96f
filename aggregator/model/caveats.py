"""What a tool's file lacks. A reader marks each request with codes, and a report warns once of each code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

NO_PROMPT = "no_prompt_text"
NO_REPLY = "no_reply_text"
PARTIAL_REPLY = "partial_reply_text"
CONTENT_ONLY = "content_chunks_only"
NO_FIRST_TEXT = "no_first_chunk_text"
NO_LAST_TIME = "no_last_chunk_time"
NO_GAPS = "no_chunk_times"
NO_TIMES = "no_output_times"
UNTIMED = "untimed_output"
NO_START = "no_start_times"
NO_END = "no_end_times"
MAYBE_ASKED = "maybe_requested_length"
FROM_WARM_UP = "began_in_warm_up"
LEVELS = "several_load_levels"

_MESSAGES = {
    NO_PROMPT: "the file has no prompt for {some}, so ISL is the file's figure and not a recount",
    NO_REPLY: "the file has no reply text for {some}, so OSL is the file's figure and not a recount",
    PARTIAL_REPLY: "{some} had more chunks than the file's text has tokens, as when reasoning or tool calls are "
    "left out, so OSL is the file's figure and not a recount",
    CONTENT_ONLY: "the file has only the content chunks of {some}, so OSL lacks any reasoning and tool calls; keep "
    "`response` in per_request_fields",
    NO_FIRST_TEXT: "the file does not say what the first chunk of {some} held; a TPOT that needs it takes one token, "
    "and is an estimate",
    NO_LAST_TIME: "the file has no time for the last chunk of {some}; a TPOT that needs it takes the end, and is an "
    "estimate. MLPerf writes the times of text, but not of tool calls, under stream_all_chunks",
    NO_GAPS: "the file has no time for each chunk of {some}, so they have no chunk gaps",
    NO_TIMES: "the file has no chunk times for {some}, so they have no TTFT or TPOT; keep `info` in per_request_fields",
    UNTIMED: "the file has no times for the reasoning or tool calls of {some}, so TTFT is the first content's and "
    "TPOT is an estimate",
    NO_START: "the file has no start times for {some}, so they are in no time slice, and throughput takes the "
    "file's own duration",
    NO_END: "the file has no end time for {some}, so E2E ends at the last chunk",
    MAYBE_ASKED: "SGLang's output length is the requested maximum where the server sent no usage, which the file "
    "does not mark; it stands as the server's OSL for {some}",
    FROM_WARM_UP: "{some} began to answer during warm-up and ended after it; GuideLLM keeps those, except in TTFT",
    LEVELS: "the file has several load levels, and these figures mix them; see each with --by run",
}


def warnings(marks: Iterable[tuple[str | None, int]]) -> list[tuple[str, str]]:
    """From each value of the `caveats` column and its number of rows, return codes and messages."""
    rows: Counter[str] = Counter()
    for codes, count in marks:
        rows.update(dict.fromkeys((codes or "").split(), count))
    return [
        (code, message.format(some=f"{count:,} request{'s' * (count != 1)}"))
        for code, message in _MESSAGES.items()
        if (count := rows[code])
    ]
