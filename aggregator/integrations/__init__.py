"""Record a runner's requests through the HTTP client that it has already.

    from aggregator.integrations import instrument
    instrument(client, agg)

Importing this loads no client library.
"""

from aggregator.integrations.clients import instrument
from aggregator.integrations.watch import label

__all__ = ["instrument", "label"]
