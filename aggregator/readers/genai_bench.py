"""genai-bench's result for one scenario and concurrency: figures for each request, with no text and no start times."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from aggregator.model.codes import Code
from aggregator.model.record import Outline, Record, as_text
from aggregator.model.reply import under
from aggregator.readers import base, tool_summary
from aggregator.readers.cursor import Cursor
from aggregator.store.capture import as_tags
from shards.text import Json

REQUESTS = "individual_request_metrics"
_SECONDS = {"s": 1.0, "ms": 1e-3}
_MEANS = {"ttft_ms.mean": "ttft", "tpot_ms.mean": "tpot", "e2e_ms.mean": "e2e_latency"}


class _Request(msgspec.Struct):
    ttft: float | None = None
    e2e_latency: float | None = None
    num_input_tokens: base.Count | None = None
    num_output_tokens: base.Count | None = None
    num_reasoning_tokens: base.Count | None = None
    input_throughput: float | None = None
    error_code: int | str | None = None
    error_message: str | None = None


class _Run(msgspec.Struct):
    """What a document says of itself, partly after its requests."""

    number: int
    facts: Json = {}
    kept: int = 0
    shown_unit: str = "s"

    def aggregate(self, *keys: str) -> Any:
        return under(self.facts, "aggregated_metrics", *keys)

    def note(self, request: _Request) -> None:
        """The unit is the file's last field, so a cut loses it. But a prompt's tokens/s are always per second."""
        self.kept += 1
        if request.ttft and request.input_throughput and request.num_input_tokens:
            self.shown_unit = "ms" if request.ttft * request.input_throughput > 30 * request.num_input_tokens else "s"

    @property
    def unit(self) -> str:
        return str(self.facts.get("_time_unit") or self.shown_unit)

    def window_ns(self) -> int | None:
        """The duration is in seconds under either unit. It gives no rate for a part of the requests."""
        sent = self.aggregate("num_requests")
        return None if isinstance(sent, int) and self.kept < sent else base.duration_ns(self.aggregate("run_duration"))

    def summary(self) -> str:
        stated = {
            "requests.ok": self.aggregate("num_completed_requests"),
            "isl.total": self.aggregate("stats", "num_input_tokens", "sum"),
            "osl.total": self.aggregate("stats", "num_output_tokens", "sum"),
        }
        stated |= {ours: self.aggregate("stats", theirs, "mean") for ours, theirs in _MEANS.items()}
        return tool_summary.encode(
            "genai-bench", self.number, stated, dict.fromkeys(_MEANS, 1e3 if self.unit == "s" else 1)
        )


def _record(run: _Run, request: _Request) -> Record:
    scale = _SECONDS.get(run.unit)
    if not scale:
        raise ValueError(f"_time_unit is {run.unit!r}, and only s and ms are known")
    marks: list[str] = [Code.NO_PROMPT_TEXT, Code.NO_START_TIMES, Code.UNMARKED_COUNTS]
    if run.number > 1:
        marks.append(Code.SEVERAL_LOAD_LEVELS)
    outline = Outline(caveats=marks, window_ns=run.window_ns(), isl=request.num_input_tokens)
    load = {"concurrency": run.aggregate("num_concurrency"), "batch_size": run.aggregate("batch_size")}
    tags = as_tags({"run": run.number, "scenario": run.aggregate("scenario"), **load})
    record = Record(end_ns=base.ns((request.e2e_latency or 0) * scale), tags=tags, outline=outline)
    if code := request.error_code:
        record.error = as_text(request.error_message or f"genai-bench lists it as failed, with the code {code}")
        # Other codes are from an error inside a stream.
        record.status = base.http_error(code)
        if request.e2e_latency is None:
            marks.append(Code.NO_LATENCY)
    elif request.ttft is None or request.e2e_latency is None:
        raise ValueError("it has no error_code, and lacks ttft or e2e_latency")
    elif request.ttft > request.e2e_latency:
        raise ValueError("its ttft is longer than its e2e_latency")
    elif not request.num_output_tokens:  # embeddings, reranking, images and speech
        marks.append(Code.NO_OUTPUT)
    else:
        outline.times = [base.ns(request.ttft * scale)]
        outline.osl = request.num_output_tokens
        outline.reasoning = request.num_reasoning_tokens
        marks += [Code.NO_REPLY_TEXT, Code.NO_FIRST_CHUNK_TEXT, Code.NO_LAST_CHUNK_TIME, Code.NO_CHUNK_TIMES]
    return record


def _survey(runs: list[_Run], cursor: Cursor) -> Iterator[Record]:
    run = _Run(1 + sum(bool(earlier.kept) for earlier in runs))
    runs.append(run)
    for _ in base.items_of(cursor, (REQUESTS,), run.facts):
        yield from base.one(_Request, run.note, cursor)


def _requests(runs: Iterator[_Run], cursor: Cursor) -> Iterator[Record]:
    run = next(runs)
    make = partial(_record, run)
    records = (record for _ in base.items_of(cursor, (REQUESTS,), {}) for record in base.one(_Request, make, cursor))
    return base.headed(run.summary(), records)


def read(path: Path) -> Iterator[Record]:
    """The unit of time follows the requests, so the file is read twice."""
    runs: list[_Run] = []
    for _ in base.walk(path, partial(_survey, runs)):
        pass
    yield from base.walk(path, partial(_requests, iter(runs)))
