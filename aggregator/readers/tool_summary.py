"""What a tool's file says of one of its runs as a whole. A report checks that against the run's requests."""

from collections.abc import Mapping
from typing import Any

import msgspec

# The figures that a summary may have, by their names in a report.
FIGURES = {
    "requests.ok": "the number of successful requests",
    "isl.total": "total ISL",
    "osl.total": "total OSL",
    "isl.mean": "mean ISL",
    "osl.mean": "mean OSL",
    "ttft_ms.mean": "mean TTFT (ms)",
    "tpot_ms.mean": "mean TPOT (ms)",
    "e2e_ms.mean": "mean E2E (ms)",
}


class ToolSummary(msgspec.Struct):
    definition: str  # the one under which the requests should give these figures
    run: int  # its number in the file
    figures: dict[str, float]


def encode(definition: str, run: int, stated: Mapping[str, Any], scales: Mapping[str, float] | None = None) -> str:
    """Keep those of FIGURES that are numbers, each times its scale. Tools write 0 or -1 for one that they lack."""
    figures = {
        name: value * (scales or {}).get(name, 1)
        for name, value in stated.items()
        if type(value) in (int, float) and 0 < value < 1 << 62
    }
    return msgspec.json.encode(ToolSummary(definition, run, figures)).decode()


def decode(text: str) -> ToolSummary:
    return msgspec.json.decode(text, type=ToolSummary)
