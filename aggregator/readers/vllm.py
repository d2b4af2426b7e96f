"""The results of `vllm bench serve`. Their lengths are the server's, or else the tool's count of the text."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from aggregator.model.codes import Code
from aggregator.model.record import Record
from aggregator.readers import base, serving, tool_summary
from aggregator.readers.serving import Reading, Run, Slot

# `--metadata` goes among the run's own fields, always as text. These are the texts that are not from it.
_OWN_TEXTS = frozenset(
    {"date", "endpoint_type", "backend", "model_id", "tokenizer_id", "request_rate", "ramp_up_strategy", "mode"}
)
_TAKEN = ("run", "source")  # as names of tags
_POOLING_ARRAYS = frozenset({"input_lens", "latencies", "errors"})


def _record(run: Run, pooling: bool, slot: Slot) -> Record:
    record, outline = serving.outlined(slot, run, pooling)
    written = slot.output_lens if outline.times or record.parts else None
    record.usage = base.usage(slot.input_lens, None if record.error else written)
    if slot.queue_times is not None and slot.start_times is not None:
        record.scheduled_ns = record.start_ns - base.ns(slot.queue_times)
        outline.caveats += [Code.QUEUED_AT_ONCE] * (str(run.get("request_rate")) == "inf")
    return record


def _reading(run: Run) -> Reading:
    # A run of embeddings or reranking has no output to give a throughput of.
    pooling = "total_token_throughput" in run and "total_output_tokens" not in run and "output_lens" not in run
    stated = serving.stated(run, "mean_e2el_ms") | {"isl.total": run.get("total_input_tokens")}
    return Reading(
        record=partial(_record, run, pooling),
        summary=partial(tool_summary.encode, "vllm", stated=stated),
        needs=_POOLING_ARRAYS if pooling else serving.STREAM_ARRAYS,
        tags={
            f"metadata_{name}" if name in _TAKEN else name: value
            for name, value in run.items()
            if isinstance(value, str) and name not in _OWN_TEXTS
        },
    )


def read(path: Path) -> Iterator[Record]:
    return serving.read(path, "--save-detailed", _reading)
