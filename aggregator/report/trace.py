"""One request, explained: its row, its attempts, its chunks in time, and its text from the journal."""

import json
from itertools import pairwise
from typing import Any

from aggregator.counting import units
from aggregator.model.codes import GUESSES, Code
from aggregator.model.record import Record, as_text, elapsed_ms
from aggregator.model.reply import Choice
from aggregator.store import sql
from aggregator.store.union import Member
from aggregator.streams import dialects
from aggregator.streams.parse import parse
from shards.errors import SetupError, TokenError, describe
from shards.text import mend

Data = dict[str, Any]
_STALLS = 3
_CHARACTERS = 300
_PARTS = 6
_OF_ATTEMPTS = ("attempt", "status", "ttft_ms", "e2e_ms", "error", "source", "writer")
# Where the APIs keep what the model reads.
_PROMPT = (
    *("system", "instructions", "systemInstruction", "messages", "contents"),
    *("input", "inputs", "text_input", "prompt", "text"),
)


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _message(name: str, item: Any) -> Data:
    if not (isinstance(item, dict) and "role" in item):
        return {"role": name, "text": _json(item)}
    rest = {key: value for key, value in item.items() if key != "role" and value is not None}
    return {"role": _json(item["role"]), "text": _json(rest["content"] if list(rest) == ["content"] else rest)}


def _prompt(body: Data) -> list[Data]:
    found = []
    for name in filter(body.get, _PROMPT):
        several = isinstance(body[name], list) and isinstance(body[name][0], dict | str)
        found += [_message(name, item) for item in (body[name] if several else [body[name]])]
    return found or [_message("body", body)] * bool(body)


def _reply(choices: dict[int, Choice]) -> list[Data]:
    found = []
    for index, choice in choices.items():
        texts = [("reasoning", choice.reasoning.joined()), ("answer", choice.content.joined())]
        texts += [("tool call", f"{call.name.joined()}({call.arguments.joined()})") for call in choice.calls.values()]
        found += [{"role": f"{role} {index}" if len(choices) > 1 else role, "text": it} for role, it in texts if it]
    return found


def _shortened(parts: list[Data], full: bool) -> list[Data]:
    """Keep the start and the end, of the list and of each text."""
    if not full and (more := len(parts) - _PARTS) > 1:
        parts = [*parts[:2], {"role": "…", "text": f"[{more:,} more]"}, *parts[2 - _PARTS :]]
    half = _CHARACTERS // 2
    return [
        part | {"text": f"{part['text'][:half]} […{more:,} more characters…] {part['text'][-half:]}"}
        if not full and (more := len(part["text"]) - _CHARACTERS) > half
        else part
        for part in ({key: mend(text) for key, text in part.items()} for part in parts)
    ]


def _texts(record: Record | None, full: bool) -> Data:
    if not record or record.unreadable:
        why = record.unreadable if record else "the run did not keep it (keep_text was off)"
        return {"prompt": [], "reply": [], "no_text": why}
    try:
        body = dialects.decode_body(record.request)
        why = None
    except TokenError as error:
        body = {}
        why = str(error)
    prompt = _prompt(body)
    reply = _reply(parse(record, body).choices)
    return {"prompt": _shortened(prompt, full), "reply": _shortened(reply, full), "no_text": record.problem or why}


def _tpot(row: Data) -> Data | None:
    """`tokens` is given only where it and `span_ms` give the stored figure."""
    if not row["tpot_ms"]:
        return None
    single = (row["choices"] or 1) == 1 and None not in (row["first_ns"], row["last_ns"])
    span = elapsed_ms(row["first_ns"], row["last_ns"]) if single else None
    tokens = (row["osl"] or 0) - (row["first_chunk_tokens"] or 1)
    plain = span and round(span / row["tpot_ms"], 6) == tokens
    reasons = [Code(code).message for code in (row["caveats"] or "").split() if code in GUESSES]
    return {"span_ms": span, "tokens": tokens if plain else None, "reasons": reasons}


def of(members: list[Member], id: object, attempt: int | None = None, full: bool = False) -> Data:
    query = "select * from requests where id = ? order by start_ns, writer, seq"
    with sql.query(members, query, [as_text(id)]) as reader:
        rows = [row for batch in reader for row in sql.as_dicts(batch)]
    if not (chosen := [row for row in rows if attempt in (None, row["attempt"])]):
        which = (
            f"attempt {attempt} of the id {id!r} does not exist" if rows else f"no counted request has the id {id!r}"
        )
        raise KeyError(which)
    row = max(reversed(chosen), key=lambda row: row["end_ns"] or 0)
    times, sizes = (row.pop(name) or [] for name in ("chunk_ns", "chunk_bytes"))
    origin = row["start_ns"] if row["start_ns"] is not None else times and times[0] - (row["ttft_ms"] or 0) * 1e6
    gaps = [None, *(elapsed_ms(*pair) for pair in pairwise(times))]
    chunks = [
        {"number": at + 1, "at_ms": elapsed_ms(origin, time), "gap_ms": gaps[at], "bytes": sizes[at]}
        for at, time in enumerate(times)
    ]
    (member,) = (member for member in members if member.account.writer.name == row["writer"])
    try:
        texts = _texts(units.record_at(member.account.writer.folder, row["seq"]), full)
    except (OSError, SetupError) as error:
        texts = {"prompt": [], "reply": [], "no_text": f"the journal cannot be read: {describe(error)}"}
    return {
        "request": row,
        "attempts": [{name: other[name] for name in _OF_ATTEMPTS} | {"shown": other is row} for other in rows],
        "tpot": _tpot(row),
        "chunks": chunks,
        "stalls": sorted(chunks[1:], key=lambda chunk: -chunk["gap_ms"])[:_STALLS],
        "full": full,
        **texts,
    }
