"""What each figure means. A definition is SQL over a row's facts, and a way to take percentiles."""

from __future__ import annotations

from typing import Literal

import msgspec


class Definition(msgspec.Struct, frozen=True, kw_only=True):
    why: str  # how it differs from the default, in a line
    columns: dict[str, str] = {}  # those of the row's that it replaces
    percentiles: Literal["linear", "lower", "inverted_cdf"] = "linear"
    with_failed: frozenset[str] = frozenset()  # the metrics whose statistics take in failed requests too
    tpot_by_tokens: bool = False  # in TPOT's statistics, each request weighs as much as its OSL


DEFINITIONS = {
    "default": Definition(why="Every token that the client can see; TPOT leaves out the whole first chunk."),
}

# Reasoning that the server counted but never sent took no part of the time between chunks.
_SEEN = "server_osl - if(coalesce(reasoning_tokens, 0) = 0, coalesce(server_reasoning_tokens, 0), 0)"
_AFTER_FIRST = f"({_SEEN} - coalesce(first_chunk_tokens, choices, 1)) / greatest(choices, 1)"
_PACED = f"last_ns > first_ns and {_AFTER_FIRST} >= 1"
# What `--counts server` does to the rows, before a definition applies.
SERVER_COUNTS = {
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
