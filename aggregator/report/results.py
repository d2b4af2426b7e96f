"""A report and its parts. Users hold these, and each field is the JSON key of its name.

Importing this loads no heavy library.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from msgspec import Struct

if TYPE_CHECKING:
    import datetime

    from aggregator.figures.audit import Agreement
    from aggregator.figures.metrics import Metrics
    from aggregator.figures.separation import Unpooled
    from aggregator.figures.stats import Summary
    from aggregator.model.codes import Notice
    from aggregator.store.manifest import CountedWith

Tags = dict[str, str | None]


class Requests(Struct, frozen=True):
    total: int
    ok: int
    failed: int
    unfinished: int
    uncounted: int


class AllRequests(Requests, frozen=True):
    pending: int
    dropped: int
    lost: int
    unreadable: int
    filtered: int
    warmup: int


class Throughput(Struct, frozen=True, kw_only=True):
    duration_s: float | None
    requests_per_s: float | None
    input_tokens_per_s: float | None
    output_tokens_per_s: float | None
    concurrency: float | None


class Totals(Throughput, frozen=True, kw_only=True):
    total_tokens_per_s: float | None
    output_tokens_per_s_per_gpu: float | None
    cost_per_million_output_tokens: float | None
    cost_per_million_total_tokens: float | None


class Period(Throughput, frozen=True):
    start_s: float
    output_tokens: float | None
    failed: int


class Goodput(Struct, frozen=True):
    slo: dict[str, float]
    good: int
    share: float | None
    cut_short: int
    attainment: float | None
    requests_per_s: float | None
    output_tokens_per_s: float | None
    missed: dict[str, int]


class Errors(Struct, frozen=True):
    kind: str
    requests: int
    message: str
    examples: list[str]


class Turn(Struct, frozen=True):
    turn: int
    and_later: bool
    requests: int
    ok: int
    cache_hit_rate: float | None
    reusable_rate: float | None
    isl: Summary
    osl: Summary
    ttft_ms: Summary


class WholeConversations(Struct, frozen=True):
    count: int
    ok: int
    turns: Summary
    isl: Summary
    osl: Summary
    e2e_ms: Summary
    duration_ms: Summary


class Conversations(Struct, frozen=True):
    by_turn: list[Turn]
    whole: WholeConversations | None


class Level(Struct, frozen=True, kw_only=True):
    """One level of a sweep. A capacity that no level has is all None."""

    tags: Tags | None = None
    load: Tags | None = None
    requests_per_s: float | None = None
    output_tokens_per_s: float | None = None
    output_tokens_per_s_per_gpu: float | None = None
    total_tokens_per_s: float | None = None
    cost_per_million_output_tokens: float | None = None
    cost_per_million_total_tokens: float | None = None
    concurrency: float | None = None
    tokens_per_s_per_user: float | None = None


class Peak(Level, frozen=True):
    at_highest_load: bool


class NextLevel(Struct, frozen=True):
    tags: Tags
    load: Tags
    attainment: float | None
    missed: dict[str, int]


class Capacity(Level, frozen=True):
    verdict: Literal["found", "highest_passes", "none_passes"]
    target: float
    next: NextLevel | None
    missed_below: list[Tags]
    too_few: list[Tags]
    requests_needed: int
    attainment: float | None = None


class FirstFailures(Struct, frozen=True):
    tags: Tags
    load: Tags
    error_rate: float | None


class Sweep(Struct, frozen=True):
    """The levels of one configuration, which `tags` names if there are several."""

    tags: Tags
    capacity: Capacity | None
    peak: Peak
    failures_begin: FirstFailures | None


class Requirement(Struct, frozen=True):
    figure: str
    operator: str
    limit: float
    tags: Tags
    value: float | None
    result: Literal["passed", "failed"]
    reason: str | None


class Selection(Struct, frozen=True):
    where: list[str]
    by: list[str]
    warmup: str | None
    slice: str | None


class Brief(Struct, frozen=True, kw_only=True):
    """The figures that a definition changes."""

    requests: Requests
    metrics: dict[str, Summary]
    throughput: Totals
    unpooled: Unpooled | None


class BriefGroup(Brief, frozen=True):
    tags: Tags


class ByDefinition(Brief, frozen=True):
    why: str
    groups: list[BriefGroup]


class Figures(Struct, frozen=True, kw_only=True):
    """What a report and each of its groups have."""

    requests: Requests
    metrics: Metrics
    throughput: Totals
    unpooled: Unpooled | None
    """Why every rate is None: the requests are a sweep, or separate tests. `levels` or `groups` has each one's."""
    goodput: Goodput | None
    finish_reasons: dict[str, int]
    errors: list[Errors]
    error_rate: float | None
    cache_hit_rate: float | None
    reusable_rate: float | None
    cache_verdict: Literal["works", "missed", "warm"] | None
    """Whether the server reused about what it could have, far less, or more."""
    acceptance_rate: float | None
    estimated: dict[str, int]
    conversations: Conversations | None
    steady_state: Period | None
    slices: list[Period]


class Group(Figures, frozen=True):
    tags: Tags
    load: Tags


class ReportData(Figures, frozen=True, kw_only=True):
    format: int
    complete: bool = True
    """False if any request is missing or lacks a count. The warnings say which."""
    passed: bool = True
    """False if a gate given as `require=` failed. `gates` says which."""
    gates: list[Requirement] = []
    capacity: Capacity | None = None
    """Of a sweep, with `slo=`: the highest level that meets the limits."""
    peak: Peak | None = None
    failures_begin: FirstFailures | None = None
    sweeps: list[Sweep]
    """The best first. With several, the three fields above are None."""
    title: str | None
    meta: dict[str, str]
    date: datetime.date | None
    """The day on which the test began."""
    server: str | None
    """The address that a proxy sent the requests to."""
    models: list[str]
    cost_per_hour: float | None
    gpus: float | None
    definition: str
    counts: str
    tokenizer: CountedWith
    sources: list[str]
    selection: Selection
    requests: AllRequests
    groups: list[Group]
    levels: list[Group]
    audit: dict[str, Agreement]
    definitions: dict[str, ByDefinition] | None
    warnings: list[Notice] = []

    @property
    def parts(self) -> list[Group]:
        """The groups that were asked for, or else the levels that were found."""
        return self.groups or self.levels
