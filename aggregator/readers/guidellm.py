"""GuideLLM's `benchmarks.json`, of releases 0.3 to 0.8: one document, with a benchmark for each load level."""

import math
import re
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec

from aggregator.model.codes import Code
from aggregator.model.record import Outline, Record, as_text
from aggregator.model.reply import under
from aggregator.readers import base, guidellm_requests, tool_summary
from aggregator.readers.cursor import Cursor
from aggregator.readers.guidellm_requests import Request
from aggregator.store.capture import as_tags
from shards.text import Json

KEEP_ALL = "run GuideLLM without sample_size (before 0.7, without --sample-requests or --output-sampling)"
_STATUSES = ("successful", "incomplete", "errored")
# These send when a slot is free, so their targeted start is no schedule.
_UNSCHEDULED = ("synchronous", "concurrent", "throughput")
# These releases keep a first token that came during warm-up in their TTFT.
_ALL_FIRST_TOKENS = re.compile(r"0\.([0-6]\.|7\.0\b)")
_DROPS_REASONING = re.compile(r"0\.[0-6]\.")
# A dataset's settings are an object, its printed form, or "prompt_tokens=64,output_tokens=32".
_PROMPT_LENGTH = re.compile(r"""\bprompt_tokens(_stdev|_min|_max)?['"]?\s*[=:]\s*(\d+)""")
_ONLY_AN_ERROR = "GuideLLM lists it as successful, but its stream had no output, as when the server sends only an error"
_NO_OUTPUT = re.compile("embedding|pooling")
_STATED = {
    "isl.mean": "prompt_token_count",
    "osl.mean": "output_token_count",
    "ttft_ms.mean": "time_to_first_token_ms",
    "tpot_ms.mean": "time_per_output_token_ms",
    "e2e_ms.mean": "request_latency",
}


class _Level(msgspec.Struct, dict=True):
    """What a benchmark says of itself, partly after its requests."""

    number: int
    document: Json
    facts: Json = {}
    spans: list[tuple[float, float] | None] = []  # of its requests; None for one that is damaged or never ended
    whole: bool = False  # the file goes on to the benchmark's end
    # Of its successful requests, until one shows usage.
    shows_usage: bool = False
    prompt_counts: list[int | None] = []
    short_replies: int = 0
    is_chat: bool = False

    def note(self, request: Request, status: str) -> None:
        self.spans.append(request.info.timings.span())
        if status != "successful" or self.shows_usage:
            return
        self.shows_usage = request.shows_usage()
        self.prompt_counts.append(request.input_metrics.count)
        self.short_replies += request.fell_short()
        self.is_chat |= request.is_chat()

    @property
    def release(self) -> str:
        return "0.3.0" if self.is_flat else str(under(self.document, "metadata", "guidellm_version"))

    @cached_property
    def lacks_usage(self) -> bool:
        """Without usage, GuideLLM writes the lengths that it asked for, unmarked.

        So no usage came if every count is the one asked for, and a real count would have been another.
        """
        if self.shows_usage:
            return False
        prompts = set(self.prompt_counts)
        if prompts == {None}:
            return True
        mostly_short = self.short_replies > len(self.prompt_counts) / 2
        settings = (self.document.get("config"), self.document.get("args"), self.fact("request_loader"))
        asked = {None if spread else int(length) for spread, length in _PROMPT_LENGTH.findall(str(settings))}
        if len(asked) == 1 and None not in asked:  # the dataset has one length of prompt
            return prompts == asked and (self.is_chat or mostly_short)  # a chat's template adds tokens
        return mostly_short and not (self.is_chat and _DROPS_REASONING.match(self.release))

    def fact(self, *keys: str) -> Any:
        return under(self.facts, *keys)

    def strategy(self, name: str) -> Any:
        return self.fact("args" if self.is_flat else "config", "strategy", name)

    def requests(self, status: str) -> Any:
        return under(self.fact("request_totals") or self.fact("metrics", "request_totals"), status)

    @property
    def is_flat(self) -> bool:
        """Tell whether it is of release 0.3, which lists only the requests that it measured."""
        return "run_stats" in self.facts

    def _edge(self, name: str, otherwise: float) -> float:
        """The scheduler's copy comes first in a file, and so survives a cut."""
        times = () if self.is_flat else (self.fact(name), self.fact("scheduler_metrics", f"measure_{name}"))
        return next((time for time in times if isinstance(time, int | float) and time >= 0), otherwise)

    @cached_property
    def window(self) -> tuple[float, float]:
        return self._edge("start_time", -math.inf), self._edge("end_time", math.inf)

    def measures(self, span: tuple[float, float]) -> bool:
        return span[1] >= self.window[0] and span[0] <= self.window[1]

    @cached_property
    def kept(self) -> int:
        return sum(span is None or self.measures(span) for span in self.spans)

    @cached_property
    def is_sample(self) -> bool:
        total = self.requests("total")
        return self.whole and isinstance(total, int) and self.kept < total

    def summary(self) -> str:
        stated = {ours: self.fact("metrics", theirs, "successful", "mean") for ours, theirs in _STATED.items()}
        stated["requests.ok"] = self.requests("successful")
        return tool_summary.encode("guidellm", self.number, {} if self.is_sample else stated, {"e2e_ms.mean": 1e3})


def _record(level: _Level, status: str, several: bool, entry: Json) -> Record | None:
    request = guidellm_requests.decode(entry)
    timings = request.info.timings
    span = timings.span()
    if not span or not level.measures(span):
        return None
    marks: list[str] = [Code.SEVERAL_LOAD_LEVELS] if several else []
    outline = Outline(caveats=marks)
    start, end = map(base.ns, span)
    origin = 0
    if level.is_sample:  # it has no place in time, where it would pass for the whole load
        marks.append(Code.SAMPLED_REQUESTS)
        origin = start
    first = timings.first_token_iteration
    if first is not None:
        outline.times = [base.ns(time) - origin for time in (first, timings.last_token_iteration or first)]
        marks += Code.NO_FIRST_CHUNK_TEXT, Code.NO_CHUNK_TIMES
        if level.is_flat:
            marks.append(Code.TPOT_FROM_FIRST_TOKEN)
        if first < level.window[0] and not _ALL_FIRST_TOKENS.match(level.release):
            marks.append(Code.BEGAN_IN_WARM_UP)
    if timings.first_output_token_iteration is not None:
        outline.answer_ns = base.ns(timings.first_output_token_iteration) - origin
    strategy = level.strategy("type_")
    paced = strategy not in _UNSCHEDULED and not level.is_sample
    tags = {
        "run": level.number,
        "strategy": strategy,
        "rate": level.strategy("rate"),
        "streams": level.strategy("streams"),
        "conversation": request.info.conversation_id,
        "turn": request.info.turn_index,
    }
    record = Record(
        id=request.request_id and as_text(request.request_id),
        start_ns=start - origin,
        end_ns=end - origin,
        scheduled_ns=base.ns(timings.targeted_start) if timings.targeted_start and paced else None,
        request=request.body(),
        error=as_text(request.info.error or "GuideLLM lists it as errored") if status == "errored" else None,
        cancelled=status == "incomplete",
        tags=as_tags(tags),
        outline=outline,
    )
    if record.request is None:
        marks.append(Code.NO_PROMPT_TEXT)
    if status == "successful" and request.is_only_an_error():
        record.error = _ONLY_AN_ERROR
    _reply(record, outline, level, request)
    return record


def _reply(record: Record, outline: Outline, level: _Level, request: Request) -> None:
    """For a reply that did not end, no usage came, and the file's counts are those that were asked for."""
    ended = not (record.error or record.cancelled)
    prompt = request.input_metrics.count
    written = request.output_metrics.count if ended else None
    outline.likely_osl = request.likely_tokens() if written else None
    takes_usage = ended and level.fact("config", "prefer_response_metrics") is not False
    if takes_usage and not level.lacks_usage:
        cached = {"cached_tokens": request.input_metrics.cached_tokens}
        record.usage = base.usage(prompt, written, prompt_tokens_details=cached)
    else:
        outline.isl = prompt
        outline.osl = written
        if takes_usage and (prompt or written):
            outline.caveats.append(Code.REQUESTED_LENGTHS)
    reply = {"content": request.output, "reasoning": request.reasoning_output, "tool_calls": request.tool_calls}
    chunks = request.info.timings.token_iterations
    if any(reply.values()):
        record.times = [record.end_ns]
        record.parts = [reply]
    elif _NO_OUTPUT.search(str(request.request_type or level.fact("config", "backend", "request_format"))):
        outline.caveats.append(Code.NO_OUTPUT)
    elif written or chunks:
        outline.osl = outline.osl if written else chunks
        outline.caveats.append(Code.NO_REPLY_TEXT)
    else:
        record.parts = []


def _entries(cursor: Cursor, facts: Json) -> Iterator[str]:
    """Stop before each request of a benchmark, and yield its status. The benchmark's other fields go into `facts`."""
    for key in cursor.fields():
        if key == "requests" and cursor.peek() == "{":
            yield from base.items_of(cursor, _STATUSES, {})
        else:
            facts[key] = cursor.value()


def _survey(levels: list[_Level], cursor: Cursor) -> Iterator[bool]:
    """Yield after each request."""
    document: Json = {}
    for _ in base.items_of(cursor, ("benchmarks",), document):
        level = _Level(len(levels) + 1, document)
        levels.append(level)
        for status in _entries(cursor, level.facts):
            try:
                level.note(guidellm_requests.decode(cursor.value()), status)
            except base.MISSHAPEN:  # the second reading reports it
                level.spans.append(None)
            yield True
        level.whole = True


def _records(level: _Level, several: bool, cursor: Cursor) -> Iterator[Record]:
    for status in _entries(cursor, {}):
        yield from base.one(dict, partial(_record, level, status, several), cursor)
    if level.is_sample:
        kept = f"benchmark {level.number} keeps {level.kept:,} of its {level.requests('total'):,} requests"
        yield base.unreadable(f"{kept}; to keep them all, {KEEP_ALL}")


def _document(levels: Iterator[_Level], several: bool, cursor: Cursor) -> Iterator[Record]:
    for _ in base.items_of(cursor, ("benchmarks",), {}):
        level = next(levels)
        yield from base.headed(level.summary(), _records(level, several, cursor))


def is_summary(path: Path) -> bool:
    """Tell whether the file's benchmarks measured requests, and it keeps none of them."""
    levels: list[_Level] = []
    return not any(base.walk(path, partial(_survey, levels))) and any(level.is_sample for level in levels)


def read(path: Path) -> Iterator[Record]:
    """A benchmark's window follows its requests, so the file is read twice."""
    levels: list[_Level] = []
    for _ in base.walk(path, partial(_survey, levels)):
        pass
    yield from base.walk(path, partial(_document, iter(levels), len(levels) > 1))
