"""The results of SGLang's benchmark. What an array means depends on the run's backend."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from aggregator.model.codes import Code
from aggregator.model.record import Outline, Record, clearly_more
from aggregator.readers import base, serving, tool_summary
from aggregator.readers.serving import Reading, Run, Slot

# These read the server's running count from every chunk, and split each gap evenly over the chunk's tokens.
_NATIVE = ("sglang", "sglang-native")


class _Facts(msgspec.Struct, frozen=True):
    """What only a whole run shows."""

    backend: str
    streamed: bool
    lengths_arrived: bool  # the tool's own count of the texts bears out their lengths
    tokens_a_chunk: float


def _numbers(values: list[Any]) -> list[float]:
    """A value of another type is reported with its request."""
    return [value for value in values if type(value) in (int, float) and 0 < value < 1 << 40]


def _facts(run: Run) -> _Facts:
    arrays = {name: value for name, value in run.items() if isinstance(value, list)}
    lengths, firsts, gaps = (arrays.get(name, []) for name in ("output_lens", "ttfts", "itls"))
    later = sum(len(each) for each in gaps if hasattr(each, "__len__"))
    replies = len(_numbers(firsts))
    recounted = sum(_numbers([run.get("total_output_tokens_retokenized")]))
    return _Facts(
        backend=str(run.get("backend")),
        streamed=later > 0 or max(_numbers(lengths), default=1) <= 1,
        lengths_arrived=not clearly_more(sum(_numbers(lengths)), recounted),
        tokens_a_chunk=max(recounted / max(replies + later, 1), 1),
    )


def _record(run: Run, facts: _Facts, slot: Slot) -> Record:
    record, outline = serving.outlined(slot, run, facts.backend.endswith("embedding"))
    native = facts.backend in _NATIVE
    length = None if record.error or not outline.times else slot.output_lens
    counts = (slot.input_lens, length) if native else (None, None)
    record.usage = base.usage(*counts, prompt_tokens_details={"cached_tokens": slot.cached_tokens})
    if not native:
        _own_counts(outline, facts, slot.input_lens, length)
    if outline.times and not facts.streamed:  # its TTFT is the time to the whole reply
        outline.times = []
        outline.caveats = [
            code for code in outline.caveats if code not in (Code.NO_FIRST_CHUNK_TEXT, Code.NO_END_TIMES)
        ]
        outline.caveats.append(Code.NOT_STREAMED)
    elif native and len(outline.times) > 1:
        if length and length >= len(outline.times):
            outline.first_tokens = length - (len(outline.times) - 1)
            outline.caveats.remove(Code.NO_FIRST_CHUNK_TEXT)
        outline.times = [outline.times[0], outline.times[-1]]
        outline.caveats.append(Code.NO_CHUNK_TIMES)
    return record


def _own_counts(outline: Outline, facts: _Facts, isl: int, length: int | None) -> None:
    """Where no usage came, the file has the lengths that were asked for, and nothing marks them."""
    outline.isl = isl
    outline.osl = length
    outline.caveats.append(Code.MAYBE_REQUESTED_LENGTH if length else Code.UNMARKED_COUNTS)
    likely = round(len(outline.times) * facts.tokens_a_chunk)
    if length and not facts.lengths_arrived and clearly_more(length, likely):
        outline.likely_osl = likely
        outline.caveats.append(Code.FEWER_TOKENS_THAN_LISTED)


def _reading(run: Run) -> Reading:
    # Its `total_input_tokens` is the dataset's, and no sum of the file's requests.
    return Reading(
        record=partial(_record, run, _facts(run)),
        summary=partial(tool_summary.encode, "vllm", stated=serving.stated(run, "mean_e2e_latency_ms")),
    )


def read(path: Path) -> Iterator[Record]:
    return serving.read(path, "--output-details", _reading)
