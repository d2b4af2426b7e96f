"""The tables of a report's conversations."""

from collections.abc import Iterator

from rich.table import Table

from aggregator.figures.words import number, share
from aggregator.render.terminal import new_table
from aggregator.report.results import Conversations

_TURNS_SHOWN = 12
_WHOLE = {
    "turns": "Turns",
    "isl": "Tokens in",
    "osl": "Tokens out",
    "e2e_ms": "Time in requests (ms)",
    "duration_ms": "First start to last end (ms)",
}


def tables(found: Conversations) -> Iterator[Table]:
    turns = found.by_turn
    ranks = turns[0].isl.middle_and_tail
    last = len(turns) - 1
    shown = sorted({round(step * last / (_TURNS_SHOWN - 1)) for step in range(_TURNS_SHOWN)})
    first = "Turn" if len(shown) == len(turns) else f"Turn ({len(shown)} of {len(turns)})"
    ttfts = [f"TTFT {rank} (ms)" for rank in ranks]
    table = new_table(first, "ok", "mean ISL", "reusable", "cached", "mean OSL", *ttfts)
    for turn in (turns[place] for place in shown):
        lengths = number(turn.isl.mean), share(turn.reusable_rate), share(turn.cache_hit_rate), number(turn.osl.mean)
        name = f"{turn.turn}{' on' if turn.and_later else ''}"
        table.add_row(name, number(turn.ok), *lengths, *(number(turn.ttft_ms[rank]) for rank in ranks))
    yield table
    if whole := found.whole:
        columns = list(dict.fromkeys(["mean", *ranks, "max"]))
        table = new_table(f"Conversations: {whole.ok:,} of {whole.count:,} ok", *columns)
        for name, label in _WHOLE.items():
            table.add_row(label, *(number(getattr(whole, name)[column]) for column in columns))
        yield table
