"""MLPerf endpoints' `events.jsonl`: one event a line, with requests interleaved. Only open requests are held."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from aggregator.model.codes import Code
from aggregator.model.record import Outline, Record, Time, as_text
from aggregator.readers import base
from aggregator.store.capture import as_tags
from shards.text import Json

_START = "session.start_performance_tracking"
_STOP = "session.stop_performance_tracking"


class _Prompt(msgspec.Struct, array_like=True, tag="PromptData"):
    text: str | None = None
    token_ids: list[int] | None = None
    messages: list[Any] | None = None
    tools: Any = None
    chat_template_kwargs: Any = None
    chat_template: Any = None
    tool_choice: Any = None

    def body(self) -> Json | None:
        if self.token_ids is None and self.messages is not None:
            fields = msgspec.structs.asdict(self)
            return {name: value for name, value in fields.items() if value is not None and name != "text"}
        prompt = self.text if self.token_ids is None else self.token_ids
        return None if prompt is None else {"prompt": prompt}


class _Output(msgspec.Struct, array_like=True, tag="TextModelOutput"):
    # A stream's text is a list: its first chunk, and the rest.
    output: str | list[str] | None = None
    reasoning: str | list[str] | None = None
    tool_calls: list[Json | list[Json]] | None = None


class _Error(msgspec.Struct, array_like=True, tag="ErrorData"):
    error_type: str = ""
    error_message: str = ""


class _Event(msgspec.Struct):
    event_type: str
    timestamp_ns: Time
    sample_uuid: str | None = None
    conversation_id: str | None = None
    turn: int | None = None
    data: _Prompt | _Output | _Error | None = None
    finish_reason: str | None = None


def _deltas(reply: _Output) -> tuple[Json | None, Json]:
    """Return the first chunk, or None where the file does not set it apart, and the rest."""
    texts = {"reasoning": reply.reasoning or "", "content": reply.output or ""}
    calls = [[call] if isinstance(call, dict) else call for call in reply.tool_calls or ()]
    first: Json | None = None
    if name := next((name for name, text in texts.items() if text), None):
        pieces = texts[name]
        if isinstance(pieces, list):
            first = {name: pieces[0]}
            texts[name] = pieces[1:]
    elif reply.tool_calls and isinstance(reply.tool_calls[0], list):
        first = {"tool_calls": calls.pop(0)}
    rest = {name: "".join(text) for name, text in texts.items()}
    return first, {**rest, "tool_calls": [call for chunk in calls for call in chunk]}


def _add_reply(record: Record, outline: Outline, reply: _Output) -> None:
    first, rest = _deltas(reply)
    record.parts = [first, rest] if first else [rest]
    record.times = [record.start_ns + order for order in range(len(record.parts))]
    if outline.times and not reply.reasoning:
        outline.answer_ns = outline.times[0]
    if outline.times and any(rest.values()):
        if not first:
            outline.caveats.append(Code.NO_FIRST_CHUNK_TEXT)
        if len(outline.times) == 1:
            outline.caveats += Code.NO_LAST_CHUNK_TIME, Code.NO_CHUNK_TIMES
        elif rest["tool_calls"]:  # even stream_all_chunks stamps no call's chunk but a reply's first
            outline.caveats.append(Code.NO_LAST_CHUNK_TIME)


class _Session(msgspec.Struct):
    tracking: bool
    running: bool = False
    now: int = 0
    open: dict[str | None, tuple[Record, Outline]] = {}
    # Completed with no output. An error is stamped after its completion, and so follows it in a sorted file.
    empty: dict[str | None, Record] = {}

    def take(self, event: _Event) -> Record | None:
        key = event.sample_uuid
        time = event.timestamp_ns
        self.now = max(self.now, time)
        record, outline = self.open.get(key, (None, Outline()))  # a new outline is dropped unless it is issued
        match event.event_type:
            case "session.started" | "session.ended" as kind:
                self.running = kind == "session.started"
            case kind if kind in (_START, _STOP):
                self.tracking = kind == _START
            case "sample.issued" if self.tracking and not record:  # a retry keeps its first start
                body = event.data.body() if isinstance(event.data, _Prompt) else None
                tags = as_tags({"conversation": event.conversation_id or None, "turn": event.turn})
                record = Record(id=key and as_text(key), start_ns=time, request=body, tags=tags, outline=outline)
                self.open[key] = record, outline
            case "sample.recv_first" | "sample.recv_non_first":
                outline.times.append(time)
            case "sample.complete" if record:
                del self.open[key]
                return self._complete(record, outline, event)
            case kind if kind.startswith("error."):
                if record:
                    _note_error(record, event)
                elif record := self.empty.pop(key, None):
                    _note_error(record, event)
                    return _failed(record)
        return None

    def _complete(self, record: Record, outline: Outline, event: _Event) -> Record | None:
        record.end_ns = event.timestamp_ns
        record.finish_reason = event.finish_reason and as_text(event.finish_reason)
        if isinstance(event.data, _Output):
            _add_reply(record, outline, event.data)
        if event.data or record.end_ns < record.start_ns:
            return record
        if record.error:
            return _failed(record)
        earlier = self.empty.get(event.sample_uuid)
        self.empty[event.sample_uuid] = record
        return earlier


def _note_error(record: Record, event: _Event) -> None:
    error = event.data if isinstance(event.data, _Error) else _Error()
    record.error = record.error or as_text(error.error_message or error.error_type or event.event_type)


def _failed(record: Record) -> Record:
    """A failure has no text in the file, but one that had no chunk is known to be empty."""
    record.parts = None if record.outline and record.outline.times else []
    return record


def _opening(event: _Event) -> Record | None:
    return Record() if event.event_type in ("session.started", _START) else None


def read(path: Path) -> Iterator[Record]:
    # A file from which the session's events have been filtered is measured whole.
    session = _Session(tracking=all(found.unreadable for found in base.each(_Event, _opening, path)))
    damaged = False
    for record in base.each(_Event, session.take, path):
        damaged = bool(record.unreadable)
        yield record
    yield from session.empty.values()
    for record, _ in session.open.values():
        record.end_ns = session.now
        record.cancelled = not record.error
        yield record
    if session.running and not damaged:
        yield base.unreadable("the file is cut short, or still being written: it has no session.ended")
