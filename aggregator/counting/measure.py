"""The default definition: from one record to one row.

Counting is batched, so a record passes twice: `Measurement(...)` adds its texts to a shared list, and `finish`
takes their counts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aggregator.counting import calls, prompts
from aggregator.model.record import Record
from aggregator.model.reply import Choice, merge_chunks
from aggregator.model.row import Row
from aggregator.streams.parse import parse
from shards.errors import TokenError
from shards.text import mend

Counts = Sequence[int | TokenError]
NO_TOKENIZER = TokenError("no_tokenizer", "there is no tokenizer")


def _total(counts: Counts) -> int:
    total = 0
    for count in counts:
        if type(count) is not int:
            raise count  # type: ignore[misc]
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
    __slots__ = ("_outputs", "_prompt", "body", "record", "reply", "row", "sizes", "times")

    def __init__(self, record: Record, row: Row, batch: list[Any]) -> None:
        self.record, self.row = record, row
        self.reply = reply = parse(record)
        self.body: dict[str, Any] = {}
        self._prompt: slice | TokenError
        try:
            self.body = prompts.decode(record.request)
            row.max_tokens = prompts.max_tokens(self.body)
            items = prompts.inputs(self.body)
            self._prompt = slice(len(batch), len(batch) + len(items))
            batch += items
        except TokenError as error:
            self._prompt = error.with_traceback(None)
        self._outputs = outputs = [_Output(choice, self.body, batch) for choice in reply.choices.values()]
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

    def _ending(self) -> None:
        record, reply, row = self.record, self.reply, self.row
        usage = reply.usage
        row.server_isl, row.server_osl = usage.input, usage.output
        row.server_reasoning_tokens, row.cached_tokens = usage.reasoning, usage.cached
        row.finish_reason, row.http_status, row.tags = reply.finish_reason, record.status, record.tags
        row.error = record.error or reply.error
        if (record.status or 0) >= 400:
            detail = row.error or reply.problem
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
        row.e2e_ms = (record.end_ns - start) / 1e6
        if times:
            row.chunks, row.first_ns, row.last_ns = len(times), times[0], times[-1]
            row.ttft_ms = (times[0] - start) / 1e6
            answers = [part.times[0] for output in self._outputs for part in output.choice.answers() if part.times]
            row.first_answer_ms = (min(answers) - start) / 1e6 if answers else None
        # A summary of the reasoning is seen by the user, but is none of the model's tokens.
        if (summary := self.reply.summary_ns) is not None and summary >= start:
            row.ttft_ms = (min([summary, *times[:1]]) - start) / 1e6

    def note(self, problem: str) -> None:
        self.row.problem = mend(f"{self.row.problem}; {problem}" if self.row.problem else problem)

    def finish(self, counts: Counts) -> None:
        if self.record.problem:
            self.note(self.record.problem)
            return
        self._isl(counts)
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
                self._estimate_tpot()

    def _server_stands_in(self, error: TokenError, figure: str, server: int | None) -> bool:
        error.__traceback__ = None
        allowed = error.code in prompts.ONLY_THE_SERVER or error is NO_TOKENIZER
        if not allowed or server is None:
            self.note(f"no {figure}: {error.message}" + (", and the server sent no usage" if allowed else ""))
        return allowed and server is not None

    def _isl(self, counts: Counts) -> None:
        row = self.row
        try:
            if isinstance(self._prompt, TokenError):
                raise self._prompt
            row.isl, row.isl_source = _total(counts[self._prompt]), "client"
        except TokenError as error:
            if self._server_stands_in(error, "ISL", row.server_isl):
                row.isl, row.isl_source = row.server_isl, "server"

    def _osl(self, counts: Counts) -> None:
        row, paces = self.row, []
        osl = reasoning = called = first = 0
        for output in self._outputs:
            in_content, in_reasoning, in_calls, in_first = output.tokens(counts)
            tokens = in_content + in_reasoning + in_calls
            osl, reasoning, called, first = osl + tokens, reasoning + in_reasoning, called + in_calls, first + in_first
            if len(output.times) > 1 and tokens > in_first:
                paces.append((output.times[-1] - output.times[0]) / 1e6 / (tokens - in_first))
        row.osl, row.reasoning_tokens, row.tool_call_tokens = osl, reasoning, called
        # The server's parser has rewritten a call, so its tokens cannot be known.
        row.osl_source = "estimate" if called else "client"
        if self.times:
            row.first_chunk_tokens = first
            if paces:
                row.tpot_ms, row.tpot_source = sum(paces) / len(paces), row.osl_source

    def _estimate_tpot(self) -> None:
        """Without text or a tokenizer, take each choice's first chunk as one token."""
        row, outputs = self.row, [output for output in self._outputs if output.times]
        if any(output.choice.reasoning.texts for output in outputs):
            row.reasoning_tokens, hidden = row.server_reasoning_tokens, 0
        else:
            hidden = row.server_reasoning_tokens or 0
        spans = [output.times[-1] - output.times[0] for output in outputs if len(output.times) > 1]
        if self.times and spans and (tokens := ((row.osl or 0) - hidden) / len(outputs) - 1) >= 1:
            row.tpot_ms, row.tpot_source = sum(spans) / len(spans) / 1e6 / tokens, "estimate"
