"""Where ISL is not the server's count, find out which server's rules would give that count. The audit reports it."""

from aggregator.counting.measure import Measurement
from shards.counter import TokenCounter
from shards.inputs import Request
from shards.options import SERVERS

# The sample: a writer's first requests, and then one in so many. A prime does not fall in step with a cycle.
_FIRST, _EVERY = 256, 31
_HOPELESS = 4  # checks in a unit that fit no server, after which only the sparse sample is taken


class ServerCheck:
    """Of one unit."""

    def __init__(self, counter: TokenCounter) -> None:
        self._counter, self._misses, self._hit = counter, 0, False
        self._others = [server for server in SERVERS if server not in (counter._server, "none")]

    def add(self, item: Measurement) -> None:
        row = item.row
        if row.server_isl in (None, row.isl) or (row.status, row.isl_source) != ("ok", "client"):
            return
        dense = row.seq < _FIRST and (self._hit or self._misses < _HOPELESS)
        if isinstance(item.prompt, Request) and (dense or row.seq % _EVERY == 0):
            counts = self._counter._count([Request(item.prompt.body, server) for server in self._others])
            agreeing = [server for server, count in zip(self._others, counts, strict=True) if count == row.server_isl]
            row.isl_agrees_with = " ".join(agreeing)
            self._misses, self._hit = self._misses + (not agreeing), self._hit or bool(agreeing)
