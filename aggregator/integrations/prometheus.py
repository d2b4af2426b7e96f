"""Serve an Aggregator's running figures to Prometheus. A scrape reads the snapshot, and counts nothing."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from aggregator.figures.metrics import METRICS, STATUSES
from aggregator.figures.stats import Summary
from shards.errors import BadOption, MissingPackage
from shards.text import Json

try:
    import prometheus_client
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector as _Collector
except ImportError:
    raise MissingPackage(
        "Prometheus needs the prometheus extra; from Tokenlane's folder: pip install '.[prometheus]'"
    ) from None

__all__ = ["Collector", "Server", "serve"]

_GAUGES = {
    "backlog": "Requests that have ended and wait to be counted.",
    "open": "Requests that have started and not ended.",
}


class _Source(Protocol):
    def snapshot(self) -> Json: ...


class Collector(_Collector):
    """For a registry that the runner has already: `REGISTRY.register(Collector(agg))`."""

    def __init__(self, source: _Source) -> None:
        self._source = source

    def collect(self) -> Iterator[Metric]:
        snapshot = self._source.snapshot()
        requests = snapshot["requests"]
        by_status = CounterMetricFamily("tokenlane_requests", "Requests that are counted.", labels=["status"])
        for status in STATUSES:
            by_status.add_metric([status], requests[status])
        yield by_status
        yield CounterMetricFamily(
            "tokenlane_uncounted_requests", "Ok requests that lack a count.", requests["uncounted"]
        )
        yield CounterMetricFamily(
            "tokenlane_dropped_requests", "Requests lost to a full or slow disk.", snapshot["dropped"]
        )
        tokens = snapshot["tokens"]
        yield CounterMetricFamily("tokenlane_input_tokens", "Tokens of ok requests' prompts.", tokens["input"])
        yield CounterMetricFamily("tokenlane_output_tokens", "Tokens received, but by failures.", tokens["output"])
        for key, text in _GAUGES.items():
            if key in snapshot:  # a drain cannot see open requests
                yield GaugeMetricFamily(f"tokenlane_{key}_requests", text, snapshot[key])
        for key, metric in METRICS.items():
            if metric.prometheus:
                name, text = metric.prometheus
                yield _summary(f"tokenlane_{name}", text, snapshot["metrics"][key], 1e-3 if metric.unit == "ms" else 1)
        warnings = GaugeMetricFamily("tokenlane_warning", "1 for each warning that stands.", labels=["code"])
        for code in sorted({warning["code"] for warning in snapshot["warnings"]}):
            warnings.add_metric([code], 1)
        yield warnings


def _summary(name: str, text: str, figures: Summary, scale: float) -> Metric:
    metric = Metric(name, f"{text} Of ok requests, since the run began.", "summary")
    for key in figures.percentile_names:
        value = math.nan if figures[key] is None else figures[key] * scale
        metric.add_sample(name, {"quantile": f"{float(key[1:]) / 100:g}"}, value)
    metric.add_sample(f"{name}_count", {}, figures.count)
    metric.add_sample(f"{name}_sum", {}, (figures.total or 0) * scale)
    return metric


class Server(AbstractContextManager["Server"]):
    """What `serve` returns. It answers at `url` until it is closed, or its `with` block ends."""

    def __init__(self, source: _Source, port: int, host: str) -> None:
        registry = prometheus_client.CollectorRegistry(auto_describe=True)
        registry.register(Collector(source))
        if not 0 <= port <= 65535:
            raise BadOption(f"bad port {port} for Prometheus; give one from 0 to 65535")
        try:
            self._server, self._thread = prometheus_client.start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise BadOption(f"cannot serve Prometheus on {host}:{port}: {cause}; choose another address") from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._server.server_port}/metrics"

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(source: _Source, port: int = 9464, host: str = "127.0.0.1") -> Server:
    """Serve an Aggregator from a background thread. Port 0 takes a free one. There is no authentication."""
    return Server(source, port, host)
