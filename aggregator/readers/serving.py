"""The results of `vllm bench serve` and of SGLang's fork of it: an object for each run, of parallel arrays.

A request's fields lie far apart in the file, so one run's arrays are held at a time.
"""

from array import array
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, count
from pathlib import Path
from typing import Any

import msgspec

from aggregator.model import caveats
from aggregator.model.record import Outline, Record, as_tags, as_text
from aggregator.readers import base
from aggregator.readers.cursor import Cursor, Damage
from shards.errors import describe

_LEVEL = ("request_rate", "max_concurrency", "label", "tag")


class _Slot(msgspec.Struct):
    """One request's item of each array."""

    input_lens: base.Count
    output_lens: base.Count
    ttfts: float
    itls: Any
    generated_texts: str | None = None
    errors: str | None = None
    start_times: float | None = None
    latencies: float | None = None
    cached_tokens: base.Count | None = None


_ARRAYS = _Slot.__struct_fields__
_NEEDED = _ARRAYS[:4]


def _record(slot: _Slot, run: dict[str, Any], tags: dict[str, str], marks: list[str]) -> Record:
    start = base.ns(slot.start_times or 0)
    # A failure may have no message, but it never has a length.
    error = slot.errors or (None if slot.output_lens else "the file lists it as failed, with no reason")
    gaps = slot.itls if isinstance(slot.itls, array) else base.numbers("itls", slot.itls)
    times = [start + base.ns(time) for time in accumulate(gaps, initial=slot.ttfts)] if slot.ttfts else []
    outline = Outline(times=times, caveats=[caveats.NO_PROMPT, *marks], partial=True)
    record = Record(start_ns=start, error=error and as_text(error), tags=tags, outline=outline)
    record.end_ns = max([start + base.ns(slot.latencies or 0), *times[-1:]])
    cached = {"cached_tokens": slot.cached_tokens}
    record.usage = base.usage(slot.input_lens, None if error else slot.output_lens, prompt_tokens_details=cached)
    if slot.generated_texts:
        record.times, record.parts = [record.end_ns], [slot.generated_texts]
    elif not error:
        outline.caveats.append(caveats.NO_REPLY)
    outline.caveats += [caveats.NO_FIRST_TEXT] * bool(times) + [caveats.NO_END] * (slot.latencies is None)
    if slot.start_times is None:
        outline.caveats.append(caveats.NO_START)
        outline.window_ns = base.ns(*base.numbers("duration", [run.get("duration") or 0])) or None
    return base.timed(record)


def _load(cursor: Cursor, run: dict[str, Any]) -> None:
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


def _run(cursor: Cursor, numbers: Iterator[int], option: str, marks: list[str]) -> Iterator[Record]:
    run: dict[str, Any] = {}
    damage = None
    try:
        _load(cursor, run)
    except Damage as error:
        damage = error
    arrays = {name: run[name] for name in _ARRAYS if isinstance(run.get(name), list)}
    if arrays.keys() >= set(_NEEDED):
        number = next(numbers)
        tags = as_tags({"run": number, **{name: run.get(name) for name in _LEVEL}})
        for index, items in enumerate(zip(*arrays.values(), strict=False)):
            try:
                slot = msgspec.convert(dict(zip(arrays, items, strict=True)), _Slot, strict=False)
                yield _record(slot, run, tags, marks + [caveats.LEVELS] * (number > 1))
            except base.MISSHAPEN as error:
                yield base.unreadable(f"run {number}, request {index + 1}: {describe(error)}")
        if not damage and len(lengths := set(map(len, arrays.values()))) > 1:
            yield base.unreadable(f"run {number}: its arrays have from {min(lengths)} to {max(lengths)} requests")
    elif not damage:
        yield base.unreadable(f"line {cursor.line}: this run has no requests; they are written under {option}")
    if damage:
        raise damage


def _read(path: Path, option: str, marks: list[str]) -> Iterator[Record]:
    numbers = count(1)
    return base.walk(path, lambda cursor: _run(cursor, numbers, option, marks))


def read_vllm(path: Path) -> Iterator[Record]:
    return _read(path, "--save-detailed", [])


def read_sglang(path: Path) -> Iterator[Record]:
    return _read(path, "--output-details", [caveats.MAYBE_ASKED])
