"""The table of warnings: each one's code, its words, and whether it makes a report incomplete.

The rules that raise them call an entry with the values that its text names. `caveats.py` has those about a tool's file.
"""

import msgspec


class Notice(msgspec.Struct, frozen=True):
    """One warning of a report. `code` is stable and meant for programs."""

    code: str
    message: str

    @property
    def incomplete(self) -> bool:
        return self.code in WARNINGS and WARNINGS[self.code].incomplete


class Kind:
    def __init__(self, code: str, text: str, incomplete: bool = False) -> None:
        self.code, self.text, self.incomplete = code, text, incomplete
        WARNINGS[code] = self

    def __call__(self, **values: object) -> Notice:
        return Notice(self.code, self.text.format(**values))


WARNINGS: dict[str, Kind] = {}

# Something is missing from the report.
BACKLOG = Kind("backlog", "{requests} not counted yet{cause}; finish with: tokenlane drain RUN", True)
DROPPED = Kind("dropped", "{requests} dropped: the disk was full or too slow, or the run could not be written", True)
WRITER_DIED = Kind(
    "writer_died",
    "{writer} ended without closing its journal. Its open requests are missing, and so are any that ended in its last "
    "second",
    True,
)
WRITER_DAMAGED = Kind(
    "writer_damaged", "{writer}: its {fault}, so requests may be missing, or placed wrongly in time; restore it", True
)
WRITER_OPEN = Kind("writer_open", "{writer} is still running; wait for it with: tokenlane drain RUN --follow", True)
TORN_RECORD = Kind("torn_record", "the journal or rows of {writer} are cut short or damaged: {records} lost", True)
UNREADABLE = Kind("unreadable", "{what}: {why}", True)
UNCOUNTED = Kind("uncounted", "{what}: {why}", True)
NO_REQUESTS = Kind("no_requests", "{why}", True)
SELECTION_REFUSED = Kind("selection_refused", "{why}. This report covers all requests, and has no groups", True)

# The report is complete, but a figure may mislead.
COUNT_MISMATCH = Kind("count_mismatch", "the client and the server disagree: {seen}. Likely cause: {cause}")
SERVER_RULES = Kind(
    "server_rules",
    "ISL is not the server's count for {requests}, since a server changes a prompt before it counts it: {advice}. "
    "Pass that flag, adding --recount for a stored run",
)
MESSAGE_DROPPED = Kind(
    "message_dropped", "the model did not get all that was sent in {requests} ({ids}): {why}. ISL counts what it got"
)
MISSING_CHOICES = Kind(
    "missing_choices",
    "{requests} ({ids}) got fewer choices than `n` or the list of prompts asked for, so the server did less work than "
    "the test intends. Check that it supports `n`",
)
STOPPED_EARLY = Kind(
    "stopped_early",
    "{requests} ({ids}) stopped short of the token limit in spite of ignore_eos. The server may not support it, or a "
    "stop string or the model's context length ended the reply. Publish the measured OSL and not the limit",
)
PARTS_DO_NOT_FIT = Kind(
    "parts_do_not_fit",
    "{requests} ({ids}) had a part that is larger than its whole: {why}. What rests on it is an estimate or is "
    "left out",
)
TEXT_TOO_LONG = Kind(
    "text_too_long",
    "the text of {requests} ({ids}) is far longer than it can have been, so OSL and TPOT are estimates: {why}. The "
    "stream may repeat text, or the tokenizer may not be the server's",
)
BUFFERED = Kind(
    "buffered_chunks",
    "the chunks of {requests} ({ids}) came all at once, faster than any model decodes, so they have no TPOT, and TTFT "
    "includes the whole reply. Turn off buffering in any gateway between the client and the server",
)
UNKNOWN_ENDING = Kind(
    "unknown_finish_reason",
    "{requests} ({ids}) ended in a way that Tokenlane does not know, and may have been cut short, so OSL and TPOT are "
    "estimates: {why}. To leave them out, choose by finish_reason with --where",
)
PROMPT_ESTIMATED = Kind("prompt_estimated", "ISL is an estimate for {requests} ({ids}): {why}")
SUMMARY_DIFFERS = Kind(
    "summary_differs",
    "the summary of {source} is over 1% from what its requests give under --definition {definition}: {differences}. "
    "The tool may be a fork or a release with other formulas, may leave some requests out, or may count tokens that "
    "never came. This report uses the requests",
)
NONE_OK = Kind(
    "none_ok",
    "no request succeeded ({failed:,} failed, {unfinished:,} unfinished), so there are no statistics; {advice}",
)
OPEN_REQUESTS = Kind("open_requests", "{requests} still open, and left out of this report")
FEW_REQUESTS = Kind(
    "few_requests",
    "too few requests for a stable {percentiles}: {there_are}. Send at least {needed:,}, or choose other --percentiles",
)
BEHIND_SCHEDULE = Kind(
    "behind_schedule",
    "the runner fell behind its schedule: {late:,} of {requests} went over {allowed:,.0f} ms late, the worst by "
    "{worst:,.0f} ms. TTFT and E2E leave that wait out, and scheduled_ttft_ms and scheduled_e2e_ms include it. "
    "Use those, or give the runner more connections or processes",
)
SHORT_REPLIES = Kind(
    "short_replies",
    "{short:,} of {requests} got under half the tokens asked for: on average {asked:,.0f} requested, {got:,.0f} "
    "returned{reasons}. If the test needs replies of that length, send ignore_eos or min_tokens. If the limit is only "
    "a cap, publish the measured OSL and not the limit",
)
LARGE_CHUNKS = Kind(
    "large_chunks",
    "a chunk carries {each:,.1f} tokens on average, so the chunk gap is not the time between tokens, and TTFT waits "
    "for a whole chunk. Use TPOT for the time between tokens. A proxy that buffers, or the server's stream interval, "
    "may be the cause",
)
HIDDEN_REASONING = Kind(
    "hidden_reasoning",
    "the server counted {tokens} that it did not send. The time that they took is part of TTFT, not of TPOT. {osl}",
)
ESTIMATES = Kind("estimates", "{figures}: {why}. The columns isl_source, osl_source and tpot_source say which")
SERVER_COUNTS = Kind(
    "server_counts",
    "{figures}: the client cannot count these, as with an image or a history that the server holds. The columns "
    "isl_source and osl_source say which",
)
NO_FINISH_REASON = Kind(
    "no_finish_reason",
    "{requests} ({ids}) ended with no finish reason, though others have one, and may have been cut short. "
    "To leave them out, pass --where 'finish_reason is not null'",
)
SWEEP = Kind(
    "several_load_levels",
    "the requests are a sweep of {levels:,} load levels, so they have no throughput or timeline in common, and their "
    "latencies mix the levels; see each with {flags}",
)
SEPARATE_RUNS = Kind(
    "separate_runs",
    "the requests are {tests:,} separate tests, {why}, so they have no throughput or timeline in common; see each "
    "with {flags}",
)
SEVERAL_SWEEPS = Kind(
    "several_sweeps",
    "the groups hold a sweep for each {tag}, so they have no one capacity or peak; choose one with --where {tag}=VALUE",
)
WARMUP_TOO_LONG = Kind(
    "warmup_too_long", "the warm-up, {warmup}, leaves no request of {groups}, so they are in no figure; shorten it"
)
SLICES_WIDENED = Kind(
    "slices_widened",
    "slices are {width:g} s wide, since a report holds at most {most:,}; "
    "for finer ones, choose a part of the run with --where",
)
CLOCK_SKEW = Kind(
    "clock_skew",
    "the writers ran on {clocks} machines, or across restarts of one. If their wall clocks differ, throughput is off "
    "by that share of the test. Latencies are not affected",
)
NO_CLOCK_ANCHOR = Kind(
    "no_clock_anchor",
    "times in {sources} are not wall-clock times, so the inputs may not line up. Their joint throughput is right only "
    "if one clock timed them all; otherwise use --by source",
)
BACKEND_FALLBACK = Kind("backend_fallback", "{why}")

# Of a comparison.
TOKENIZERS_DIFFER = Kind(
    "tokenizers_differ",
    "A is counted with {a} and B with {b}, so their TPOT and tokens/s cannot be compared; "
    "to count both alike, pass {flags}",
)
WORKLOADS_DIFFER = Kind("workloads_differ", "{differences}: a change may come from the workload, not the server")
FAILURES_DIFFER = Kind(
    "failures_differ",
    "{a:.1%} of A's requests failed or were unfinished, and {b:.1%} of B's. Latencies leave them out, so compare "
    "goodput too, with --slo",
)
GROUPS_DIFFER = Kind(
    "groups_differ",
    "only one side has {groups}; group by a tag whose values both runs share, or pair tests in order of time with "
    "--by test_number",
)
DRIFT = Kind(
    "drift",
    "{side}'s {metric} moves so much over the run that the intervals are wide; "
    "compare its stages with --by, or cut its start with --warmup",
)
GATE_UNJUDGED = Kind("gate_unjudged", "{gate} cannot be judged: {why}")
GATE_INCONCLUSIVE = Kind(
    "gate_inconclusive",
    "{figure} may be up to {most:,.1f}% worse, past its limit of {limit:g}%; longer runs would tell",
)
