"""The table of codes: every warning of a report, every caveat of a row, and every reason why a request failed.

A code is its own text, so `Code.BACKLOG == "backlog"`. Calling one fills in its message, and gives a warning.
"""

from enum import Enum, StrEnum, auto
from typing import Self

import msgspec


class Kind(Enum):
    WARNING = auto()  # a rule of the report raises it
    INCOMPLETE = auto()  # as a warning, and the report is then incomplete
    CAVEAT = auto()  # it is in the `caveats` of rows, and a report warns of it once
    GUESS = auto()  # it is in `caveats`, and says why the row's TPOT is an estimate
    MARK = auto()  # it is in `caveats`, and only other rules read it
    ERROR = auto()  # it is a row's `error_code`


class Notice(msgspec.Struct, frozen=True):
    """One warning of a report. `code` is stable and meant for programs."""

    code: str
    message: str

    @property
    def incomplete(self) -> bool:
        return Code(self.code).kind is Kind.INCOMPLETE


class Code(StrEnum):
    """A caveat's message may name `requests`, their `ids`, and `why`, which is their rows' `note`."""

    message: str
    kind: Kind

    def __new__(cls, code: str, message: str = "", kind: Kind = Kind.WARNING) -> Self:
        member = str.__new__(cls, code)
        member._value_ = code
        member.message = message
        member.kind = kind
        return member

    def __call__(self, **values: object) -> Notice:
        return Notice(self.value, self.message.format(**values))

    # Something is missing from the report.
    BACKLOG = "backlog", "{requests} not counted yet{cause}; finish with: tokenlane drain RUN", Kind.INCOMPLETE
    DROPPED = (
        "dropped",
        "{requests} dropped: the disk was full or too slow, or the run could not be written",
        Kind.INCOMPLETE,
    )
    WRITER_DIED = (
        "writer_died",
        "{writer} ended without closing its journal. Its open requests are missing, and so are any that ended in "
        "its last second",
        Kind.INCOMPLETE,
    )
    WRITER_DAMAGED = (
        "writer_damaged",
        "{writer}: its {fault}, so requests may be missing, or placed wrongly in time; restore it",
        Kind.INCOMPLETE,
    )
    WRITER_OPEN = (
        "writer_open",
        "{writer} is still running; wait for it with: tokenlane drain RUN --follow",
        Kind.INCOMPLETE,
    )
    TORN_RECORD = (
        "torn_record",
        "the journal or rows of {writer} are cut short or damaged: {records} lost",
        Kind.INCOMPLETE,
    )
    UNREADABLE = "unreadable", "{what}: {why}", Kind.INCOMPLETE
    UNCOUNTED = "uncounted", "{what}: {why}", Kind.INCOMPLETE
    NO_REQUESTS = "no_requests", "{why}", Kind.INCOMPLETE
    COMMAND_FAILED = "command_failed", "{what}, so the test may have been cut short", Kind.INCOMPLETE
    SELECTION_REFUSED = (
        "selection_refused",
        "{why}. This report covers all requests, and has no groups",
        Kind.INCOMPLETE,
    )

    # The report is complete, but a figure may mislead.
    COUNT_MISMATCH = "count_mismatch", "the client and the server disagree: {seen}. Likely cause: {cause}"
    SERVER_RULES = (
        "server_rules",
        "ISL is not the server's count for {requests}, since a server changes a prompt before it counts it: "
        "{advice}. Pass that flag, adding --recount for a stored run",
    )
    SUMMARY_DIFFERS = (
        "summary_differs",
        "the summary of {source} is over 1% from what its requests give under --definition {definition}: "
        "{differences}. The tool may be a fork or a release with other formulas, may leave some requests out, or "
        "may count tokens that never came. This report uses the requests",
    )
    NONE_OK = (
        "none_ok",
        "no request succeeded ({failed:,} failed, {unfinished:,} unfinished), so there are no statistics; {advice}",
    )
    OPEN_REQUESTS = "open_requests", "{requests} still open, and left out of this report"
    FEW_REQUESTS = (
        "few_requests",
        "too few requests for a stable {percentiles}: {there_are}. Send at least {needed:,}, or choose other "
        "--percentiles",
    )
    BEHIND_SCHEDULE = (
        "behind_schedule",
        "the runner fell behind its schedule: {late:,} of {requests} went over {allowed:,.0f} ms late, the worst "
        "by {worst:,.0f} ms. TTFT and E2E leave that wait out, and scheduled_ttft_ms and scheduled_e2e_ms include "
        "it. Use those, or give the runner more connections or processes",
    )
    SHORT_REPLIES = (
        "short_replies",
        "{short:,} of {requests} got under half the tokens asked for: on average {asked:,.0f} requested, "
        "{got:,.0f} returned{reasons}. If the test needs replies of that length, send ignore_eos or min_tokens. "
        "If the limit is only a cap, publish the measured OSL and not the limit",
    )
    LARGE_CHUNKS = (
        "large_chunks",
        "a chunk carries {each:,.1f} tokens on average, so the chunk gap is not the time between tokens, and TTFT "
        "waits for a whole chunk. Use TPOT for the time between tokens. A proxy that buffers, or the server's "
        "stream interval, may be the cause",
    )
    WARM_CACHE = (
        "warm_cache",
        "the server reused {cached} of the prompts' tokens, and this run could have given it only {reusable}; see "
        "{requests} ({ids}). Its cache was warm from before, so TTFT is flattered. Empty the cache or restart the "
        "server, or send new prompts",
    )
    CACHE_MISSED = (
        "cache_missed",
        "the server reused {cached} of the prompts' tokens, though it could have reused {reusable}; see {requests} "
        "({ids}). Check that its prefix cache is on and large enough, and that a conversation stays on one replica",
    )
    PROMPTS_REPEAT = (
        "prompts_repeat",
        "{repeated:,} of {requests} ({ids}) send a whole prompt that was sent before, so their TTFT may measure the "
        "server's cache. Use more prompts, and another seed at each level, or turn the cache off",
    )
    HIDDEN_REASONING = (
        "hidden_reasoning",
        "the server counted {tokens} that it did not send. The time that they took is part of TTFT, not of TPOT. {osl}",
    )
    ESTIMATES = "estimates", "{figures}: {why}. The columns isl_source, osl_source and tpot_source say which"
    SERVER_COUNTS = (
        "server_counts",
        "{figures}: the client cannot count these, as with an image or a history that the server holds. The "
        "columns isl_source and osl_source say which",
    )
    NO_FINISH_REASON = (
        "no_finish_reason",
        "{requests} ({ids}) ended with no finish reason, though others have one, and may have been cut short. To "
        "leave them out, pass --where 'finish_reason is not null'",
    )
    SEVERAL_LOAD_LEVELS = (
        "several_load_levels",
        "the requests are a sweep of {levels:,} load levels, so they have no throughput or timeline in common, "
        "and their latencies mix the levels; see each with {flags}",
    )
    SEPARATE_RUNS = (
        "separate_runs",
        "the requests are {tests:,} separate tests, {why}, so they have no throughput or timeline in common; see "
        "each with {flags}",
    )
    WARMUP_TOO_LONG = (
        "warmup_too_long",
        "the warm-up, {warmup}, leaves no request of {groups}, so they are in no figure; shorten it",
    )
    SLICES_WIDENED = (
        "slices_widened",
        "slices are {width:g} s wide, since a report holds at most {most:,}; for finer ones, choose a part of the "
        "run with --where",
    )
    CLOCK_SKEW = (
        "clock_skew",
        "the writers ran on {clocks} machines, or across restarts of one. If their wall clocks differ, throughput "
        "is off by that share of the test. Latencies are not affected",
    )
    NO_CLOCK_ANCHOR = (
        "no_clock_anchor",
        "times in {sources} are not wall-clock times, so the inputs may not line up. Their joint throughput is "
        "right only if one clock timed them all; otherwise use --by source",
    )
    BACKEND_FALLBACK = "backend_fallback", "{why}"

    # Of a comparison.
    TOKENIZERS_DIFFER = (
        "tokenizers_differ",
        "A is counted with {a} and B with {b}, so their TPOT and tokens/s cannot be compared; to count both "
        "alike, pass {flags}",
    )
    WORKLOADS_DIFFER = "workloads_differ", "{differences}: a change may come from the workload, not the server"
    FAILURES_DIFFER = (
        "failures_differ",
        "{a:.1%} of A's requests failed or were unfinished, and {b:.1%} of B's. Latencies leave them out, so "
        "compare goodput too, with --slo",
    )
    GROUPS_DIFFER = (
        "groups_differ",
        "only one side has {groups}; group by a tag whose values both runs share, or pair tests in order of time "
        "with --by test_number",
    )
    DRIFT = (
        "drift",
        "{side}'s {metric} moves so much over the run that the intervals are wide; compare its stages with --by, "
        "or cut its start with --warmup",
    )
    GATE_UNJUDGED = "gate_unjudged", "{gate} cannot be judged: {why}"
    GATE_INCONCLUSIVE = (
        "gate_inconclusive",
        "{figure} may be up to {most:,.1f}% worse, past its limit of {limit:g}%; longer runs would tell",
    )

    # What a tool's file lacks.
    NO_PROMPT_TEXT = (
        "no_prompt_text",
        "the file has no prompt for {requests}, so ISL is the file's own figure and was not checked",
        Kind.CAVEAT,
    )
    NO_REPLY_TEXT = (
        "no_reply_text",
        "the file has no reply text for {requests}, so OSL is the file's own figure and was not checked",
        Kind.CAVEAT,
    )
    PARTIAL_REPLY_TEXT = (
        "partial_reply_text",
        "{requests} had more tokens or chunks than the file's text has tokens, as when the file leaves out "
        "reasoning or tool calls, so OSL is the file's own figure and was not checked",
        Kind.CAVEAT,
    )
    CONTENT_CHUNKS_ONLY = (
        "content_chunks_only",
        "the file has only the content chunks of {requests}, so reasoning and tool calls are in OSL only where "
        "the server's count shows them; keep `response` in per_request_fields",
        Kind.CAVEAT,
    )
    NO_FIRST_CHUNK_TEXT = (
        "no_first_chunk_text",
        "the file does not say what the first chunk of {requests} held. Where TPOT needs that, it is an estimate: "
        "the chunk is assumed to hold one token",
        Kind.CAVEAT,
    )
    NO_LAST_CHUNK_TIME = (
        "no_last_chunk_time",
        "the file has no time for the last chunk of {requests}. Where TPOT needs that, it is an estimate: the "
        "request's end is used. In MLPerf, stream_all_chunks saves the times of text chunks, though not those of "
        "tool calls",
        Kind.CAVEAT,
    )
    NO_CHUNK_TIMES = (
        "no_chunk_times",
        "the file has no time for each chunk of {requests}, so they have no chunk gaps",
        Kind.CAVEAT,
    )
    NO_OUTPUT_TIMES = (
        "no_output_times",
        "the file has no chunk times for {requests}, so they have no TTFT or TPOT; keep `info` in per_request_fields",
        Kind.CAVEAT,
    )
    UNTIMED_OUTPUT = (
        "untimed_output",
        "the file has no times for the reasoning or tool calls of {requests}, so TTFT runs to the first content, "
        "and TPOT is an estimate",
        Kind.CAVEAT,
    )
    FRAME_TIMES_ONLY = (
        "frame_times_only",
        "the file times each frame of {requests}, but does not say which held text. TTFT runs to the first frame, "
        "which a server may send before any token, and TPOT is an estimate",
        Kind.CAVEAT,
    )
    NO_START_TIMES = (
        "no_start_times",
        "the file has no start times for {requests}, so they are in no time slice, and throughput uses the "
        "duration that the file gives",
        Kind.CAVEAT,
    )
    NO_DURATION = (
        "no_duration",
        "the file has no usable duration for the run of {requests}, so there is no throughput",
        Kind.CAVEAT,
    )
    NO_END_TIMES = "no_end_times", "the file has no end time for {requests}, so E2E ends at the last chunk", Kind.CAVEAT
    MAYBE_REQUESTED_LENGTH = (
        "maybe_requested_length",
        "SGLang's lengths for {requests} may be only those that were requested: the file does not say whether the "
        "server sent usage",
        Kind.CAVEAT,
    )
    NOT_RECOUNTED = (
        "not_recounted",
        "the file has the reply text of {requests}, but OSL was not counted from it; name a tokenizer with -t",
        Kind.CAVEAT,
    )
    REQUESTED_LENGTHS = (
        "requested_lengths",
        "the server sent no usage for {requests}, so GuideLLM wrote the lengths that it had asked for. They are "
        "marked as the file's, and are not audited",
        Kind.CAVEAT,
    )
    FEWER_TOKENS_THAN_LISTED = (
        "fewer_tokens_than_listed",
        "{requests} received clearly fewer tokens than the length in the file, which may be the requested "
        "maximum. OSL is the count of the text or, without a tokenizer, an estimate from the number of chunks",
        Kind.CAVEAT,
    )
    UNSEEN_TOKENS = (
        "unseen_tokens",
        "the file's count for {requests} is clearly more than its text holds. The tool may have passed over "
        "reasoning, as GuideLLM does before 0.7, so that TTFT runs to the first content. Or the count is only the "
        "requested length. TPOT covers the tokens of the text",
        Kind.CAVEAT,
    )
    UNMARKED_COUNTS = (
        "unmarked_counts",
        "the file does not say whether the counts of {requests} are the server's, so they are marked as the "
        "file's, even under --counts server",
        Kind.CAVEAT,
    )
    NO_LATENCY = "no_latency", "the file has no latency for {requests}, so they have no E2E", Kind.CAVEAT
    NOT_STREAMED = (
        "not_streamed",
        "{requests} came in one piece, as without streaming, so they have an E2E but no TTFT or TPOT",
        Kind.CAVEAT,
    )
    SAMPLED_REQUESTS = (
        "sampled_requests",
        "the file keeps only a sample of a benchmark's requests ({requests}), so latencies are those of the "
        "sample, and there is no throughput and no time slice",
        Kind.CAVEAT,
    )
    BEGAN_IN_WARM_UP = (
        "began_in_warm_up",
        "{requests} began to answer during warm-up and ended after it. GuideLLM counts those in every figure but TTFT",
        Kind.CAVEAT,
    )
    PROXY_LATE = (
        "proxy_late",
        "the proxy ran late for over 5% of the time of {requests}, so their TTFT and TPOT include its own delay. "
        "Add --workers, or give it CPUs of its own",
        Kind.CAVEAT,
    )

    # Of a request or its reply. The last four each name a law of `counting.laws`.
    MESSAGE_DROPPED = (
        "message_dropped",
        "the model did not get all that was sent in {requests} ({ids}): {why}. ISL counts what it got",
        Kind.CAVEAT,
    )
    PROMPT_ESTIMATED = "prompt_estimated", "ISL is an estimate for {requests} ({ids}): {why}", Kind.CAVEAT
    MISSING_CHOICES = (
        "missing_choices",
        "{requests} ({ids}) got fewer choices than `n` or the list of prompts asked for, so the server did less "
        "work than the test intends. Check that it supports `n`",
        Kind.CAVEAT,
    )
    STOPPED_EARLY = (
        "stopped_early",
        "{requests} ({ids}) stopped short of the token limit in spite of ignore_eos. The server may not support "
        "it, or a stop string or the model's context length ended the reply. Publish the measured OSL and not the "
        "limit",
        Kind.CAVEAT,
    )
    PARTS_DO_NOT_FIT = (
        "parts_do_not_fit",
        "{requests} ({ids}) had a part that is larger than its whole: {why}. What rests on it is an estimate or "
        "is left out",
        Kind.CAVEAT,
    )
    TEXT_TOO_LONG = (
        "text_too_long",
        "the text of {requests} ({ids}) is far longer than it can have been, so OSL and TPOT are estimates: "
        "{why}. The stream may repeat text, or the tokenizer may not be the server's",
        Kind.CAVEAT,
    )
    BUFFERED_CHUNKS = (
        "buffered_chunks",
        "the chunks of {requests} ({ids}) came all at once, faster than any model decodes, so they have no TPOT, "
        "and TTFT includes the whole reply. Turn off buffering in any gateway between the client and the server",
        Kind.CAVEAT,
    )
    UNKNOWN_FINISH_REASON = (
        "unknown_finish_reason",
        "{requests} ({ids}) ended in a way that Tokenlane does not know, and may have been cut short, so OSL and "
        "TPOT are estimates: {why}. To leave them out, choose by finish_reason with --where",
        Kind.CAVEAT,
    )

    # Why a TPOT is an estimate. The warning `estimates` quotes these.
    UNCLEAR_CHUNKS = (
        "unclear_chunks",
        "some chunks have no text, and the stream does not show how many tokens they held",
        Kind.GUESS,
    )
    MERGED_TOKENS = (
        "merged_tokens",
        "the text encodes to under half as many tokens as it had chunks, as a run of spaces does, so each chunk "
        "is assumed to hold one token, and OSL may be too low",
        Kind.GUESS,
    )
    UNSENT_TOKENS = (
        "unsent_tokens",
        "the server counted tokens that are in no chunk, so it is not known when they were made",
        Kind.GUESS,
    )

    # Facts about a row that need no warning of their own.
    EMPTY_CHUNKS = (
        "empty_chunks",
        "chunks with no text held tokens, so the server's TPOT stands in for the client's",
        Kind.MARK,
    )
    NO_CHUNK_OR_TEXT = (
        "no_chunk_or_text",
        "the file lists it as completed, but has no chunk and no text for it, so its length cannot be trusted",
        Kind.MARK,
    )
    QUEUED_AT_ONCE = (
        "queued_at_once",
        "the test is a closed loop, in which waiting for a slot is not being late",
        Kind.MARK,
    )
    TPOT_FROM_FIRST_TOKEN = (
        "tpot_from_first_token",
        "the tool times TPOT from the first token, as GuideLLM 0.3 does",
        Kind.MARK,
    )
    UNKNOWN_API = "unknown_api", "the reply is in no API that Tokenlane reads", Kind.MARK
    NO_OUTPUT = "no_output", "the reply has no output by nature, as with embeddings", Kind.MARK
    INLINE_REASONING = (
        "inline_reasoning",
        "the reasoning is within the content, between tags such as <think>",
        Kind.MARK,
    )

    # Why a request failed.
    HTTP_ERROR = "http_error", "the HTTP status is 400 or more", Kind.ERROR
    SERVER_ERROR = "server_error", "the server sent an error", Kind.ERROR
    CLIENT_ERROR = "client_error", "the runner or the file gave an error", Kind.ERROR
    STREAM_CUT = "stream_cut", "the stream stopped with neither a finish reason nor [DONE]", Kind.ERROR
    NO_CHOICE = "no_choice", "the reply ended without a single choice", Kind.ERROR
    CLIENT_GAVE_UP = "client_gave_up", "the client gave up before the reply had ended, as on a timeout", Kind.ERROR


# With these, the server's OSL is no surer than the client's.
IN_DOUBT = Code.PARTS_DO_NOT_FIT, Code.TEXT_TOO_LONG, Code.UNKNOWN_FINISH_REASON
GUESSES = [code for code in Code if code.kind is Kind.GUESS]
