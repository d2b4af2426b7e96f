"""A comparison and its parts. Users hold these, and each field is the JSON key of its name."""

from typing import Literal

from msgspec import Struct

from aggregator.model.codes import Notice
from aggregator.report.results import ReportData, Tags

Verdict = Literal["better", "worse", "within noise"]


class Change(Struct, frozen=True, kw_only=True):
    a: float | None
    b: float | None
    change_pct: float | None = None
    interval_pct: tuple[float, float] | None = None
    verdict: Verdict | None = None
    reason: str | None = None
    """Why there is no verdict."""
    reason_code: str | None = None


class Share(Struct, frozen=True):
    a: float | None
    b: float | None
    rose: bool


class Failures(Struct, frozen=True):
    failed: Share
    cancelled: Share

    def rises(self) -> dict[str, tuple[float, float]]:
        """Return the two percentages of each kind that rose."""
        kinds = {"failed": self.failed, "cancelled": self.cancelled}
        return {kind: (100 * (it.a or 0), 100 * (it.b or 0)) for kind, it in kinds.items() if it.rose}


class Gate(Change, frozen=True):
    figure: str
    limit_pct: float
    tags: Tags
    result: Literal["passed", "failed", "unjudged"]
    failed_by: list[str]
    """Its own `figure`, `failures` that rose, or both."""
    failures: Failures


class GroupChanges(Struct, frozen=True):
    tags: Tags
    changes: dict[str, Change]
    failures: Failures


class SideNotice(Notice, frozen=True):
    side: str | None = None
    """`a` or `b`, if it is a warning of that side's own report."""


class ComparisonData(Struct, frozen=True):
    format: int
    complete: bool
    """False if either side's report is incomplete. The warnings say why."""
    passed: bool
    """False if a gate failed, or could not be judged."""
    confidence: float
    definition: str
    counts: str
    names: dict[str, str]
    changes: dict[str, Change]
    failures: Failures
    groups: list[GroupChanges]
    gates: list[Gate]
    warnings: list[SideNotice]
    a: ReportData
    b: ReportData
