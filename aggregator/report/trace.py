"""One request, explained: its row, its attempts, its chunks in time, and its text from the journal."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from aggregator.counting import units
from aggregator.model.codes import GUESSES
from aggregator.model.record import as_text, elapsed_ms
from aggregator.model.reply import Choice
from aggregator.model.row import Row
from aggregator.report import parting
from aggregator.report.parting import Parting
from aggregator.store import sql
from aggregator.store.columns import WALL_NS
from aggregator.store.union import Member
from aggregator.streams import dialects
from aggregator.streams.parse import parse
from shards.counter import TokenCounter
from shards.errors import SetupError, TokenError, describe
from shards.text import Json, mend

_STALLS = 3
_CHARACTERS = 150  # that are shown at each end of a long text
_PASSAGES = 6
# Where the APIs keep what the model reads.
_PROMPT = (
    *("system", "instructions", "systemInstruction", "messages", "contents"),
    *("input", "inputs", "text_input", "prompt", "text"),
)
# The requests with what puts them on one axis of time, and the one that is shown.
_BESIDE = f"""
with other as not materialized (select *, if(start_ns < {WALL_NS}, clock_offset_ns, 0) as shift from requests),
    it as (from other where writer = ? and seq = ?::bigint)
"""
_WAITING = f"""{_BESIDE}
select count(*) as requests,
    coalesce(sum(coalesce(other.server_isl, other.isl) - coalesce(other.cached_tokens, 0)), 0) as tokens
from other, it
where (other.writer, other.seq) != (it.writer, it.seq)
    and (other.source = it.source or least(other.start_ns + other.shift, it.start_ns + it.shift) >= {WALL_NS})
    and other.start_ns + other.shift < it.first_ns + it.shift
    and coalesce(other.first_ns, if(other.status = 'ok', null, other.end_ns)) + other.shift > it.start_ns + it.shift
"""
# Reuse goes by steps of some tokens, and may miss the request that shares a little more. So the latest are tried too.
_EARLIER = f"""{_BESIDE}
select other.id, other.writer, other.seq, other.end_ns + other.shift <= it.start_ns + it.shift as ended
from other, it
where other.source = it.source and other.model is not distinct from it.model and coalesce(other.http_status, 0) < 400
    and (other.start_ns + other.shift, other.seq) < (it.start_ns + it.shift, it.seq)
order by other.id = ? desc, other.start_ns + other.shift desc
limit 8
"""


class TracedRow(Row, kw_only=True):
    clock_offset_ns: int
    attempt: int
    in_flight: int | None
    reusable_tokens: int | None
    reuses: str | None


class Attempt(Struct):
    attempt: int
    status: str
    ttft_ms: float | None
    e2e_ms: float | None
    error: str | None
    source: str | None
    writer: str
    shown: bool


class TpotWorking(Struct):
    span_ms: float | None
    tokens: int | None  # only where it and `span_ms` give the stored figure
    reasons: list[str]


class Chunk(Struct):
    number: int
    at_ms: float
    gap_ms: float | None
    bytes: int


class Passage(Struct):
    role: str
    text: str


class Waiting(Struct):
    """The other requests that waited for their first token while this one did."""

    requests: int
    tokens: int  # of their prompts, less those that the server says were cached


class TraceData(Struct):
    """What `tokenlane show --json` prints."""

    request: TracedRow
    attempts: list[Attempt]
    tpot: TpotWorking | None
    chunks: list[Chunk]
    stalls: list[Chunk]
    full: bool
    prompt: list[Passage]
    reply: list[Passage]
    no_text: str | None
    waiting: Waiting | None
    parting: Parting | None
    no_parting: str | None  # why the texts cannot be compared


def _json(value: Any) -> str:
    return mend(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def _message(name: str, item: Any) -> Passage:
    if not (isinstance(item, dict) and "role" in item):
        return Passage(name, _json(item))
    rest = {key: value for key, value in item.items() if key != "role" and value is not None}
    return Passage(_json(item["role"]), _json(rest["content"] if list(rest) == ["content"] else rest))


def _prompt(body: Json) -> list[Passage]:
    found = []
    for name in filter(body.get, _PROMPT):
        match body[name]:
            case [dict() | str(), *_] as items:
                found += [_message(name, item) for item in items]
            case item:
                found.append(_message(name, item))
    return [_message("body", body)] if body and not found else found


def _reply(choices: dict[int, Choice]) -> Iterator[Passage]:
    for index, choice in choices.items():
        texts = [("reasoning", choice.reasoning.joined()), ("answer", choice.content.joined())]
        texts += [("tool call", f"{call.name.joined()}({call.arguments.joined()})") for call in choice.calls.values()]
        for role, text in texts:
            if text:
                yield Passage(f"{role} {index}" if len(choices) > 1 else role, mend(text))


def _shortened(passages: list[Passage]) -> list[Passage]:
    """Keep the start and the end, of the list and of each text."""
    more = len(passages) - _PASSAGES
    if more > 1:
        passages = [*passages[:2], Passage("…", f"[{more:,} more]"), *passages[2 - _PASSAGES :]]
    for passage in passages:
        text = passage.text
        more = len(text) - 2 * _CHARACTERS
        if more > _CHARACTERS:
            passage.text = f"{text[:_CHARACTERS]} […{more:,} more characters…] {text[-_CHARACTERS:]}"
    return passages


def _texts(member: Member, seq: int) -> tuple[list[Passage], list[Passage], str | None]:
    """Return the prompt, the reply, and why any of them is missing."""
    try:
        record = units.record_at(member.writer.folder, seq)
    except (OSError, SetupError) as error:
        return [], [], f"the journal cannot be read: {describe(error)}"
    if not record or record.unreadable:
        return [], [], record.unreadable if record else "the run did not keep it (keep_text was off)"
    body = {}
    try:
        body = dialects.decode_body(record.request)
    except TokenError as error:
        record.problem = record.problem or str(error)
    return _prompt(body), list(_reply(parse(record, body).choices)), record.problem


def _working(row: TracedRow) -> TpotWorking | None:
    if not row.tpot_ms:
        return None
    reasons = [code.message for code in GUESSES if code in (row.caveats or "").split()]
    if (row.choices or 1) > 1 or row.first_ns is None:
        return TpotWorking(None, None, reasons)
    span = elapsed_ms(row.first_ns, row.last_ns)
    tokens = (row.osl or 0) - (row.first_chunk_tokens or 1)
    return TpotWorking(span, tokens if span and round(span / row.tpot_ms, 6) == tokens else None, reasons)


def _chunks(row: TracedRow, times: list[int], sizes: list[int]) -> Iterator[Chunk]:
    for at, time in enumerate(times):
        start = times[0] - (row.ttft_ms or 0) * 1e6 if row.start_ns is None else row.start_ns
        yield Chunk(at + 1, elapsed_ms(start, time), elapsed_ms(times[at - 1], time) if at else None, sizes[at])


def _selected(members: list[Member], query: str, *parameters: object, derive: bool = False) -> list[Json]:
    with sql.query(members, query, list(map(str, parameters)), derive=derive) as reader:
        return sql.as_dicts(reader.read_all())


def _parting(members: list[Member], row: TracedRow, counter_of: Callable[[Member], TokenCounter]) -> Parting | None:
    """Raises what a journal, a tokenizer or a template does."""
    writers = {member.writer.name: member for member in members}

    def text_of(writer: str, seq: int, with_reply: bool) -> str:
        record = units.record_at(writers[writer].writer.folder, seq)
        if not record or record.unreadable:
            raise TokenError("not_kept", "the run did not keep their text")
        return parting.text_of(record, counter_of(writers[writer]), with_reply)

    earlier = _selected(members, _EARLIER, row.writer, row.seq, row.reuses)
    ours = text_of(row.writer, row.seq, False) if earlier else ""
    found = []
    for it in earlier:
        try:
            found.append(parting.between(it["id"], text_of(it["writer"], it["seq"], it["ended"]), ours))
        except TokenError:
            if it["id"] == row.reuses and not found:
                raise
    return max(found, key=lambda it: it.characters, default=None)


def of(
    members: list[Member], counter_of: Callable[[Member], TokenCounter], id: object, attempt: int | None, full: bool
) -> TraceData:
    query = "select * from requests where id = ? order by start_ns, writer, seq"
    found = _selected(members, query, as_text(id), derive=True)
    timings = [(it.pop("chunk_ns") or [], it.pop("chunk_bytes") or []) for it in found]
    rows = [TracedRow(**it) for it in found]
    if not rows:
        raise KeyError(f"no counted request has the id {id!r}")
    chosen = [row for row in rows if attempt in (None, row.attempt)]
    if not chosen:
        raise KeyError(f"attempt {attempt} of the id {id!r} does not exist")
    row = max(reversed(chosen), key=lambda row: row.end_ns or 0)
    chunks = list(_chunks(row, *timings[rows.index(row)]))
    [member] = (member for member in members if member.writer.name == row.writer)
    prompt, reply, no_text = _texts(member, row.seq)
    [waiting] = _selected(members, _WAITING, row.writer, row.seq)
    parted = no_parting = None
    try:
        parted = None if row.reusable_tokens is None else _parting(members, row, counter_of)
    except (OSError, SetupError, TokenError) as error:
        no_parting = describe(error) if isinstance(error, OSError) else str(error)
    return TraceData(
        request=row,
        attempts=[
            Attempt(it.attempt, it.status, it.ttft_ms, it.e2e_ms, it.error, it.source, it.writer, it is row)
            for it in rows
        ],
        tpot=_working(row),
        chunks=chunks,
        stalls=sorted(chunks[1:], key=lambda chunk: -(chunk.gap_ms or 0))[:_STALLS],
        full=full,
        prompt=prompt if full else _shortened(prompt),
        reply=reply if full else _shortened(reply),
        no_text=no_text,
        waiting=None if row.first_ns is None else Waiting(**waiting),
        parting=parted,
        no_parting=no_parting,
    )
