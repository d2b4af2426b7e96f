"""The layout of `vllm bench serve`'s results and of SGLang's: an object for each run, of parallel arrays.

A request's fields lie far apart in the file, so one run's arrays are held at a time.
"""

from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate, count
from pathlib import Path
from typing import Any

import msgspec

from aggregator.model.codes import Code
from aggregator.model.record import Outline, Record, as_text
from aggregator.readers import base
from aggregator.readers.cursor import Cursor, Damage
from aggregator.store.capture import as_tags
from shards.errors import describe

_LEVEL = ("request_rate", "max_concurrency", "label", "tag")
Run = dict[str, Any]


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
STREAM_ARRAYS = frozenset(_ARRAYS[:4])


class Reading(msgspec.Struct, frozen=True, kw_only=True):
    """How a tool's module reads one run."""

    record: Callable[[Slot], Record]
    summary: Callable[[int], str]  # from the run's number
    needs: frozenset[str] = STREAM_ARRAYS
    tags: dict[str, Any] = {}


def stated(run: Run, e2e: str) -> dict[str, Any]:
    """Return the figures that both tools' summaries have. `e2e` is the tool's name for the mean E2E."""
    names = {"requests.ok": "completed", "osl.total": "total_output_tokens", "e2e_ms.mean": e2e}
    names |= {"ttft_ms.mean": "mean_ttft_ms", "tpot_ms.mean": "mean_tpot_ms"}
    return {ours: run.get(theirs) for ours, theirs in names.items()}


def outlined(slot: Slot, run: Run, embedding: bool) -> tuple[Record, Outline]:
    """Return a request with its times, text and error. Whose its counts are depends on the tool."""
    start = base.ns(slot.start_times or 0)
    # A failure may have no message, but it never has a length.
    error = slot.errors or (None if slot.output_lens or embedding else "the file lists it as failed, with no reason")
    times = [start + base.ns(time) for time in accumulate(_gaps(slot), initial=slot.ttfts)] if slot.ttfts else []
    outline = Outline(times=[] if embedding else times, caveats=[Code.NO_PROMPT_TEXT], partial=True)
    record = Record(start_ns=start, error=error and as_text(error), outline=outline)
    record.end_ns = max([start + base.ns(slot.latencies or 0), *times[-1:]])
    if slot.generated_texts:
        record.times = [record.end_ns]
        record.parts = [slot.generated_texts]
    elif not error:
        outline.caveats.append(Code.NO_OUTPUT if embedding else Code.NO_REPLY_TEXT if times else Code.NO_CHUNK_OR_TEXT)
    outline.caveats += [Code.NO_FIRST_CHUNK_TEXT] * bool(outline.times)
    if slot.latencies is None:
        outline.caveats.append(Code.NO_END_TIMES if times else Code.NO_LATENCY)
    if slot.start_times is None:
        outline.caveats.append(Code.NO_START_TIMES)
        outline.window_ns = base.duration_ns(run.get("duration"))
    return record, outline


def _gaps(slot: Slot) -> list[float]:
    gaps = list(slot.itls) if isinstance(slot.itls, array) else base.numbers("itls", slot.itls)
    # Some forks give every token a gap, and so repeat the TTFT as the first.
    return gaps[1:] if gaps[:1] == [slot.ttfts] and len(gaps) >= slot.output_lens else gaps


def _load(cursor: Cursor, run: Run) -> None:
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


def _records(run: Run, arrays: dict[str, list[Any]], number: int, reading: Reading) -> Iterator[Record]:
    tags = as_tags({**reading.tags, "run": number, **{name: run.get(name) for name in _LEVEL}})
    for index, items in enumerate(zip(*arrays.values(), strict=False)):
        try:
            record = reading.record(msgspec.convert(dict(zip(arrays, items, strict=True)), Slot, strict=False))
            record.tags = tags
            if record.outline and number > 1:
                record.outline.caveats.append(Code.SEVERAL_LOAD_LEVELS)
            yield base.timed(record)
        except base.MISSHAPEN as error:
            yield base.unreadable(f"run {number}, request {index + 1}: {describe(error)}")


def _run(cursor: Cursor, numbers: Iterator[int], option: str, tool: Callable[[Run], Reading]) -> Iterator[Record]:
    run: Run = {}
    damage = None
    try:
        _load(cursor, run)
    except Damage as error:
        damage = error
    arrays = {name: run[name] for name in _ARRAYS if isinstance(run.get(name), list)}
    reading = tool(run)
    if arrays.keys() >= reading.needs:
        number = next(numbers)
        yield from base.headed(lambda: reading.summary(number), _records(run, arrays, number, reading))
        if not damage and len(lengths := set(map(len, arrays.values()))) > 1:
            yield base.unreadable(f"run {number}: its arrays have from {min(lengths)} to {max(lengths)} requests")
    elif not damage:
        yield base.unreadable(f"line {cursor.line}: this run has no requests; they are written under {option}")
    if damage:
        raise damage


def read(path: Path, option: str, tool: Callable[[Run], Reading]) -> Iterator[Record]:
    """`option` makes the tool write its arrays."""
    numbers = count(1)
    return base.walk(path, lambda cursor: _run(cursor, numbers, option, tool))
