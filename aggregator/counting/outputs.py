"""A reply's OSL and TPOT, from the counts of its choices' texts."""

from typing import Any

import msgspec

from aggregator.counting import calls
from aggregator.figures import formulas, tpot
from aggregator.figures.tpot import Figure, Pace, Seen
from aggregator.model.codes import Code
from aggregator.model.finish_reasons import AT_LIMIT
from aggregator.model.reply import Channel, Choice, Numbers, Reply, merge_chunks
from aggregator.streams import in_content
from aggregator.streams.dialect import Json, sampling
from shards.errors import Counts, TokenError

_NEVER = -(1 << 63)
_CALL_WRAPPER = 32  # tokens around a call that its recount may lack


def _whole(count: int | TokenError) -> int:
    if isinstance(count, TokenError):
        raise count
    return count


class Tokens(msgspec.Struct, gc=False):
    all: int
    first: int  # in the first chunk with text
    reasoning: int = 0
    called: int = 0
    answer: int = 0  # in the content and the calls
    answer_first: int = 0


class Output:
    """One choice: its chunks with text, and where its texts are in the batch."""

    __slots__ = ("_at", "answer_ns", "choice", "ids", "inline", "sizes", "times", "tokens")

    def __init__(self, choice: Choice, body: Json, batch: list[Any]) -> None:
        self.choice = choice
        self._at = len(batch)
        self.tokens: Tokens | None = None
        self.times, self.sizes = choice.chunks()
        # Ids are the count only if all the text came with them.
        self.ids = choice.ids if choice.ids and choice.ids.keys() >= set(self.times) else {}
        content = choice.content.joined()
        reasons = bool(choice.reasoning.texts)
        inline = None if reasons else in_content.thought(content)
        self.inline = inline is not None
        self.answer_ns = in_content.answer_ns(choice, content, inline[1] if inline else 0 if reasons else None)
        # With one chunk there is no TPOT, and so no need to encode the reply again as its own first chunk.
        first = self.times[0] if len(self.times) > 1 else _NEVER
        batch += (content, choice.content.at(first))
        if inline:
            batch.append(inline[0])
        elif reasons:
            answers = choice.content.at(choice.content.times[0]) if content else ""
            batch += (choice.reasoning.joined(), choice.reasoning.at(first), answers)
        for call in choice.calls.values():
            batch += calls.inputs(call.name.joined(), call.arguments.joined(), body)
            batch.append(call.name.at(first) + call.arguments.at(first))

    @property
    def size(self) -> int:
        return sum(self.sizes) if len(self.sizes) < 64 else self.choice.size()

    def count(self, counts: Counts) -> Tokens:
        at = self._at + 2
        choice = self.choice
        tokens = Tokens(content := _whole(counts[at - 2]), _whole(counts[at - 1]), answer=content)
        if self.inline:  # it stays a part of the content, which is encoded whole
            tokens.reasoning = min(_whole(counts[at]), content)
            at = at + 1
        elif choice.reasoning.texts:
            tokens.reasoning, first, tokens.answer_first = map(_whole, counts[at : at + 3])
            tokens.all = content + tokens.reasoning
            tokens.first = tokens.first + first
            at = at + 3
        for call in choice.calls.values():
            called = _whole(calls.tokens(*counts[at : at + 3]))
            came_whole = max([*call.name.times, *call.arguments.times]) == self.times[0]
            tokens.first += called if came_whole else _whole(counts[at + 3])
            tokens.called = tokens.called + called
            at = at + 4
        tokens.all = tokens.all + tokens.called
        tokens.answer = content + tokens.called
        tokens.first = tokens.first if len(self.times) > 1 else tokens.all
        self.tokens = tokens
        return tokens

    def seen(self, server: float | None, ended_ns: int | None, answer_only: bool) -> Seen:
        choice = self.choice
        tokens = self.tokens
        times = self.times
        # A call's fragments are not its tokens, since the server has rewritten it.
        texts: tuple[Channel, ...] = (choice.content,) if answer_only else (choice.reasoning, choice.content)
        proofs = choice.silent_tokens
        empties = choice.empty_chunks
        known = (tokens.all, tokens.first) if tokens else (None, None)
        if answer_only:
            times = sorted({time for part in choice.answers() for time in part.times})
            proofs, empties = ([time for time in each if times and time > times[0]] for each in (proofs, empties))
            known = (tokens.answer, tokens.answer_first) if tokens else known
        frames = first_frames = 0
        for part in texts:
            frames += len(part.times)
            first_frames += part.count_at(times[0]) if times else 0
        return Seen(times, frames, first_frames, known[0], known[1], server, proofs, empties, ended_ns)


def _is_summary(reply: Reply, outputs: list[Output]) -> bool:
    """Tell whether the reasoning that came is less than the model wrote. Uncounted text has at most a token a byte."""
    if not any(output.choice.reasoning.texts for output in outputs):
        return False
    if reply.summarized or reply.usage.output is None:
        return reply.summarized
    if counted := reply.usage.reasoning:
        seen = sum(it.tokens.reasoning if it.tokens else sum(it.choice.reasoning.sizes()) for it in outputs)
        return not formulas.is_all_sent(counted, seen)
    seen = sum(it.tokens.all if it.tokens else sum(it.sizes) for it in outputs)
    seen += sum(
        len(it.choice.silent_tokens) + len(it.choice.empty_chunks) + _CALL_WRAPPER * len(it.choice.calls)
        for it in outputs
    )
    return tpot.is_unseen(reply.usage.output - seen, reply.usage.output)


def _shares(reply: Reply, outputs: list[Output], answer_only: bool) -> tuple[list[float | None], bool]:
    """Return the server's count of each choice's chunks, and whether the server itself gave each."""
    total = reply.usage.output
    thoughts = reply.usage.reasoning
    if total is None or (answer_only and not thoughts):
        return [None] * len(outputs), True
    sent = any(output.choice.reasoning.texts or output.inline for output in outputs) and not answer_only
    total = round(formulas.sent_tokens(total, float(sent), thoughts))
    if len(outputs) == 1:
        return [total], True
    if reply.by_choice or total == sum(output.choice.running or 0 for output in outputs):
        return [output.choice.running for output in outputs], True
    weights = [(it.tokens.all if it.tokens else len(it.times)) + len(it.choice.silent_tokens) for it in outputs]
    return [total * weight / (sum(weights) or 1) for weight in weights], False


def paces(reply: Reply, outputs: list[Output], body: Json, end_ns: int) -> Pace:
    """Call this once each output has its tokens, if it can."""
    answer_only = _is_summary(reply, outputs)
    shares, exact = _shares(reply, outputs, answer_only)
    settings = sampling(body)
    stops = bool(settings.get("stop") or body.get("stop_sequences"))
    ignores_eos = bool(settings.get("ignore_eos"))
    found = []
    for output, share in zip(outputs, shares, strict=True):
        if output.ids:
            found.append(Pace(figure := tpot.by_ids(output.ids), figure, sorted(output.ids.keys() - output.times)))
            continue
        choice = output.choice
        all_shown = choice.shown is not None and choice.shown == (choice.running if outputs[1:] else reply.usage.output)
        ended = None if all_shown or reply.finish_reason in (None, *AT_LIMIT) else choice.finish_ns or end_ns
        seen = output.seen(share, ended, answer_only)
        each = tpot.of_choice(seen, stops, ignores_eos)
        if answer_only and share is None and reply.usage.output is not None:  # its count includes the reasoning
            each.server = Figure(each.client.ms if output.tokens else tpot.by_frames(seen), False, Code.UNSENT_TOKENS)
        if not exact:
            each.server.exact = False
            each.client.exact &= each.client.code != Code.EMPTY_CHUNKS
        found.append(each)
    if len(found) == 1:
        return found[0]
    blanks = [time for each in found for time in each.blanks]
    return Pace(tpot.mean([each.client for each in found]), tpot.mean([each.server for each in found]), blanks)


def chunks(outputs: list[Output], blanks: list[int]) -> tuple[Numbers, Numbers]:
    """Return the time of each output chunk, and its size: its bytes of text, or its number of ids."""
    if len(outputs) == 1 and not (blanks or outputs[0].ids):
        return outputs[0].times, outputs[0].sizes
    each = [(list(it.ids), list(it.ids.values())) if it.ids else (it.times, it.sizes) for it in outputs]
    return merge_chunks([*each, (blanks, [0] * len(blanks))])
