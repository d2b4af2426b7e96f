"""Where ISL is not the server's count, find out which server's rules would give that count. The audit reports it."""

from aggregator.counting.measure import Measurement
from shards.counter import TokenCounter
from shards.inputs import Request
from shards.options import SERVERS

# The sample: a writer's first requests, and then one in so many. A prime does not fall in step with a cycle.
_FIRST, _EVERY = 256, 31


def check(counter: TokenCounter, measured: list[Measurement]) -> None:
    sample = [
        item
        for item in measured
        if (row := item.row).server_isl not in (None, row.isl)
        and (row.status, row.isl_source) == ("ok", "client")
        and (row.seq < _FIRST or row.seq % _EVERY == 0)
    ]
    if not sample:
        return
    bodies = [item.prompt.body for item in sample if isinstance(item.prompt, Request)]
    others = [server for server in SERVERS if server not in (counter._server, "none")]
    counts = iter(counter._count([Request(body, server) for body in bodies for server in others]))
    for item in sample:
        item.row.isl_agrees_with = " ".join([server for server in others if next(counts) == item.row.server_isl])
