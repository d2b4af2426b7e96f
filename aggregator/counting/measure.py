"""From one record to one row, under the default definition.

Counting is batched, so a record passes twice: `Measurement(...)` adds its texts to a batch, and `finish` takes
their counts.
"""

from collections.abc import Sequence

from aggregator.counting import file_figures, hashing, laws, outputs
from aggregator.counting.batch import NO_TOKENIZER, Batch, Count
from aggregator.counting.hashing import ReplyPrints
from aggregator.counting.outputs import Output
from aggregator.counting.recounts import RECOUNTS
from aggregator.figures.tpot import Tpots
from aggregator.model.codes import Code
from aggregator.model.finish_reasons import AT_LIMIT
from aggregator.model.record import Record, elapsed_ms
from aggregator.model.row import Hashes, Row, remark, set_chunk_times
from aggregator.store import credentials
from aggregator.streams import dialects
from aggregator.streams.account import as_name
from aggregator.streams.dialect import choices_asked, sampling
from aggregator.streams.parse import parse
from shards.counter import TokenCounter
from shards.errors import TokenError
from shards.inputs import ESTIMATE, Marked, Noted
from shards.text import Json, mend

# The codes of what no client can count, for which the server's figure stands in.
_ONLY_THE_SERVER = frozenset({"not_text", "held_by_server", "not_kept", NO_TOKENIZER.code})
_LATE_NS = 20_000_000
_LATE_SHARE = 0.05
_ROUNDING_NS = 1_000_000
_LONGEST_NS = 365 * 86400 * 10**9


def _stray_time(record: Record, times: Sequence[int]) -> str | None:
    """`times` are the output chunks', in order."""
    if record.end_ns < record.start_ns or (times and times[0] < record.start_ns):
        return "a time before its start"
    if times and times[-1] > record.end_ns + _ROUNDING_NS:
        return "a chunk after its end"
    return "an end over a year after its start" if record.end_ns - record.start_ns > _LONGEST_NS else None


class Measurement:
    def __init__(self, record: Record, row: Row, batch: Batch, definitions: Sequence[str]) -> None:
        """The row gets the own counts of `definitions` too."""
        self.record = record
        self.row = row
        self.times: Sequence[int] = []
        self.sizes: Sequence[int] = []
        self._body: Json = {}
        self.marked: Marked | None = None
        try:
            self._body = dialects.decode_body(record.request)
        except TokenError as error:
            self.prompt = Count(None, error)
            self.reply = parse(record)
        else:
            self.reply = parse(record, self._body)
            row.max_tokens = dialects.token_limit(self._body)
            try:
                self.marked = Marked(dialects.prompt(self._body, self.reply.api))
                self.prompt = batch.add(self.marked)
            except TokenError as error:
                self.prompt = Count(None, error)
        self._outputs = [Output(choice, self._body, batch) for choice in self.reply.choices.values()]
        self._given = None  # of several choices, only the first is taken to stay in the server's cache
        for first in self._outputs[:1]:
            self._given = ReplyPrints.of_turn(first.choice, self._body, batch) or ReplyPrints(first.printed)
        self._ending()
        self._recounts = [RECOUNTS[name](self._body, self.reply, batch) for name in definitions if not record.problem]

    def _ending(self) -> None:
        record = self.record
        reply = self.reply
        row = self.row
        usage = reply.usage
        if usage.output is None and self._outputs and all(output.ids for output in self._outputs):
            usage.output = sum(sum(output.ids.values()) for output in self._outputs)
        row.server_isl = usage.input
        row.server_osl = usage.output
        row.server_reasoning_tokens = usage.reasoning
        row.cached_tokens = usage.cached
        row.queue_ms = reply.account.queue_ms
        row.prefill_ms = reply.account.prefill_ms
        row.drafted_tokens = reply.account.drafted
        row.accepted_tokens = reply.account.accepted
        row.model = as_name(self._body.get("model")) or reply.account.model
        row.response_id = reply.account.id
        row.finish_reason = reply.finish_reason
        row.http_status = record.status
        row.tags = record.tags
        row.error, row.error_code = (
            (record.error, Code.CLIENT_ERROR) if record.error else (reply.error, reply.error_code)
        )
        row.error = row.error and credentials.from_error(row.error, self._body)
        if (record.status or 0) >= 400:
            detail = row.error or reply.problem
            row.error_code = Code.HTTP_ERROR
            row.status, row.error = "failed", f"HTTP {record.status}: {detail}" if detail else f"HTTP {record.status}"
        elif record.cancelled and not reply.error:
            row.status = "unfinished"
        else:
            row.status = "failed" if row.error else "ok"

    def note(self, problem: str) -> None:
        self.row.problem = mend(f"{self.row.problem}; {problem}" if self.row.problem else problem)

    def finish(self) -> None:
        record = self.record
        reply = self.reply
        row = self.row
        if reply.has_text:
            row.choices = len(self._outputs)
            row.output_bytes = sum([output.size for output in self._outputs])
        if record.problem:
            self.note(record.problem)
        else:
            self._isl()
            self._output()
        self._timing()
        asked = choices_asked(self._body) if self._body else None
        if record.outline:
            row.server_tpot_ms = row.server_tpot_source = None
            self.times, self.sizes = file_figures.apply(row, record.outline, not record.problem)
        elif row.status == "ok" and reply.generates:
            self._against_request(asked or 1)
        laws.enforce(row, asked)
        if record.gave_up and row.status == "unfinished":
            row.status = "failed"
            row.error_code = Code.CLIENT_GAVE_UP
            row.error = Code.CLIENT_GAVE_UP.message
        for recount in self._recounts:
            recount(row)

    def hashes(self, counter: TokenCounter | None) -> Hashes:
        """Call this after `finish`."""
        is_counted = self.row.isl_source != "server" and self.row.isl == self.prompt.result
        found = hashing.hashes(self._body, self.marked if is_counted else None, self._given)
        if counter and isinstance(self.prompt.result, TokenError) and self.prompt.result.code == "not_text":
            hashing.add_before_media(found, self._body, counter)
        return found

    def _server_stands_in(self, error: TokenError, figure: str, server: int | None) -> bool:
        error.__traceback__ = None
        allowed = error.code in _ONLY_THE_SERVER
        if not allowed or server is None:
            self.note(f"no {figure}: {error.message}" + (", and the server sent no usage" if allowed else ""))
        return allowed and server is not None

    def _isl(self) -> None:
        row = self.row
        count = self.prompt.result
        if isinstance(count, TokenError):
            if self._server_stands_in(count, "ISL", row.server_isl):
                row.isl = row.server_isl
                row.isl_source = "server"
            return
        row.isl = int(count)
        row.isl_source = "client"
        for note in count.notes if isinstance(count, Noted) else ():
            if note.code == ESTIMATE:
                row.isl_source = "estimate"
                remark(row, Code.PROMPT_ESTIMATED, note.message)
            else:
                remark(row, Code.MESSAGE_DROPPED, note.message)

    def _output(self) -> None:
        row = self.row
        reply = self.reply
        if not reply.generates:
            remark(row, Code.NO_OUTPUT)
            return
        if reply.foreign:
            remark(row, Code.UNKNOWN_API, f"its first frame begins: {reply.foreign}")
        try:
            if reply.problem:
                raise TokenError("unreadable", reply.problem)
            if not reply.has_text:
                raise TokenError("not_kept", "the input has no reply text")
            self._osl()
        except TokenError as error:
            for output in self._outputs:
                output.tokens = None
            if self._server_stands_in(error, "OSL", row.server_osl):
                row.osl = row.server_osl
                row.osl_source = "server"
                if any(output.choice.reasoning.texts or output.inline for output in self._outputs):
                    row.reasoning_tokens = row.server_reasoning_tokens

    def _osl(self) -> None:
        row = self.row
        osl = reasoning = called = first = 0
        is_rewritten = False  # by the server's parser, so that a call's tokens cannot be known
        for output in self._outputs:
            tokens = output.count()
            reasoning += tokens.reasoning
            called += tokens.called
            if output.ids:
                osl += sum(output.ids.values())
                first += output.ids[min(output.ids)]
                continue
            osl += tokens.all
            is_rewritten |= tokens.called > 0
            silent = output.choice.silent_tokens
            if not (silent and output.times and silent[0] < output.times[0]):
                first += tokens.first
        if any(output.inline for output in self._outputs):
            remark(row, Code.INLINE_REASONING)
        row.osl = osl
        row.osl_source = "estimate" if is_rewritten else "client"
        row.reasoning_tokens = reasoning
        row.tool_call_tokens = called
        row.first_chunk_tokens = first

    def _timing(self) -> None:
        record = self.record
        reply = self.reply
        row = self.row
        row.scheduled_ns = record.scheduled_ns
        row.start_ns = start = record.start_ns
        row.end_ns = record.end_ns
        tpots = outputs.tpots(reply, self._outputs, self._body, record.end_ns) if reply.streamed else None
        times, sizes = outputs.chunks(self._outputs, tpots.textless_ns) if tpots else ([], [])
        stray = _stray_time(record, times)
        if stray or not times:
            row.first_chunk_tokens = None
        if stray:
            self.note(f"it has {stray}; take every t_ns from one clock")
            return
        if record.scheduled_ns is not None and abs(start - record.scheduled_ns) > _LONGEST_NS:
            self.note("its scheduled time is over a year from its start; take every t_ns from one clock")
            row.scheduled_ns = None
        row.e2e_ms = elapsed_ms(start, record.end_ns)
        if record.late_ns > _LATE_NS and record.late_ns > _LATE_SHARE * (record.end_ns - start):
            remark(row, Code.PROXY_LATE)
        if times and tpots:
            self.times = times
            self.sizes = sizes
            row.chunks = len(times)
            answers = [output.answer_ns for output in self._outputs if output.answer_ns is not None]
            set_chunk_times(row, start, times[0], times[-1], min(answers, default=None))
            self._tpot(tpots)
        # A summary of the reasoning is seen by the user, but is none of the model's tokens.
        if reply.summary_ns is not None and reply.summary_ns >= start:
            row.ttft_ms = elapsed_ms(start, min([reply.summary_ns, *times[:1]]))
        # What could not be read may have been the first output.
        if reply.unread_ns is not None and times and reply.unread_ns < times[0]:
            row.ttft_ms = None

    def _tpot(self, tpots: Tpots) -> None:
        row = self.row
        rewritten = row.osl_source == "estimate"
        own = tpots.server if row.osl_source == "server" else tpots.client
        if row.osl is not None and own.ms > 0:
            whose = "server" if own.code == Code.EMPTY_CHUNKS else row.osl_source
            row.tpot_ms = own.ms
            row.tpot_source = whose if own.exact and not rewritten else "estimate"
        row.server_tpot_ms = tpots.server.ms if tpots.server.ms > 0 and not self.reply.problem else None
        row.server_tpot_source = "server" if tpots.server.exact and not rewritten else "estimate"
        if own.code or tpots.server.code:
            for code in sorted(filter(None, {own.code, tpots.server.code})):
                remark(row, code)

    def _against_request(self, asked: int) -> None:
        """Mark a reply that is less than its request demands."""
        row = self.row
        if self.reply.api and asked > 1:
            row.requested_choices = asked
            if len(self._outputs) < asked:
                remark(row, Code.MISSING_CHOICES)
        if row.max_tokens and sampling(self._body).get("ignore_eos"):
            # The text alone may be short of the limit, since special tokens have none.
            made = row.osl if row.server_osl is None and row.finish_reason not in (None, *AT_LIMIT) else row.server_osl
            if made is not None and made < row.max_tokens * max(len(self._outputs), 1):
                remark(row, Code.STOPPED_EARLY)
