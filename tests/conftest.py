import os
import signal

import pytest

from tests.models import CACHE, model

# A shell's background job ignores Ctrl-C, and nohup SIGHUP. So would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.environ["TOKENLANE_CACHE_DIR"] = str(CACHE / "tables")


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("TOKENLANE_") and name != "TOKENLANE_CACHE_DIR":
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def tiny():
    return model("tiny")
