"""The parts of a report and of a comparison, typed. Each field is the JSON key of its name."""

from typing import Any, Literal, get_type_hints

from msgspec import Struct, convert

from aggregator.figures.metrics import Metrics
from aggregator.figures.separation import Unpooled as Unpooled
from aggregator.figures.stats import Summary
from aggregator.model.codes import Notice as Notice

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


class Throughput(Struct, frozen=True):
    duration_s: float | None
    requests_per_s: float | None
    input_tokens_per_s: float | None
    output_tokens_per_s: float | None
    concurrency: float | None


class Totals(Throughput, frozen=True):
    total_tokens_per_s: float | None
    output_tokens_per_s_per_gpu: float | None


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


class Level(Struct, frozen=True):
    tags: Tags | None
    load: Tags | None
    requests_per_s: float | None
    output_tokens_per_s: float | None
    output_tokens_per_s_per_gpu: float | None
    total_tokens_per_s: float | None
    concurrency: float | None
    tokens_per_s_per_user: float | None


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
    attainment: float | None
    next: NextLevel | None
    missed_below: list[Tags]
    too_few: list[Tags]
    requests_needed: int


class FirstFailures(Struct, frozen=True):
    tags: Tags
    load: Tags
    error_rate: float


class Requirement(Struct, frozen=True):
    figure: str
    operator: str
    limit: float
    tags: Tags
    value: float | None
    result: Literal["passed", "failed"]
    reason: str | None


class Group(Struct, frozen=True):
    tags: dict[str, str | None]
    load: Tags
    requests: Requests
    metrics: Metrics
    throughput: Totals
    error_rate: float | None
    cache_hit_rate: float | None
    conversations: Conversations | None
    unpooled: Unpooled | None
    steady_state: Period | None
    goodput: Goodput | None
    slices: list[Period]
    finish_reasons: dict[str, int]
    errors: list[Errors]


class Change(Struct, frozen=True):
    a: float | None
    b: float | None
    change_pct: float | None
    interval_pct: tuple[float, float] | None
    verdict: Literal["better", "worse", "within noise"] | None
    reason: str | None
    reason_code: str | None


class Share(Struct, frozen=True):
    a: float | None
    b: float | None
    rose: bool


class Failures(Struct, frozen=True):
    failed: Share
    cancelled: Share


class Gate(Change, frozen=True):
    figure: str
    limit_pct: float
    tags: dict[str, str | None]
    result: Literal["passed", "failed", "unjudged"]
    failed_by: list[Literal["figure", "failures"]]
    failures: Failures


def attributes(kind: type, data: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes that a class declares, from its JSON."""
    hints = get_type_hints(kind, globals())
    return {
        name: convert(data[name], hint, dec_hook=lambda summary, value: summary(value)) for name, hint in hints.items()
    }
