"""The layout of `vllm bench serve`'s results and of SGLang's: an object for each run, of parallel arrays.

A request's fields lie far apart in the file, so one run's arrays are held at a time.
"""

from array import array
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate, count
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from aggregator.model.codes import Code
from aggregator.model.record import Outline, Record, as_text
from aggregator.readers import base, tool_summary
from aggregator.readers.cursor import Cursor, Damage
from aggregator.store.capture import as_tags
from shards.text import Json

_LEVEL = ("request_rate", "max_concurrency", "label", "tag")


class Slot(msgspec.Struct):
    """One request's item of each array."""

    input_lens: base.Count
    output_lens: base.Count = 0
    ttfts: float = 0
    itls: Any = ()
    generated_texts: str | None = None
    errors: str | None = None
    start_times: float | None = None
    latencies: float | None = None
    queue_times: float | None = None
    cached_tokens: base.Count | None = None


_ARRAYS = Slot.__struct_fields__


class Run:
    """One run of a file. A tool's subclass knows whose its counts are."""

    option: ClassVar[str]  # it makes the tool write its arrays
    stated: ClassVar[dict[str, str]] = {  # the tool's names for the figures of its summary
        "requests.ok": "completed",
        "osl.total": "total_output_tokens",
        "e2e_ms.mean": "mean_e2el_ms",
        "ttft_ms.mean": "mean_ttft_ms",
        "tpot_ms.mean": "mean_tpot_ms",
    }
    needs: tuple[str, ...] = ("input_lens", "output_lens", "ttfts", "itls")
    embedding = False

    def __init__(self, fields: Json) -> None:
        self.fields = fields
        self.arrays = {name: fields[name] for name in _ARRAYS if isinstance(fields.get(name), list)}
        self.tags: Json = {}

    def add_counts(self, record: Record, outline: Outline, slot: Slot) -> None:
        raise NotImplementedError

    def record(self, number: int, tags: dict[str, str], items: tuple[Any, ...]) -> Record:
        """`number` is the run's in its file, and `items` are the request's, one from each array."""
        slot = msgspec.convert(dict(zip(self.arrays, items, strict=True)), Slot, strict=False)
        start = base.ns(slot.start_times or 0)
        times = [start + base.ns(time) for time in accumulate(_gaps(slot), initial=slot.ttfts)] if slot.ttfts else []
        marks: list[str] = [Code.NO_PROMPT_TEXT]
        outline = Outline(times=[] if self.embedding else times, caveats=marks, partial=True)
        end = max([start + base.ns(slot.latencies or 0), *times[-1:]])
        record = Record(start_ns=start, end_ns=end, tags=tags, outline=outline)
        if slot.errors or not (slot.output_lens or self.embedding):  # a failure may have no message, but has no length
            record.error = as_text(slot.errors or "the file lists it as failed, with no reason")
        if slot.generated_texts:
            record.times = [end]
            record.parts = [slot.generated_texts]
        elif not record.error:
            no_text = Code.NO_REPLY_TEXT if times else Code.NO_CHUNK_OR_TEXT
            marks.append(Code.NO_OUTPUT if self.embedding else no_text)
        if outline.times:
            marks.append(Code.NO_FIRST_CHUNK_TEXT)
        if slot.latencies is None:
            marks.append(Code.NO_END_TIMES if times else Code.NO_LATENCY)
        if slot.start_times is None:
            marks.append(Code.NO_START_TIMES)
            outline.window_ns = base.duration_ns(self.fields.get("duration"))
        self.add_counts(record, outline, slot)
        if number > 1:
            marks.append(Code.SEVERAL_LOAD_LEVELS)
        return record

    def records(self, number: int) -> Iterator[Record]:
        tags = as_tags({**self.tags, "run": number, **{name: self.fields.get(name) for name in _LEVEL}})
        for place, items in enumerate(zip(*self.arrays.values(), strict=False), 1):
            yield from base.attempt(f"run {number}, request {place}", partial(self.record, number, tags, items))

    @classmethod
    def read(cls, path: Path) -> Iterator[Record]:
        return base.walk(path, partial(_read_run, cls, count(1)))


def _gaps(slot: Slot) -> list[float]:
    gaps = list(slot.itls) if isinstance(slot.itls, array) else base.numbers("itls", slot.itls)
    # Some forks give every token a gap, and so repeat the TTFT as the first.
    return gaps[1:] if gaps[:1] == [slot.ttfts] and len(gaps) >= slot.output_lens else gaps


def _load(cursor: Cursor, run: Json) -> None:
    """Fill `run` item by item, so that what is whole survives a cut."""
    for key in cursor.fields():
        if key not in _ARRAYS or cursor.peek() != "[":
            run[key] = cursor.value()
            continue
        items = run[key] = []
        for _ in cursor.items():
            items.append(cursor.value())
            if key == "itls":
                with suppress(TypeError, OverflowError):  # it is looked at with its request
                    items[-1] = array("d", items[-1])


def _read_run(tool: type[Run], numbers: Iterator[int], cursor: Cursor) -> Iterator[Record]:
    fields: Json = {}
    damage = None
    try:
        _load(cursor, fields)
    except Damage as error:
        damage = error
    run = tool(fields)
    if all(name in run.arrays for name in run.needs):
        number = next(numbers)
        stated = {ours: fields.get(theirs) for ours, theirs in run.stated.items()}
        yield from base.headed(tool_summary.encode("vllm", number, stated), run.records(number))
        lengths = set(map(len, run.arrays.values()))
        if len(lengths) > 1 and not damage:
            yield base.unreadable(f"run {number}: its arrays have from {min(lengths)} to {max(lengths)} requests")
    elif not damage:
        yield base.unreadable(f"line {cursor.line}: this run has no requests; they are written under {run.option}")
    if damage:
        raise damage
