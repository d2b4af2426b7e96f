"""The formats that can be read, and how a file's content tells which it has."""

import codecs
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from aggregator.model.record import Record
from aggregator.readers import (
    aiperf,
    evalscope,
    genai_bench,
    guidellm,
    inference_perf,
    mlperf,
    records,
    sglang,
    vllm,
)
from aggregator.readers.cursor import Cursor, Damage, head, opened
from shards.errors import BadFile


class Format(msgspec.Struct, frozen=True):
    name: str
    keys: tuple[str, ...]  # an entry has all of these; a format that is not JSON has none
    read: Callable[[Path], Iterator[Record]]
    has_prompts: bool = True  # else its own figures make a report without a tokenizer
    one_of: tuple[str, ...] = ()  # and one of these, if there are any

    def fits(self, keys: set[str]) -> bool:
        lacks_one = self.one_of and keys.isdisjoint(self.one_of)
        return bool(self.keys) and keys.issuperset(self.keys) and not lacks_one


class Summary(msgspec.Struct, frozen=True):
    """A file that a tool writes with no requests in it."""

    tool: str
    keys: tuple[str, ...]
    advice: str
    companion: bool = True  # it is written beside the requests' file, and not in its place


class Survey(msgspec.Struct):
    """What a file's first entries show."""

    known: Format | Summary | None = None
    keys: set[str] = set()
    damaged: bool = False


RECORDS = Format("Tokenlane request records", ("start_ns", "request"), records.read)
AIPERF_RAW = Format("AIPerf profile_export_raw.jsonl", ("metadata", "responses"), aiperf.read_raw)
AIPERF = Format("AIPerf profile_export.jsonl", ("metadata", "metrics"), aiperf.read_figures, has_prompts=False)
GUIDELLM = Format("GuideLLM benchmarks.json", ("benchmarks",), guidellm.read)
EVALSCOPE = Format("EvalScope benchmark_data.db", (), evalscope.read)
FORMATS = (
    RECORDS,
    Format("MLPerf endpoints events.jsonl", ("event_type", "timestamp_ns"), mlperf.read),
    AIPERF_RAW,
    AIPERF,
    GUIDELLM,
    Format(
        "inference-perf per_request_lifecycle_metrics.json",
        ("start_time", "end_time"),
        inference_perf.read,
        one_of=("request", "response", "info", "error"),  # summaries have the two times too
    ),
    Format("SGLang --output-details", ("total_output_tokens_retokenized", "ttfts"), sglang.Results.read, False),
    Format("vLLM --save-detailed", ("model_id",), vllm.Results.read, False, one_of=("ttfts", "input_lens")),
    EVALSCOPE,
    Format("genai-bench", (genai_bench.REQUESTS,), genai_bench.read, False),
)
KNOWN = "; ".join(format.name for format in FORMATS)

_AIPERF_ADVICE = "give profile_export_raw.jsonl, which AIPerf writes under --export-level raw"
_PER_REQUEST = "give per_request_lifecycle_metrics.json, written under report.request_lifecycle.per_request: true"
_EVENTS = "give the events.jsonl that it writes into its --report-dir"
_DATABASE = "give the benchmark_data.db that it writes into the same folder, under --outputs-dir"
_LEVEL_FILES = f"give the files with {genai_bench.REQUESTS} that it writes into its --experiment-folder-name"
_MULTI_TURN = "it saves none in multi-turn mode, even under --save-detailed"
_NO_SAMPLE = Summary("GuideLLM", (), guidellm.KEEP_ALL, False)
SUMMARIES = (
    Summary("AIPerf", ("aiperf_version",), _AIPERF_ADVICE),
    Summary("AIPerf", ("request_latency", "input_config"), _AIPERF_ADVICE),
    Summary("AIPerf", ("schema_version", "data"), _AIPERF_ADVICE),
    Summary("AIPerf", ("endpoint_url", "timestamp_ns", "metrics"), _AIPERF_ADVICE),
    Summary("AIPerf", ("timestamp_ns", "telemetry_data"), _AIPERF_ADVICE),
    Summary("MLPerf endpoints", ("config", "results"), _EVENTS),
    Summary("MLPerf endpoints", ("n_pending_tasks", "metrics"), _EVENTS),
    Summary("MLPerf endpoints", ("n_samples_issued",), _EVENTS),
    Summary("inference-perf", ("successes", "failures"), _PER_REQUEST),
    Summary("inference-perf", ("session_id", "stage_id", "num_events"), _PER_REQUEST),
    Summary("SGLang", ("total_output_tokens_retokenized",), "run it with --output-details", False),
    Summary("vLLM", ("num_conversations", "turns_per_conversation"), _MULTI_TURN, False),
    Summary("vLLM", ("model_id", "completed"), "run it with --save-result --save-detailed", False),
    Summary("EvalScope", ("Total Requests", "Success Requests"), _DATABASE),
    Summary("EvalScope", ("Total requests", "Succeed requests"), _DATABASE),
    Summary("EvalScope", ("Percentiles",), _DATABASE),
    Summary("EvalScope", ("model_id", "outputs_dir"), _DATABASE),
    Summary("genai-bench", ("cmd", "benchmark_version"), _LEVEL_FILES),
    Summary("genai-bench", ("aggregated_metrics",), _LEVEL_FILES, False),
    Summary("Tokenlane", ("format", "definition", "metrics"), "give the run or the file that it was made from"),
)
# As many entries are looked at, since a log's lines may come first.
_ENTRIES = 1000
_OTHER_PACKINGS = (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh", b"PK\x03\x04")  # zstd, xz, bzip2 and zip


def _keys(cursor: Cursor) -> Iterator[set[str]]:
    """Yield an entry's keys so far at each key, so that a huge or cut document is known without its end."""
    keys: set[str] = set()
    for key in cursor.fields():
        keys.add(key)
        yield keys
        places = cursor.items() if cursor.peek() == "[" else [None]
        for _ in places:
            with suppress(ValueError):
                cursor.value()


def survey(path: Path) -> Survey:
    if evalscope.is_its(path):
        return Survey(EVALSCOPE)
    found = Survey()
    seen = 0
    with opened(path) as file:
        for keys in Cursor(file).entries(_keys):
            seen += isinstance(keys, Damage) or len(keys) == 1
            if seen > _ENTRIES:
                break
            if isinstance(keys, Damage):
                found.damaged = True
                continue
            summary = next((each for each in SUMMARIES if keys.issuperset(each.keys)), None)
            format = next((each for each in FORMATS if each.fits(keys)), None)
            # AIPerf's aggregates and inference-perf's sessions go on to have the keys of a request.
            if format and not (summary and summary.companion):
                return Survey(_NO_SAMPLE if format is GUIDELLM and guidellm.is_summary(path) else format)
            found.known = found.known or summary
            if len(keys) <= _ENTRIES:  # more are a mapping, and no fields
                found.keys |= keys
    return found


def stand_in(*found: Record) -> Format:
    """Stand for a file from which nothing is read. An unreadable record has the report name it, and be incomplete."""
    return Format("none", (), lambda _: iter(found), has_prompts=False)


def _first(path: Path) -> list[object]:
    with opened(path) as file:
        return list(islice(Cursor(file).entries(lambda cursor: iter([cursor.value()])), 1))


def unknown(name: str, path: Path, summary: Summary | None) -> Format:
    """Stand for an empty file, and refuse any other that has no format."""
    if _first(path):
        raise refusal(name, path, summary)
    return stand_in()


def refusal(name: str, path: Path, summary: Summary | None) -> BadFile:
    """Say why a file that has no format cannot be read."""
    start = head(path)
    if start.startswith(_OTHER_PACKINGS):
        return BadFile(f"{name} is compressed, but not with gzip; unpack it")
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or start[1:8:2] == bytes(4):
        return BadFile(f"{name} is UTF-16, as PowerShell's > writes; save it as UTF-8")
    (damage,) = _first(path)
    if isinstance(damage, Damage) and damage.cut and (summary or start.strip()[:1] in b"[{"):
        return BadFile(f"{name} is cut short before its first whole request; copy it again")
    if summary:
        return BadFile(f"{name} is a summary by {summary.tool}, with no requests in it; {summary.advice}")
    detail = f" ({damage})" if isinstance(damage, Damage) else ""
    needs = "A request record has start_ns, end_ns and request"
    return BadFile(f"{name} has an unknown format{detail}. Known: {KNOWN}. {needs}")
