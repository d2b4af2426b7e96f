"""The table of definitions. Each gives rows another tool's figures, and has that tool's way to take percentiles."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.figures import formulas
from aggregator.figures.formulas import first_of, per_token_ms
from aggregator.figures.stats import Method
from aggregator.model.codes import IN_DOUBT, Code
from aggregator.model.record import elapsed_ms
from aggregator.store.columns import Floats, Mask, between, equals, marked, numbers, present, replaced, whole

ALL = "all"  # not a definition, but the default with the others beside it
_NO_TEXT = pa.scalar(None, pa.string())
_NO_USAGE = "the server sent no usage; ask for it with stream_options.include_usage"


class Definition(msgspec.Struct, frozen=True, kw_only=True):
    why: str  # how it differs from the default, in a line
    rewrite: Callable[[pa.Table], pa.Table] | None = None
    percentiles: Method = "linear"
    with_failed: frozenset[str] = frozenset()  # the metrics whose statistics take in failed requests too
    tpot_by_tokens: bool = False  # in TPOT's statistics, each request weighs as much as its OSL
    recounts: bool = False  # it needs counts of its own, which `counting.recounts` makes


def _with(rows: pa.Table, name: str, values: Floats, source: Any) -> pa.Table:
    """Replace a figure and its source, which is a text or a column."""
    origin = pc.if_else(np.isnan(values), _NO_TEXT, source)
    return replaced(rows, {name: values, f"{name.removesuffix('_ms')}_source": origin})


def _prefer(rows: pa.Table, name: str, *choices: tuple[str | Floats, Any]) -> pa.Table:
    """Take the first of these counts that exists, with its source, and last of all the default's."""
    for choice, source in reversed(choices):
        count = numbers(rows, choice) if isinstance(choice, str) else choice
        whose = pc.if_else(np.isnan(count), rows[f"{name}_source"], source)
        rows = _with(rows, name, first_of(count, numbers(rows, name)), whose)
    return rows


def server_counts(rows: pa.Table) -> pa.Table:
    """What `--counts server` does to the rows, before a definition applies."""
    osl, first, choices, tpot = (numbers(rows, n) for n in ("server_osl", "first_chunk_tokens", "choices", "tpot_ms"))
    # The joint span of several choices is not stored, but the row's own TPOT came from it.
    joint = tpot * formulas.later_tokens(numbers(rows, "osl"), first, choices)
    span = np.where(choices > 1, joint, between(rows, "first_ns", "last_ns"))
    sent = formulas.sent_tokens(osl, numbers(rows, "reasoning_tokens"), numbers(rows, "server_reasoning_tokens"))
    already = equals(rows, "osl_source", "server")
    tpot = np.where(already, tpot, formulas.tpot_ms(span, formulas.later_tokens(sent, first, choices)))
    guessed = np.isnan(first) | (choices > 1) | equals(rows, "tpot_source", "estimate")
    source = pc.if_else(already, rows["tpot_source"], pc.if_else(guessed, "estimate", "server"))
    # That is for rows which lack the figure: those of the first release, and those timed by a tool's file.
    stored = present(rows, "server_tpot_source")
    tpot = np.where(stored, numbers(rows, "server_tpot_ms"), tpot)
    source = pc.if_else(stored, rows["server_tpot_source"], source)
    isl = numbers(rows, "server_isl")
    needed = np.where(marked(rows, Code.NO_OUTPUT), 0, osl)
    rows = _with(rows, "tpot_ms", tpot, source)
    rows = _with(rows, "isl", isl, pc.if_else(marked(rows, Code.PARTS_DO_NOT_FIT), "estimate", "server"))
    rows = _with(rows, "osl", osl, pc.if_else(marked(rows, *IN_DOUBT), "estimate", "server"))
    problem = pc.if_else(
        present(rows, "e2e_ms"), pc.if_else(np.isnan(isl + needed), _NO_USAGE, _NO_TEXT), rows["problem"]
    )
    others = ("file_isl", "file_osl", "aiperf_isl", "aiperf_osl", "mlperf_osl", "mlperf_later_tokens")
    return replaced(rows, {"problem": problem, **dict.fromkeys(others, pa.nulls(len(rows)))})


def _unmarked(rows: pa.Table) -> Mask:
    """Mark the rows whose file has counts that may or may not be the server's."""
    return marked(rows, Code.MAYBE_REQUESTED_LENGTH, Code.UNMARKED_COUNTS) & ~present(rows, "server_isl")


def server_or_unmarked_counts(rows: pa.Table) -> pa.Table:
    """As `server_counts`, but where a file does not tell the server's counts from others, figures stay as they are."""
    served = server_counts(rows)
    own = _unmarked(rows)
    if not own.any():
        return served
    return pa.table({name: pc.if_else(own, rows[name], served[name]) for name in rows.column_names})


def _with_tpot(rows: pa.Table, span_ms: Floats, less: int, **latencies: Floats) -> pa.Table:
    """TPOT is `span_ms` over OSL less `less` tokens. A count that only the default lacks is no problem here."""
    osl = numbers(rows, "osl")
    source = pc.if_else(marked(rows, Code.NO_LAST_CHUNK_TIME), "estimate", rows["osl_source"])
    problem = pc.if_else(np.isnan(numbers(rows, "isl") + osl + numbers(rows, "e2e_ms")), rows["problem"], _NO_TEXT)
    rows = _with(rows, "tpot_ms", formulas.tpot_ms(span_ms, osl - less), source)
    return replaced(rows, {"problem": problem, **latencies})


def _to_last_ms(rows: pa.Table) -> Floats:
    """Without a start, chunk times count from the request's own."""
    since_start = elapsed_ms(whole(rows, "start_ns"), whole(rows, "last_ns"))
    return np.where(present(rows, "last_ns"), since_start, numbers(rows, "e2e_ms"))


def _usage_isl(rows: pa.Table) -> pa.Table:
    return _prefer(rows, "isl", ("server_isl", "server"), ("file_isl", "file"))


def _usage(rows: pa.Table) -> pa.Table:
    in_file = np.where(_unmarked(rows), numbers(rows, "file_osl"), np.nan)
    return _prefer(_usage_isl(rows), "osl", ("server_osl", "server"), (in_file, "file"))


def _mlperf(rows: pa.Table) -> pa.Table:
    own = numbers(rows, "osl")
    counted = numbers(rows, "mlperf_later_tokens")
    osl = first_of(numbers(rows, "mlperf_osl"), np.where(own > 0, own, np.nan))
    guess = formulas.later_tokens(osl, numbers(rows, "first_chunk_tokens"), None)
    later = first_of(counted, np.where(between(rows, "first_ns", "last_ns") > 0, guess, 0))
    source = pc.if_else(np.isnan(counted) | marked(rows, Code.NO_END_TIMES), "estimate", rows["osl_source"])
    rows = _with(rows, "tpot_ms", per_token_ms(numbers(rows, "e2e_ms") - numbers(rows, "ttft_ms"), later), source)
    status = pc.if_else(equals(rows, "error_code", Code.STREAM_CUT), "ok", rows["status"])
    return replaced(_with(rows, "osl", osl, rows["osl_source"]), {"status": status})


def _aiperf(rows: pa.Table) -> pa.Table:
    rows = _prefer(rows, "isl", ("aiperf_isl", "client"), ("file_isl", "file"))
    rows = _prefer(rows, "osl", ("aiperf_osl", rows["osl_source"]), ("file_osl", "file"))
    return _with_tpot(rows, between(rows, "first_ns", "last_ns"), 1, e2e_ms=_to_last_ms(rows))


def _vllm(rows: pa.Table) -> pa.Table:
    return _with_tpot(_usage(rows), between(rows, "first_ns", "last_ns"), 1, e2e_ms=_to_last_ms(rows))


def _guidellm(rows: pa.Table) -> pa.Table:
    ttft = np.where(marked(rows, Code.BEGAN_IN_WARM_UP), np.nan, numbers(rows, "ttft_ms"))
    span = np.where(marked(rows, Code.TPOT_FROM_FIRST_TOKEN), between(rows, "first_ns", "last_ns"), _to_last_ms(rows))
    return _with_tpot(_usage(rows), span, 0, ttft_ms=ttft)


def _to_the_end(rows: pa.Table) -> pa.Table:
    streamed = between(rows, "first_ns", "last_ns") > 0
    return _with_tpot(_usage(rows), np.where(streamed, numbers(rows, "e2e_ms") - numbers(rows, "ttft_ms"), np.nan), 1)


def _inference_perf(rows: pa.Table) -> pa.Table:
    inline = marked(rows, Code.INLINE_REASONING)  # to that tool, it is content
    other = np.where(inline, 0, whole(rows, "reasoning_tokens")) + whole(rows, "tool_call_tokens")
    content = np.where(equals(rows, "osl_source", "client", "estimate"), numbers(rows, "osl") - other, np.nan)
    in_file = numbers(rows, "file_osl") - whole(rows, "reasoning_tokens")
    rows = _prefer(_usage_isl(rows), "osl", (content, "client"), (in_file, "file"))
    answer = first_of(np.where(inline, np.nan, numbers(rows, "first_answer_ms")), numbers(rows, "ttft_ms"))
    return _with_tpot(rows, _to_last_ms(rows) - answer, 1, ttft_ms=np.where(numbers(rows, "osl") <= 1, np.nan, answer))


DEFINITIONS = {
    "default": Definition(why="Every token that the client can see; TPOT leaves out the whole first chunk."),
    "mlperf": Definition(
        why="Reasoning and calls count as the template renders them; TPOT runs to the end; failures stay in ISL and "
        "latency; lower percentiles.",
        rewrite=_mlperf,
        percentiles="lower",
        with_failed=frozenset({"isl", "ttft_ms", "e2e_ms"}),
        recounts=True,
    ),
    "aiperf": Definition(
        why="ISL is the messages' text without the template; TPOT takes the first chunk as one token; E2E ends at "
        "the last chunk.",
        rewrite=_aiperf,
        recounts=True,
    ),
    "vllm": Definition(
        why="The server's counts, with its end-of-sequence token; TPOT takes the first chunk as one token; E2E ends "
        "at the last chunk.",
        rewrite=_vllm,
    ),
    "guidellm": Definition(
        why="The server's counts; TPOT takes in the wait for the first token, and is weighted by tokens; inverse-CDF "
        "percentiles.",
        rewrite=_guidellm,
        percentiles="inverted_cdf",
        tpot_by_tokens=True,
    ),
    "inference-perf": Definition(
        why="The server's ISL; OSL, TTFT and TPOT see the content alone; TPOT takes the first chunk as one token.",
        rewrite=_inference_perf,
    ),
    "evalscope": Definition(
        why="The server's counts; TPOT runs to the end, and takes the first chunk as one token.", rewrite=_to_the_end
    ),
    "genai-bench": Definition(why="The same formulas as EvalScope's.", rewrite=_to_the_end),
}


def named(definition: str) -> Definition:
    return DEFINITIONS["default" if definition == ALL else definition]


def recounted(definition: str) -> tuple[str, ...]:
    """Name the definitions whose own counts a report needs. `definition` may be ALL."""
    return tuple(name for name, entry in DEFINITIONS.items() if entry.recounts and definition in (name, ALL))
