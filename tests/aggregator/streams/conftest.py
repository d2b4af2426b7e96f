import itertools

import pytest

from tests.support import MS, chat
from tokenlane import Aggregator


@pytest.fixture(scope="module")
def row_of(tiny):
    """Return a function that records reads, each `(milliseconds, bytes)`, and returns their row."""
    with Aggregator(tiny, live="off", shards=0) as agg:
        ids = itertools.count()

        def row_of(*reads, body=None, **ending):
            request = agg.request(body or chat(), id=(id := next(ids)), t_ns=0)
            for ms, data in reads:
                request.feed(data, t_ns=ms * MS)
            request.finish(t_ns=(reads[-1][0] if reads else 50) * MS, **ending)
            return agg.get(id)

        yield row_of
