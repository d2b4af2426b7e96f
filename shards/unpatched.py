"""The standard library as it is without gevent, for threads that must be real ones, and leave its loop alone."""

import importlib
import sys
from typing import Any


def has_green_threads() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def original(module: str, name: str) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module, name) if monkey else getattr(importlib.import_module(module), name)


def sleep(seconds: float) -> None:
    original("time", "sleep")(seconds)
