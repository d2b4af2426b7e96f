"""From one record to one row, under the default definition.

Counting is batched, so a record passes twice: `Measurement(...)` adds its texts to a batch, and `finish` takes
their counts.
"""

from collections.abc import Sequence

import msgspec

from aggregator.counting import file_figures, hashing, laws, outputs
from aggregator.counting.batch import NO_TOKENIZER, Batch, Count
from aggregator.counting.outputs import Output
from aggregator.counting.recounts import RECOUNTS
from aggregator.figures.tpot import Tpots
from aggregator.model.codes import Code
from aggregator.model.finish_reasons import AT_LIMIT
from aggregator.model.record import Record, elapsed_ms
from aggregator.model.reply import Reply
from aggregator.model.row import Hashes, Row, remark, set_chunk_times
from aggregator.store import credentials
from aggregator.streams import dialects
from aggregator.streams.account import as_name
from aggregator.streams.dialect import choices_asked, sampling
from aggregator.streams.parse import parse
from shards.counter import TokenCounter
from shards.errors import TokenError
from shards.inputs import ESTIMATE, Marked, Noted, Printed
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


def _ending(record: Record, reply: Reply, body: Json) -> tuple[str, str | None, str | None]:
    """Return a request's status, its error, and that error's code."""
    error = record.error or reply.error
    error = error and credentials.from_error(error, body)
    if (record.status or 0) >= 400:
        return "failed", ": ".join(filter(None, [f"HTTP {record.status}", error or reply.problem])), Code.HTTP_ERROR
    code = Code.CLIENT_ERROR if record.error else reply.error_code
    if record.cancelled and not reply.error:
        return "unfinished", error, code
    return "failed" if error else "ok", error, code


def _osl(row: Row, each: list[Output]) -> None:
    """Raises TokenError, and then leaves the row as it was."""
    osl = reasoning = called = first = 0
    source = "client"
    for output in each:
        tokens = output.count()
        reasoning += tokens.reasoning
        called += tokens.called
        if ids := output.ids:
            osl += sum(ids.values())
            first += ids[min(ids)]
            continue
        osl += tokens.all
        if tokens.called:  # the server's parser has rewritten the call, so its tokens cannot be known
            source = "estimate"
        silent = output.choice.silent_tokens
        if not (silent and output.times and silent[0] < output.times[0]):
            first += tokens.first
    if any(output.inline for output in each):
        remark(row, Code.INLINE_REASONING)
    row.osl = osl
    row.osl_source = source
    row.reasoning_tokens = reasoning
    row.tool_call_tokens = called
    row.first_chunk_tokens = first


def _tpot(row: Row, tpots: Tpots, is_read_whole: bool) -> None:
    server = tpots.server
    rewritten = row.osl_source == "estimate"
    own = server if row.osl_source == "server" else tpots.client
    if row.osl is not None and own.ms > 0:
        whose = "server" if own.code == Code.EMPTY_CHUNKS else row.osl_source
        row.tpot_ms = own.ms
        row.tpot_source = whose if own.exact and not rewritten else "estimate"
    if server.ms > 0 and is_read_whole:
        row.server_tpot_ms = server.ms
    row.server_tpot_source = "server" if server.exact and not rewritten else "estimate"
    if own.code or server.code:
        for code in sorted(filter(None, {own.code, server.code})):
            remark(row, code)


class Measurement:
    times: Sequence[int] = ()  # of the output chunks
    sizes: Sequence[int] = ()
    _opening = _given = Printed("")

    def __init__(self, record: Record, row: Row, batch: Batch, definitions: Sequence[str]) -> None:
        """`row` says whose it is. Its figures will include the own counts of `definitions`."""
        body: Json = {}
        try:
            body = dialects.decode_body(record.request)
        except TokenError as error:
            self.prompt = Count(None, error)
            reply = parse(record)
        else:
            reply = parse(record, body)
            try:
                self.prompt = batch.add(Marked(dialects.prompt(body, reply.api)))
            except TokenError as error:
                self.prompt = Count(None, error)
        self._record = record
        self._body = body
        self.reply = reply
        self._outputs = each = [Output(choice, body, batch) for choice in reply.choices.values()]
        if each:  # of several choices, only the first is taken to stay in the server's cache
            self._given = each[0].content.item
            if turns := hashing.as_turn(each[0].choice, body):
                self._opening, self._given = (batch.add(Printed(turn)).item for turn in turns)
        self._recounts = [RECOUNTS[name](body, reply, batch) for name in definitions if not record.problem]
        usage = reply.usage
        account = reply.account
        if usage.output is None and each and all(output.ids for output in each):
            usage.output = sum(sum(output.ids.values()) for output in each)
        status, error_text, error_code = _ending(record, reply, body)
        self.row = msgspec.structs.replace(
            row,
            status=status,
            error=error_text,
            error_code=error_code,
            server_isl=usage.input,
            server_osl=usage.output,
            server_reasoning_tokens=usage.reasoning,
            cached_tokens=usage.cached,
            queue_ms=account.queue_ms,
            prefill_ms=account.prefill_ms,
            drafted_tokens=account.drafted,
            accepted_tokens=account.accepted,
            model=as_name(body.get("model")) or account.model,
            response_id=account.id,
            max_tokens=dialects.token_limit(body),
            finish_reason=reply.finish_reason,
            http_status=record.status,
            scheduled_ns=record.scheduled_ns,
            start_ns=record.start_ns,
            end_ns=record.end_ns,
            tags=record.tags,
        )

    def _note(self, problem: str) -> None:
        self.row.problem = mend("; ".join(filter(None, [self.row.problem, problem])))

    def finish(self) -> None:
        record = self._record
        reply = self.reply
        row = self.row
        if reply.has_text:
            row.choices = len(self._outputs)
            row.output_bytes = sum([output.size for output in self._outputs])
        if record.problem:
            self._note(record.problem)
        else:
            self._isl(row)
            self._output(row, reply)
        self._timing(row, reply, record)
        asked = choices_asked(self._body) if self._body else None
        if record.outline:
            self.times, self.sizes = file_figures.apply(row, record.outline, not record.problem)
        elif row.status == "ok" and reply.generates:
            self._against_request(row, asked or 1)
        laws.enforce(row, asked)
        if record.gave_up and row.status == "unfinished":
            row.status = "failed"
            row.error_code = Code.CLIENT_GAVE_UP
            row.error = Code.CLIENT_GAVE_UP.message
        for recount in self._recounts:
            recount(row)

    def hashes(self, counter: TokenCounter | None) -> Hashes:
        """Call this after `finish`."""
        count = self.prompt.result
        is_counted = self.row.isl_source != "server" and self.row.isl == count
        marked = self.prompt.item if is_counted else None
        found = hashing.hashes(self._body, marked, self._opening.prints, self._given.prints)
        if counter and isinstance(count, TokenError) and count.code == "not_text":
            hashing.add_before_media(found, self._body, counter)
        return found

    def _server_stands_in(self, error: TokenError, figure: str, server: int | None) -> bool:
        error.__traceback__ = None
        allowed = error.code in _ONLY_THE_SERVER
        if not allowed or server is None:
            self._note(f"no {figure}: {error.message}" + (", and the server sent no usage" if allowed else ""))
        return allowed and server is not None

    def _isl(self, row: Row) -> None:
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

    def _output(self, row: Row, reply: Reply) -> None:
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
            _osl(row, self._outputs)
        except TokenError as error:
            for output in self._outputs:
                output.tokens = None
            if self._server_stands_in(error, "OSL", row.server_osl):
                row.osl = row.server_osl
                row.osl_source = "server"
                if outputs.has_reasoning(self._outputs):
                    row.reasoning_tokens = row.server_reasoning_tokens

    def _timing(self, row: Row, reply: Reply, record: Record) -> None:
        start = record.start_ns
        tpots = outputs.tpots(reply, self._outputs, self._body, record.end_ns) if reply.streamed else None
        times, sizes = outputs.chunks(self._outputs, tpots.textless_ns) if tpots else ([], [])
        stray = _stray_time(record, times)
        if stray or not times:
            row.first_chunk_tokens = None
        if stray:
            self._note(f"it has {stray}; take every t_ns from one clock")
            return
        if record.scheduled_ns is not None and abs(start - record.scheduled_ns) > _LONGEST_NS:
            self._note("its scheduled time is over a year from its start; take every t_ns from one clock")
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
            _tpot(row, tpots, not reply.problem)
        # A summary of the reasoning is seen by the user, but is none of the model's tokens.
        if reply.summary_ns is not None and reply.summary_ns >= start:
            row.ttft_ms = elapsed_ms(start, min([reply.summary_ns, *times[:1]]))
        # What could not be read may have been the first output.
        if reply.unread_ns is not None and times and reply.unread_ns < times[0]:
            row.ttft_ms = None

    def _against_request(self, row: Row, asked: int) -> None:
        """Mark a reply that is less than its request demands."""
        if self.reply.api and asked > 1:
            row.requested_choices = asked
            if len(self._outputs) < asked:
                remark(row, Code.MISSING_CHOICES)
        if row.max_tokens and sampling(self._body).get("ignore_eos"):
            # The text alone may be short of the limit, since special tokens have none.
            made = row.osl if row.server_osl is None and row.finish_reason not in (None, *AT_LIMIT) else row.server_osl
            if made is not None and made < row.max_tokens * max(len(self._outputs), 1):
                remark(row, Code.STOPPED_EARLY)
