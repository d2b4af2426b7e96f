"""Every figure is a ratio within one run, or a time that the runner would feel. Run nothing beside it."""

import os
import tomllib
from pathlib import Path

import pytest

from shards.pool import cores

os.environ |= {"RAYON_NUM_THREADS": "1", "FASTOKENS_BPE_THREADS": "1", "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}
CPUS = cores.allowed()
LIMITS = tomllib.loads(Path(__file__).with_name("floors.toml").read_text())
_tables = {}
_missed = []


@pytest.fixture(autouse=True)
def _one_core():
    cores.pin(CPUS[:1])


@pytest.fixture
def all_cores(_one_core):
    if len(CPUS) < 2:
        pytest.skip("this needs two CPUs")
    cores.pin(CPUS)
    return CPUS


@pytest.fixture
def show():
    """Add a line to one of the Markdown tables that the run ends with."""
    return lambda title, line: _tables.setdefault(title, []).append(line)


@pytest.fixture
def hold():
    """Fail if any of some figures is below its floor, or above its ceiling. Note those that miss their targets."""

    def check(figures):
        failed = {}
        for name, value in figures.items():
            limits = LIMITS[name]
            sign = 1 if "floor" in limits else -1
            if sign * value < sign * limits.get("floor", limits.get("ceiling")):
                failed[name] = value, limits
            if "target" in limits and sign * value < sign * limits["target"]:
                _missed.append(f"{name}: {value:.3g}, and the target is {limits['target']:g}")
        assert not failed

    return check


def pytest_terminal_summary(terminalreporter):
    for title, lines in _tables.items():
        terminalreporter.section(title)
        for cells in [lines[0], ["---"] * len(lines[0]), *(line.values() for line in lines)]:
            terminalreporter.line(f"| {' | '.join(cells)} |")
    terminalreporter.section("targets missed")
    terminalreporter.line("\n".join(_missed) or "None")
