"""From one record to one row, under the default definition.

Counting is batched, so a record passes twice: `Measurement(...)` adds its texts to a shared list, and `finish`
takes their counts.
"""

from collections.abc import Sequence
from typing import Any

from aggregator.counting import calls, file_figures
from aggregator.counting.recounts import RECOUNTS
from aggregator.counting.row_times import set_chunk_times, set_tpot
from aggregator.model import caveats
from aggregator.model.formulas import elapsed_ms, joint_span_ms
from aggregator.model.record import Record
from aggregator.model.reply import Choice, merge_chunks
from aggregator.model.row import CLIENT_ERROR, HTTP_ERROR, Row, remark
from aggregator.streams import dialects
from aggregator.streams.parse import parse
from shards.errors import Counts, TokenError
from shards.inputs import ESTIMATE, Noted, Request
from shards.text import mend

NO_TOKENIZER = TokenError("no_tokenizer", "there is no tokenizer")
# The codes of what no client can count, for which the server's figure stands in.
_ONLY_THE_SERVER = frozenset({"not_text", "held_by_server", "not_kept", NO_TOKENIZER.code})


def _total(counts: Counts) -> int:
    total = 0
    for count in counts:
        if not isinstance(count, int):
            raise count
        total += count
    return total


class _Output:
    """One choice: its chunks, and where its texts are in the batch."""

    __slots__ = ("at", "choice", "sizes", "times")

    def __init__(self, choice: Choice, body: dict[str, Any], batch: list[Any]) -> None:
        self.choice, self.at = choice, len(batch)
        self.times, self.sizes = choice.chunks()
        # With one chunk there is no TPOT, and so no need to encode the reply again as its own first chunk.
        first = self.times[0] if len(self.times) > 1 else -(1 << 63)
        batch += (choice.content.joined(), choice.content.at(first))
        if choice.reasoning.texts:
            batch += (choice.reasoning.joined(), choice.reasoning.at(first))
        for call in choice.calls.values():
            batch += calls.inputs(call.name.joined(), call.arguments.joined(), body)
            batch.append(call.name.at(first) + call.arguments.at(first))

    def tokens(self, counts: Counts) -> tuple[int, int, int, int]:
        """Return the tokens of the content, the reasoning, the calls and the first chunk."""
        at = self.at + 2
        content, first, reasoning, called = _total(counts[at - 2 : at - 1]), _total(counts[at - 1 : at]), 0, 0
        if self.choice.reasoning.texts:
            reasoning, first, at = _total(counts[at : at + 1]), first + _total(counts[at + 1 : at + 2]), at + 2
        for call in self.choice.calls.values():
            tokens = _total([calls.tokens(*counts[at : at + 3])])
            came_whole = max(call.name.times + call.arguments.times) == self.times[0]
            first += tokens if came_whole else _total(counts[at + 3 : at + 4])
            called, at = called + tokens, at + 4
        return content, reasoning, called, first if len(self.times) > 1 else content + reasoning + called


class Measurement:
    __slots__ = ("_outputs", "_prompt", "_recounts", "body", "record", "reply", "row", "sizes", "times")

    def __init__(self, record: Record, row: Row, batch: list[Any], definitions: Sequence[str]) -> None:
        """The row gets the own counts of `definitions` too."""
        self.record, self.row = record, row
        self.reply = reply = parse(record)
        body: dict[str, Any] = {}
        self._prompt: int | TokenError
        try:
            body = dialects.decode_body(record.request)
            row.max_tokens = dialects.token_limit(body)
            self._prompt = len(batch)
            batch.append(Request(body))
        except TokenError as error:
            self._prompt = error.with_traceback(None)
        self.body = body
        self._outputs = outputs = [_Output(choice, body, batch) for choice in reply.choices.values()]
        if len(outputs) == 1:
            self.times, self.sizes = outputs[0].times, outputs[0].sizes
        else:
            self.times, self.sizes = merge_chunks([(output.times, output.sizes) for output in outputs])
        if reply.has_text:
            row.choices, row.output_bytes = len(outputs), sum(self.sizes)
        if not reply.streamed:
            self.times, self.sizes = [], []
        self._ending()
        self._timing()
        self._recounts = [] if record.problem else [RECOUNTS[name](record, batch) for name in definitions]

    def _ending(self) -> None:
        record, reply, row = self.record, self.reply, self.row
        usage = reply.usage
        row.server_isl, row.server_osl = usage.input, usage.output
        row.server_reasoning_tokens, row.cached_tokens = usage.reasoning, usage.cached
        row.finish_reason, row.http_status, row.tags = reply.finish_reason, record.status, record.tags
        row.error, row.error_code = (record.error, CLIENT_ERROR) if record.error else (reply.error, reply.error_code)
        if (record.status or 0) >= 400:
            detail, row.error_code = row.error or reply.problem, HTTP_ERROR
            row.status, row.error = "failed", f"HTTP {record.status}: {detail}" if detail else f"HTTP {record.status}"
        elif record.cancelled and not reply.error:
            row.status = "unfinished"
        else:
            row.status = "failed" if row.error else "ok"

    def _timing(self) -> None:
        record, row, times = self.record, self.row, self.times
        row.scheduled_ns, row.start_ns, row.end_ns = record.scheduled_ns, (start := record.start_ns), record.end_ns
        if record.end_ns < start or (times and times[0] < start):
            self.times, self.sizes = [], []
            self.note("it has a time before its start; take every t_ns from one clock")
            return
        row.e2e_ms = elapsed_ms(start, record.end_ns)
        if times:
            answers = [part.times[0] for output in self._outputs for part in output.choice.answers() if part.times]
            row.chunks = len(times)
            set_chunk_times(row, start, times[0], times[-1], min(answers, default=None))
        # A summary of the reasoning is seen by the user, but is none of the model's tokens.
        if (summary := self.reply.summary_ns) is not None and summary >= start:
            row.ttft_ms = elapsed_ms(start, min([summary, *times[:1]]))

    def note(self, problem: str) -> None:
        self.row.problem = mend(f"{self.row.problem}; {problem}" if self.row.problem else problem)

    def finish(self, counts: Counts) -> None:
        if self.record.problem:
            self.note(self.record.problem)
        else:
            self._isl(counts)
            self._output(counts)
        if outline := self.record.outline:
            self.times, self.sizes = file_figures.apply(self.row, outline, not self.record.problem)
        for recount in self._recounts:
            recount(self.row, counts)

    def _output(self, counts: Counts) -> None:
        row, reply = self.row, self.reply
        try:
            if reply.problem:
                raise TokenError("unreadable", reply.problem)
            if not reply.has_text:
                raise TokenError("not_kept", "the input has no reply text")
            self._osl(counts)
        except TokenError as error:
            if self._server_stands_in(error, "OSL", row.server_osl):
                row.osl, row.osl_source = row.server_osl, "server"
                if any(output.choice.reasoning.texts for output in self._outputs):
                    row.reasoning_tokens = row.server_reasoning_tokens
                # The server gives one count for all choices, so they are taken to share it as they share the chunks.
                self._tpot([len(output.times) - 1 for output in self._outputs])

    def _server_stands_in(self, error: TokenError, figure: str, server: int | None) -> bool:
        error.__traceback__ = None
        allowed = error.code in _ONLY_THE_SERVER
        if not allowed or server is None:
            self.note(f"no {figure}: {error.message}" + (", and the server sent no usage" if allowed else ""))
        return allowed and server is not None

    def _isl(self, counts: Counts) -> None:
        row = self.row
        try:
            count = self._prompt if isinstance(self._prompt, TokenError) else counts[self._prompt]
            row.isl, row.isl_source = _total([count]), "client"
            for note in count.notes if isinstance(count, Noted) else ():
                row.isl_source = "estimate" if note.code == ESTIMATE else row.isl_source
                remark(row, caveats.PROMPT_ESTIMATED if note.code == ESTIMATE else note.code, note.message)
        except TokenError as error:
            if self._server_stands_in(error, "ISL", row.server_isl):
                row.isl, row.isl_source = row.server_isl, "server"

    def _osl(self, counts: Counts) -> None:
        row, later = self.row, []
        osl = reasoning = called = first = 0
        for output in self._outputs:
            in_content, in_reasoning, in_calls, in_first = output.tokens(counts)
            tokens = in_content + in_reasoning + in_calls
            osl, reasoning, called, first = osl + tokens, reasoning + in_reasoning, called + in_calls, first + in_first
            later.append(tokens - in_first)
        row.osl, row.reasoning_tokens, row.tool_call_tokens = osl, reasoning, called
        # The server's parser has rewritten a call, so its tokens cannot be known.
        row.osl_source = "estimate" if called else "client"
        if self.times:
            row.first_chunk_tokens = first
        self._tpot(later)

    def _tpot(self, later: list[int]) -> None:
        """`later` has each choice's tokens after its first chunk."""
        if self.times:
            pairs = zip(self._outputs, later, strict=True)
            set_tpot(
                self.row, joint_span_ms([(elapsed_ms(it.times[0], it.times[-1]), n) for it, n in pairs if it.times])
            )
