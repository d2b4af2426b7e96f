"""What each figure means. A definition is SQL over a row's facts, and a way to take percentiles."""

from __future__ import annotations

from typing import Literal

import msgspec

from aggregator.model import caveats


class Definition(msgspec.Struct, frozen=True, kw_only=True):
    why: str  # how it differs from the default, in a line
    columns: dict[str, str] = {}  # those of the row's that it replaces
    percentiles: Literal["linear", "lower", "inverted_cdf"] = "linear"
    with_failed: frozenset[str] = frozenset()  # the metrics whose statistics take in failed requests too
    tpot_by_tokens: bool = False  # in TPOT's statistics, each request weighs as much as its OSL
    recounts: bool = False  # it needs counts of its own, which `counting.recounts` makes


def _marked(*codes: str) -> str:
    return f"coalesce(list_has_any(string_split(caveats, ' '), {list(codes)}), false)"


def _first_of(name: str, *choices: tuple[str, str]) -> dict[str, str]:
    """Take the first of these counts that exists, with its source, and last of all the default's."""
    choices = (*choices, (name, f"{name}_source"))
    return {
        name: f"coalesce({', '.join(count for count, _ in choices)})",
        f"{name}_source": f"case {' '.join(f'when {n} is not null then {source}' for n, source in choices)} end",
    }


def _columns(isl: dict[str, str], osl: dict[str, str], span_ms: str, less: int, **more: str) -> dict[str, str]:
    """TPOT is `span_ms` over OSL less `less` tokens. A count that only the default lacks is no problem here."""
    tpot = f"if({osl['osl']} > {less}, ({span_ms}) / ({osl['osl']} - {less}), null)"
    source = f"if({_marked(caveats.NO_LAST_TIME)}, 'estimate', {osl['osl_source']})"
    problem = f"if({isl['isl']} + {osl['osl']} + e2e_ms is null, problem, null)"
    return {
        **isl,
        **osl,
        "tpot_ms": tpot,
        "tpot_source": f"if({tpot} is null, null, {source})",
        "problem": problem,
    } | more


_DECODE_MS = "(last_ns - first_ns) / 1e6"
# Without a start, chunk times count from the request's own.
_TO_LAST_MS = "coalesce((last_ns - coalesce(start_ns, 0)) / 1e6, e2e_ms)"
_USAGE_ISL = _first_of("isl", ("server_isl", "'server'"), ("file_isl", "'file'"))
_USAGE_OSL = _first_of("osl", ("server_osl", "'server'"))

_CONTENT = "if(osl_source in ('client', 'estimate'), osl - coalesce(reasoning_tokens + tool_call_tokens, 0), null)"
_CONTENT_OSL = _first_of("osl", (_CONTENT, "'client'"), ("file_osl - coalesce(reasoning_tokens, 0)", "'file'"))
_ANSWER_MS = "coalesce(first_answer_ms, ttft_ms)"

_MLPERF_OSL = "coalesce(mlperf_osl, nullif(osl, 0))"
_MLPERF_LATER = (
    f"coalesce(mlperf_later_tokens, if(last_ns > first_ns, {_MLPERF_OSL} - coalesce(first_chunk_tokens, 1), 0))"
)
_MLPERF_TPOT = f"if({_MLPERF_LATER} > 0, (e2e_ms - ttft_ms) / {_MLPERF_LATER}, null)"
_MLPERF_GUESSED = f"mlperf_later_tokens is null or {_marked(caveats.NO_END)}"

DEFINITIONS = {
    "default": Definition(why="Every token that the client can see; TPOT leaves out the whole first chunk."),
    "mlperf": Definition(
        why="Reasoning and calls count as the template renders them; TPOT runs to the end; failures stay in ISL and "
        "latency; lower percentiles.",
        columns={
            "status": "if(status = 'failed' and starts_with(error, 'the stream stopped'), 'ok', status)",
            "osl": _MLPERF_OSL,
            "osl_source": f"if({_MLPERF_OSL} is null, null, osl_source)",
            "tpot_ms": _MLPERF_TPOT,
            "tpot_source": f"if({_MLPERF_TPOT} is null, null, if({_MLPERF_GUESSED}, 'estimate', osl_source))",
        },
        percentiles="lower",
        with_failed=frozenset({"isl", "ttft_ms", "e2e_ms"}),
        recounts=True,
    ),
    "aiperf": Definition(
        why="ISL is the messages' text without the template; TPOT takes the first chunk as one token; E2E ends at "
        "the last chunk.",
        columns=_columns(
            _first_of("isl", ("aiperf_isl", "'client'"), ("file_isl", "'file'")),
            _first_of("osl", ("aiperf_osl", "osl_source"), ("file_osl", "'file'")),
            _DECODE_MS,
            1,
            e2e_ms=_TO_LAST_MS,
        ),
        recounts=True,
    ),
    "vllm": Definition(
        why="The server's counts, with its end-of-sequence token; TPOT takes the first chunk as one token; E2E ends "
        "at the last chunk.",
        columns=_columns(_USAGE_ISL, _USAGE_OSL, _DECODE_MS, 1, e2e_ms=_TO_LAST_MS),
    ),
    "guidellm": Definition(
        why="The server's counts; TPOT takes in the wait for the first token, and is weighted by tokens; inverse-CDF "
        "percentiles.",
        columns=_columns(
            _USAGE_ISL, _USAGE_OSL, _TO_LAST_MS, 0, ttft_ms=f"if({_marked(caveats.FROM_WARM_UP)}, null, ttft_ms)"
        ),
        percentiles="inverted_cdf",
        tpot_by_tokens=True,
    ),
    "inference-perf": Definition(
        why="The server's ISL; OSL, TTFT and TPOT see the content alone; TPOT takes the first chunk as one token.",
        columns=_columns(
            _USAGE_ISL,
            _CONTENT_OSL,
            f"{_TO_LAST_MS} - {_ANSWER_MS}",
            1,
            ttft_ms=f"if({_CONTENT_OSL['osl']} <= 1, null, {_ANSWER_MS})",
        ),
    ),
}


def recounted(definition: str) -> tuple[str, ...]:
    """Name the definitions whose own counts a report needs. `definition` may be "all"."""
    return tuple(name for name, entry in DEFINITIONS.items() if entry.recounts and definition in (name, "all"))


# Reasoning that the server counted but never sent took no part of the time between chunks.
_SEEN = "server_osl - if(coalesce(reasoning_tokens, 0) = 0, coalesce(server_reasoning_tokens, 0), 0)"
_AFTER_FIRST = f"({_SEEN} - coalesce(first_chunk_tokens, choices, 1)) / greatest(choices, 1)"
_PACED = f"last_ns > first_ns and {_AFTER_FIRST} >= 1"
_OTHER_COUNTS = ("file_isl", "file_osl", "aiperf_isl", "aiperf_osl", "mlperf_osl", "mlperf_later_tokens")
# What `--counts server` does to the rows, before a definition applies.
SERVER_COUNTS = {
    **dict.fromkeys(_OTHER_COUNTS, "null::bigint"),
    "isl": "server_isl",
    "osl": "server_osl",
    "isl_source": "if(server_isl is null, null, 'server')",
    "osl_source": "if(server_osl is null, null, 'server')",
    "tpot_ms": f"if(osl_source = 'server', tpot_ms, if({_PACED}, (last_ns - first_ns) / 1e6 / ({_AFTER_FIRST}), null))",
    "tpot_source": f"""case when osl_source = 'server' then tpot_source when {_PACED} then
        if(first_chunk_tokens is null or choices > 1 or tpot_source = 'estimate', 'estimate', 'server') end""",
    "problem": """case when e2e_ms is null then problem
        when server_isl is null or server_osl is null then
            'the server sent no usage; ask for it with stream_options.include_usage' end""",
}
