"""Where ISL is not the server's count, find out which server's rules would give that count. The audit reports it."""

from aggregator.counting.measure import Measurement
from shards.counter import TokenCounter
from shards.options import SERVERS


class ServerCheck:
    """Of one unit. A prompt is spared only if one of its shape differed by as much, and no server explained that."""

    def __init__(self, counter: TokenCounter) -> None:
        self._counter = counter
        self._others = [server for server in SERVERS if server not in (counter.server, "none")]
        self._unexplained: set[tuple[object, ...]] = set()

    def add(self, item: Measurement) -> None:
        row = item.row
        if row.isl is None or row.server_isl is None or row.isl == row.server_isl:
            return
        if (row.status, row.isl_source) != ("ok", "client") or not item.marked:
            return
        prompt = item.marked.item
        messages = prompt.body.get("messages")
        case = (row.server_isl - row.isl, len(messages) if isinstance(messages, list) else 0, *prompt.body)
        if case in self._unexplained:
            return
        counts = self._counter.count_as(prompt, row.isl, self._others)
        agreeing = [server for server, count in zip(self._others, counts, strict=True) if count == row.server_isl]
        row.isl_agrees_with = " ".join(agreeing)
        if not agreeing:
            self._unexplained.add(case)
