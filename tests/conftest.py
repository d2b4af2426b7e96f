import os

import pytest

from tests.models import model


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("TOKENLANE_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def tiny():
    return model("tiny")
