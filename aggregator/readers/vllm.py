"""The results of `vllm bench serve`. Their lengths are the server's, or else the tool's count of the text."""

from aggregator.model.codes import Code
from aggregator.model.record import Outline, Record
from aggregator.readers import base
from aggregator.readers.serving import Run, Slot
from shards.text import Json

# `--metadata` goes among the run's own fields, always as text. These are the texts that are not from it.
_OWN_TEXTS = frozenset(
    {"date", "endpoint_type", "backend", "model_id", "tokenizer_id", "request_rate", "ramp_up_strategy", "mode"}
)
_TAKEN = ("run", "source")  # as names of tags


class Results(Run):
    option = "--save-detailed"
    stated = Run.stated | {"isl.total": "total_input_tokens"}

    def __init__(self, fields: Json) -> None:
        super().__init__(fields)
        # A run of embeddings or reranking has no output to give a throughput of.
        if "total_token_throughput" in fields and fields.keys().isdisjoint(("total_output_tokens", "output_lens")):
            self.embedding = True
            self.needs = ("input_lens", "latencies", "errors")
        for name, value in fields.items():
            if isinstance(value, str) and name not in _OWN_TEXTS:
                self.tags[f"metadata_{name}" if name in _TAKEN else name] = value

    def add_counts(self, record: Record, outline: Outline, slot: Slot) -> None:
        has_reply = (outline.times or record.parts) and not record.error
        record.usage = base.usage(slot.input_lens, slot.output_lens if has_reply else None)
        if slot.queue_times is not None and slot.start_times is not None:
            record.scheduled_ns = record.start_ns - base.ns(slot.queue_times)
            if str(self.fields.get("request_rate")) == "inf":
                outline.caveats.append(Code.QUEUED_AT_ONCE)
