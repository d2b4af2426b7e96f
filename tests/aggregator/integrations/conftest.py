import threading

import pytest

from tests.aggregator.integrations.server import serve
from tokenlane import Aggregator, Request, open_run


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve() as server:
        yield server


@pytest.fixture
def agg(tiny, tmp_path):
    with Aggregator(tiny, tmp_path / "run", live="off", shards=0) as agg:
        yield agg


@pytest.fixture
def rows(agg):
    """Return a function that ends the run, in which no request may be open, and returns some of its columns."""

    def rows(columns):
        assert agg.snapshot()["open"] == 0
        agg.close()
        found = open_run(agg.run_dir).query(f"select {columns} from requests order by start_ns")
        return [tuple(row.values()) for row in found]

    return rows


@pytest.fixture
def fed(monkeypatch):
    """A semaphore that is released for each read that is recorded."""
    fed, feed = threading.Semaphore(0), Request.feed
    monkeypatch.setattr(Request, "feed", lambda *given: (feed(*given), fed.release()))
    return fed
