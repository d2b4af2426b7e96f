import os
import signal
import sys

import pytest

from tests.models import CACHE, model

# A shell's background job ignores Ctrl-C, and nohup SIGHUP. So would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
# Without cached bytecode, each of the many processes that the tests start would compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ["TOKENLANE_CACHE_DIR"] = str(CACHE / "tables")


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("TOKENLANE_") and name != "TOKENLANE_CACHE_DIR":
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def tiny():
    return model("tiny")
