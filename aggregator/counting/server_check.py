"""Where ISL is not the server's count, find out which server's rules would give that count. The audit reports it."""

from aggregator.counting.measure import Measurement
from shards import gil
from shards.counter import TokenCounter
from shards.inputs import Request
from shards.options import SERVERS


def check(measured: list[Measurement], counter: TokenCounter) -> None:
    others = [server for server in SERVERS if server not in (counter._server, "none")]
    for item in measured:
        row = item.row
        differs = row.server_isl not in (None, row.isl) and (row.status, row.isl_source) == ("ok", "client")
        if differs and isinstance(item.prompt, Request):
            counts = counter._count([Request(item.prompt.body, server) for server in others])
            agreeing = [server for server, count in zip(others, counts, strict=True) if count == row.server_isl]
            row.isl_agrees_with = " ".join(agreeing)
            gil.share()
