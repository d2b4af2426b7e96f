"""The results of SGLang's benchmark. What an array means depends on the run's backend."""

from typing import Any

from aggregator.model.codes import Code
from aggregator.model.record import Outline, Record, clearly_more
from aggregator.readers import base
from aggregator.readers.serving import Run, Slot
from shards.text import Json

# These read the server's running count from every chunk, and split each gap evenly over the chunk's tokens.
_NATIVE = ("sglang", "sglang-native")


def _numbers(values: list[Any]) -> list[float]:
    """A value of another type is reported with its request."""
    return [value for value in values if type(value) in (int, float) and 0 < value < 1 << 40]


class Results(Run):
    option = "--output-details"
    # Its `total_input_tokens` is the dataset's, and no sum of the file's requests.
    stated = Run.stated | {"e2e_ms.mean": "mean_e2e_latency_ms"}

    def __init__(self, fields: Json) -> None:
        super().__init__(fields)
        lengths = _numbers(self.arrays.get("output_lens", []))
        replies = len(_numbers(self.arrays.get("ttfts", [])))
        gaps = sum(len(each) for each in self.arrays.get("itls", []) if hasattr(each, "__len__"))
        recounted = sum(_numbers([fields.get("total_output_tokens_retokenized")]))
        backend = str(fields.get("backend"))
        self.embedding = backend.endswith("embedding")
        self._native = backend in _NATIVE
        self._streamed = gaps > 0 or max(lengths, default=1) <= 1
        self._lengths_in_doubt = clearly_more(sum(lengths), recounted)  # by the tool's own count of the texts
        self._tokens_a_chunk = max(recounted / max(replies + gaps, 1), 1)

    def add_counts(self, record: Record, outline: Outline, slot: Slot) -> None:
        times = outline.times
        marks = outline.caveats
        length = slot.output_lens if times and not record.error else None
        counts = (slot.input_lens, length) if self._native else (None, None)
        record.usage = base.usage(*counts, prompt_tokens_details={"cached_tokens": slot.cached_tokens})
        if not self._native:
            # Where no usage came, the file has the lengths that were asked for, and nothing marks them.
            outline.isl = slot.input_lens
            outline.osl = length
            marks.append(Code.MAYBE_REQUESTED_LENGTH if length else Code.UNMARKED_COUNTS)
            likely = round(len(times) * self._tokens_a_chunk)
            if length and self._lengths_in_doubt and clearly_more(length, likely):
                outline.likely_osl = likely
                marks.append(Code.FEWER_TOKENS_THAN_LISTED)
        if times and not self._streamed:  # its TTFT is the time to the whole reply
            outline.times = []
            marks[:] = [code for code in marks if code not in (Code.NO_FIRST_CHUNK_TEXT, Code.NO_END_TIMES)]
            marks.append(Code.NOT_STREAMED)
        elif self._native and len(times) > 1:
            if length and length >= len(times):
                outline.first_tokens = length - (len(times) - 1)
                marks.remove(Code.NO_FIRST_CHUNK_TEXT)
            outline.times = [times[0], times[-1]]
            marks.append(Code.NO_CHUNK_TIMES)
