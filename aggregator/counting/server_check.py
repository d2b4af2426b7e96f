"""Where ISL is not the server's count, find out which server's rules would give that count. The audit reports it."""

from aggregator.counting.measure import Measurement
from shards.counter import TokenCounter
from shards.options import SERVERS


def check(item: Measurement, counter: TokenCounter, unexplained: set[object]) -> None:
    """A prompt is spared only if one of its shape differed by as much, and no server explained that.

    `unexplained` keeps those cases, for one unit.
    """
    row = item.row
    if row.isl is None or row.server_isl is None or row.isl == row.server_isl:
        return
    if (row.status, row.isl_source) != ("ok", "client"):
        return
    prompt = item.prompt.item.item
    messages = prompt.body.get("messages")
    case = (row.server_isl - row.isl, len(messages) if isinstance(messages, list) else 0, *prompt.body)
    if case in unexplained:
        return
    others = [server for server in SERVERS if server not in (counter.server, "none")]
    counts = zip(others, counter.count_as(prompt, row.isl, others), strict=True)
    row.isl_agrees_with = " ".join(server for server, count in counts if count == row.server_isl)
    if not row.isl_agrees_with:
        unexplained.add(case)
