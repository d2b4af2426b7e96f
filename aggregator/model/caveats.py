"""What a tool's file lacks. A reader marks each request with codes, and a report warns once of each code."""

from collections import Counter
from collections.abc import Iterable

from aggregator.model.warnings import Notice
from aggregator.model.words import some
from shards.inputs import DROPPED

NO_PROMPT = "no_prompt_text"
NO_REPLY = "no_reply_text"
PARTIAL_REPLY = "partial_reply_text"
CONTENT_ONLY = "content_chunks_only"
NO_FIRST_TEXT = "no_first_chunk_text"
NO_LAST_TIME = "no_last_chunk_time"
NO_GAPS = "no_chunk_times"
NO_TIMES = "no_output_times"
UNTIMED = "untimed_output"
FRAME_TIMES = "frame_times_only"
NO_START = "no_start_times"
NO_DURATION = "no_duration"
NO_END = "no_end_times"
MAYBE_ASKED = "maybe_requested_length"
FEWER_CAME = "fewer_tokens_than_listed"
NOT_RECOUNTED = "not_recounted"
ONLY_ASKED = "requested_lengths"
UNSEEN = "unseen_tokens"
OWN_COUNTS = "unmarked_counts"
NO_LATENCY = "no_latency"
NOT_STREAMED = "not_streamed"
SAMPLED = "sampled_requests"
FROM_WARM_UP = "began_in_warm_up"
LEVELS = "several_load_levels"
PROXY_LATE = "proxy_late"
# These have no warning of their own.
NOTHING_CAME = "no_chunk_or_text"  # the row's `problem` says so
ALL_QUEUED = "queued_at_once"  # a closed loop, in which waiting for a slot is not being late
TPOT_FROM_FIRST = "tpot_from_first_token"  # as GuideLLM 0.3 defines it
# These come with a `note` in the row, which their warning quotes.
MESSAGE_DROPPED = DROPPED
PROMPT_ESTIMATED = "prompt_estimated"
UNKNOWN_API = "unknown_api"
# These are about a reply, whatever it was read from. `pace.py` has those about its TPOT.
NO_OUTPUT = "no_output"  # by nature, as for embeddings
INLINE_REASONING = "inline_reasoning"
MISSING_CHOICES = "missing_choices"
STOPPED_EARLY = "stopped_early"
# Each names a law that the row breaks: see `counting.laws`.
PARTS_DO_NOT_FIT = "parts_do_not_fit"
TEXT_TOO_LONG = "text_too_long"
BUFFERED = "buffered_chunks"
UNKNOWN_ENDING = "unknown_finish_reason"
IN_DOUBT = PARTS_DO_NOT_FIT, TEXT_TOO_LONG, UNKNOWN_ENDING  # the server's OSL is no surer than the client's

_ESTIMATE = "Where TPOT needs that, it is an estimate"
MESSAGES = {
    NO_PROMPT: "the file has no prompt for {some}, so ISL is the file's own figure and was not checked",
    NO_REPLY: "the file has no reply text for {some}, so OSL is the file's own figure and was not checked",
    PARTIAL_REPLY: "{some} had more tokens or chunks than the file's text has tokens, as when the file leaves out "
    "reasoning or tool calls, so OSL is the file's own figure and was not checked",
    CONTENT_ONLY: "the file has only the content chunks of {some}, so reasoning and tool calls are in OSL only where "
    "the server's count shows them; keep `response` in per_request_fields",
    NO_FIRST_TEXT: f"the file does not say what the first chunk of {{some}} held. {_ESTIMATE}: the chunk is assumed to "
    "hold one token",
    NO_LAST_TIME: f"the file has no time for the last chunk of {{some}}. {_ESTIMATE}: the request's end is used. "
    "In MLPerf, stream_all_chunks saves the times of text chunks, though not those of tool calls",
    NO_GAPS: "the file has no time for each chunk of {some}, so they have no chunk gaps",
    NO_TIMES: "the file has no chunk times for {some}, so they have no TTFT or TPOT; keep `info` in per_request_fields",
    UNTIMED: "the file has no times for the reasoning or tool calls of {some}, so TTFT runs to the first content, and "
    "TPOT is an estimate",
    FRAME_TIMES: "the file times each frame of {some}, but does not say which held text. TTFT runs to the first frame, "
    "which a server may send before any token, and TPOT is an estimate",
    NO_START: "the file has no start times for {some}, so they are in no time slice, and throughput uses the duration "
    "that the file gives",
    NO_DURATION: "the file has no usable duration for the run of {some}, so there is no throughput",
    NO_END: "the file has no end time for {some}, so E2E ends at the last chunk",
    MAYBE_ASKED: "SGLang's lengths for {some} may be only those that were requested: the file does not say whether the "
    "server sent usage",
    NOT_RECOUNTED: "the file has the reply text of {some}, but OSL was not counted from it; name a tokenizer with -t",
    ONLY_ASKED: "the server sent no usage for {some}, so GuideLLM wrote the lengths that it had asked for. They are "
    "marked as the file's, and are not audited",
    FEWER_CAME: "{some} received clearly fewer tokens than the length in the file, which may be the requested maximum. "
    "OSL is the count of the text or, without a tokenizer, an estimate from the number of chunks",
    UNSEEN: "the file's count for {some} is clearly more than its text holds. The tool may have passed over "
    "reasoning, as GuideLLM does before 0.7, so that TTFT runs to the first content. Or the count is only the "
    "requested length. TPOT covers the tokens of the text",
    OWN_COUNTS: "the file does not say whether the counts of {some} are the server's, so they are marked as the "
    "file's, even under --counts server",
    NO_LATENCY: "the file has no latency for {some}, so they have no E2E",
    NOT_STREAMED: "{some} came in one piece, as without streaming, so they have an E2E but no TTFT or TPOT",
    SAMPLED: "the file keeps only a sample of a benchmark's requests ({some}), so latencies are those of the sample, "
    "and there is no throughput and no time slice",
    FROM_WARM_UP: "{some} began to answer during warm-up and ended after it. GuideLLM counts those in every figure but "
    "TTFT",
    PROXY_LATE: "the proxy ran late for over 5% of the time of {some}, so their TTFT and TPOT include its own delay. "
    "Add --workers, or give it CPUs of its own",
    LEVELS: "the file has several load levels, and these figures mix them; see each with --by run",
}


def warnings(marks: Iterable[tuple[str, int]]) -> list[Notice]:
    """Take each value of the `caveats` column with its number of rows."""
    rows: Counter[str] = Counter()
    for codes, count in marks:
        rows.update(dict.fromkeys(codes.split(), count))
    return [Notice(code, message.format(some=some(rows[code]))) for code, message in MESSAGES.items() if rows[code]]
