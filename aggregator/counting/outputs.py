"""A reply's OSL and TPOT, from the counts of its choices' texts."""

import math

import msgspec

from aggregator.counting.batch import Batch, Count, TurnCount, tool_call
from aggregator.figures import formulas, tpot
from aggregator.figures.tpot import Seen, Tpot, Tpots
from aggregator.model.codes import Code
from aggregator.model.finish_reasons import AT_LIMIT
from aggregator.model.reply import Choice, Numbers, Reply, merge_chunks
from aggregator.streams import in_content
from aggregator.streams.dialect import sampling
from shards.inputs import Printed
from shards.text import Json

_NEVER = -(1 << 63)
_CALL_WRAPPER = 32  # tokens around a call that its recount may lack


class Tokens(msgspec.Struct, gc=False):
    all: int
    first: int  # in the first chunk with text
    reasoning: int
    called: int
    answer: int  # the content and the calls
    answer_first: int  # in the first chunk of the content


class Output:
    """One choice: its chunks with text, and the counts of its texts."""

    tokens: Tokens | None = None
    inline: Count | None = None  # reasoning that is part of the content
    _reasoning = _first_reasoning = _first_answer = Count("", 0)

    def __init__(self, choice: Choice, body: Json, batch: Batch) -> None:
        self.choice = choice
        self.times, self.sizes = choice.chunks()
        self.size = sum(self.sizes) if type(self.sizes) is list else choice.size()  # of all its text, in bytes
        # Ids are the count only if all the text came with them.
        self.ids = choice.ids if choice.ids and choice.ids.keys() >= set(self.times) else {}
        content = choice.content.joined()
        # With one chunk there is no TPOT, and so no need to encode the reply again as its own first chunk.
        first = self.times[0] if len(self.times) > 1 else _NEVER
        self.content = batch.add(Printed(content))
        self._first = batch.add(choice.content.at(first))
        answer_start = None
        if choice.reasoning.texts:
            answer_start = 0
            self._reasoning = batch.add(choice.reasoning.joined())
            self._first_reasoning = batch.add(choice.reasoning.at(first))
            self._first_answer = batch.add(choice.content.at(choice.content.times[0]) if content else "")
        elif thought := in_content.thought(content):
            text, answer_start = thought
            self.inline = batch.add(text)
        self.answer_ns = in_content.answer_ns(choice, content, answer_start)
        self._calls = []
        for call in choice.calls.values():
            name, arguments = call.texts()
            turn = TurnCount(batch, ".", {"tool_calls": [tool_call(name, arguments)]}, name + arguments, body)
            self._calls.append((call, turn, batch.add(call.name.at(first) + call.arguments.at(first))))

    def count(self) -> Tokens:
        """Call this once the batch is counted. Raises TokenError."""
        content = self.content.tokens()
        reasoning = self._reasoning.tokens()
        first = self._first.tokens() + self._first_reasoning.tokens()
        called = 0
        for call, turn, first_part in self._calls:
            tokens = turn.added() or turn.bare.tokens()
            came_whole = max([*call.name.times, *call.arguments.times]) == self.times[0]
            first += tokens if came_whole else first_part.tokens()
            called += tokens
        total = content + reasoning + called
        if self.inline:  # it stays a part of the content, which is encoded whole
            reasoning = min(self.inline.tokens(), content)
        if len(self.times) <= 1:
            first = total
        self.tokens = Tokens(total, first, reasoning, called, content + called, self._first_answer.tokens())
        return self.tokens

    def seen(self, server: float | None, ended_ns: int | None, answer_only: bool) -> Seen:
        choice = self.choice
        seen = Seen(self.times, server, choice.silent_tokens, choice.empty_chunks, ended_ns)
        if answer_only:
            seen.times = sorted({time for part in (choice.content, *choice.call_parts()) for time in part.times})
            start = min(seen.times, default=math.inf)
            seen.silent_tokens = [time for time in choice.silent_tokens if time > start]
            seen.empty_chunks = [time for time in choice.empty_chunks if time > start]
        if tokens := self.tokens:
            seen.tokens = tokens.answer if answer_only else tokens.all
            seen.first_tokens = tokens.answer_first if answer_only else tokens.first
        # A call's fragments are not its tokens, since the server has rewritten it.
        for part in (choice.content,) if answer_only else (choice.reasoning, choice.content):
            if part.times:
                seen.pieces += len(part.times)
                seen.first_pieces += part.count_at(seen.times[0])
        return seen


def has_reasoning(outputs: list[Output]) -> bool:
    return any(output.choice.reasoning.texts or output.inline for output in outputs)


def _is_summary(reply: Reply, outputs: list[Output]) -> bool:
    """Tell whether the reasoning that came is less than the model wrote. Uncounted text has at most a token a byte."""
    total = reply.usage.output
    if not any(output.choice.reasoning.texts for output in outputs):
        return False
    if reply.summarized or total is None:
        return reply.summarized
    if counted := reply.usage.reasoning:
        seen = sum(it.tokens.reasoning if it.tokens else sum(it.choice.reasoning.sizes()) for it in outputs)
        return not formulas.is_all_sent(counted, seen)
    seen = sum(it.tokens.all if it.tokens else it.size for it in outputs)
    for choice in reply.choices.values():
        seen += len(choice.silent_tokens + choice.empty_chunks) + _CALL_WRAPPER * len(choice.calls)
    return tpot.is_unseen(total - seen, total)


def _shares(reply: Reply, outputs: list[Output], answer_only: bool) -> tuple[list[float | None], bool]:
    """Return the server's count of each choice's chunks, and whether the server itself gave each."""
    total = reply.usage.output
    thoughts = reply.usage.reasoning
    if total is None or (answer_only and not thoughts):
        return [None] * len(outputs), True
    sent = has_reasoning(outputs) and not answer_only
    total = round(formulas.sent_tokens(total, float(sent), thoughts))
    if len(outputs) == 1:
        return [total], True
    if reply.by_choice or total == sum(output.choice.running or 0 for output in outputs):
        return [output.choice.running for output in outputs], True
    weights = [(it.tokens.all if it.tokens else len(it.times)) + len(it.choice.silent_tokens) for it in outputs]
    return [total * weight / (sum(weights) or 1) for weight in weights], False


def tpots(reply: Reply, outputs: list[Output], body: Json, end_ns: int) -> Tpots:
    """Call this once each output has its tokens, if it can."""
    answer_only = _is_summary(reply, outputs)
    shares, exact = _shares(reply, outputs, answer_only)
    settings = sampling(body)
    has_stop = bool(settings.get("stop") or body.get("stop_sequences"))
    ignores_eos = bool(settings.get("ignore_eos"))
    found = []
    for output, share in zip(outputs, shares, strict=True):
        if output.ids:
            by_ids = tpot.by_ids(output.ids)
            found.append(Tpots(by_ids, by_ids, sorted(output.ids.keys() - output.times)))
            continue
        choice = output.choice
        all_shown = choice.shown is not None and choice.shown == (choice.running if outputs[1:] else reply.usage.output)
        ended = None if all_shown or reply.finish_reason in (None, *AT_LIMIT) else choice.finish_ns or end_ns
        seen = output.seen(share, ended, answer_only)
        each = tpot.of_choice(seen, has_stop, ignores_eos)
        if answer_only and share is None and reply.usage.output is not None:  # its count includes the reasoning
            each.server = Tpot(each.client.ms if output.tokens else tpot.by_pieces(seen), False, Code.UNSENT_TOKENS)
        if not exact:
            each.server.exact = False
            each.client.exact &= each.client.code != Code.EMPTY_CHUNKS
        found.append(each)
    if len(found) == 1:
        return found[0]
    textless_ns = [time for each in found for time in each.textless_ns]
    return Tpots(tpot.mean([each.client for each in found]), tpot.mean([each.server for each in found]), textless_ns)


def chunks(outputs: list[Output], textless_ns: list[int]) -> tuple[Numbers, Numbers]:
    """Return the time of each output chunk, and its size: its bytes of text, or its number of ids."""
    if len(outputs) == 1 and not (textless_ns or outputs[0].ids):
        return outputs[0].times, outputs[0].sizes
    each = [(list(it.ids), list(it.ids.values())) if it.ids else (it.times, it.sizes) for it in outputs]
    return merge_chunks([*each, (textless_ns, [0] * len(textless_ns))])
