"""One request, explained: its row, its attempts, its chunks in time, and its text from the journal."""

import json
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from aggregator.counting import units
from aggregator.model.codes import GUESSES
from aggregator.model.record import as_text, elapsed_ms
from aggregator.model.reply import Choice
from aggregator.model.row import Row
from aggregator.store import sql
from aggregator.store.union import Member
from aggregator.streams import dialects
from aggregator.streams.parse import parse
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


class TracedRow(Row, kw_only=True):
    clock_offset_ns: int
    attempt: int
    in_flight: int | None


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
        several = isinstance(body[name], list) and isinstance(body[name][0], dict | str)
        found += [_message(name, item) for item in (body[name] if several else [body[name]])]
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


def of(members: list[Member], id: object, attempt: int | None = None, full: bool = False) -> TraceData:
    query = "select * from requests where id = ? order by start_ns, writer, seq"
    with sql.query(members, query, [as_text(id)]) as reader:
        found = sql.as_dicts(reader.read_all())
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
    )
