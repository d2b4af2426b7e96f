"""A report's answers in words, as the terminal, Markdown and the page all give them."""

from collections.abc import Iterator
from typing import Any

from aggregator.figures.metrics import METRICS
from aggregator.figures.words import group_name, listed, number, share, some
from aggregator.report.capacity import is_untagged
from aggregator.report.requirements import SHARES

Data = dict[str, Any]
Line = tuple[str, str]  # a label, and its text
_NAMED = 4
_SIGNS = {"<=": "at most", ">=": "at least", "<": "under", ">": "over", "==": "exactly"}


def rate(value: float | None) -> str:
    """A share that is never rounded to none."""
    return "-" if value is None else f"{value * 100:.3g}%"


def limits(slo: dict[str, float]) -> str:
    return " and ".join(f"{METRICS[name].label} within {limit:,.10g} ms" for name, limit in slo.items())


def misses(missed: dict[str, int]) -> str:
    causes = sorted((item for item in missed.items() if item[1]), key=lambda item: -item[1])
    return ", ".join(
        f"{n:,} over the {METRICS[it].label} limit" if it in METRICS else f"{n:,} {it}" for it, n in causes
    )


def _level(level: Data) -> str:
    return group_name(level["tags"] | level["load"])


def _speed(level: Data, gpus: float | None) -> str:
    found = [f"{number(level['requests_per_s'])} requests/s"]
    if level["output_tokens_per_s"] is not None:
        each = f" ({number(level['output_tokens_per_s_per_gpu'])} per GPU, on {gpus:g})" if gpus else ""
        found.insert(0, f"{number(level['output_tokens_per_s'])} tokens/s out{each}")
    if level["tokens_per_s_per_user"]:
        found.append(f"{number(level['tokens_per_s_per_user'])} tokens/s per user")
    return f"{_level(level)}: {', '.join(found)}"


def _names(levels: list[Data]) -> str:
    return listed(list(map(group_name, levels)), _NAMED, "; ")


def _capacity(data: Data) -> Iterator[Line]:
    found = data["capacity"]
    after = data["capacity"]["next"]
    target = f"{found['target'] * 100:.10g}%"
    if found["tags"]:
        yield "Capacity", "at least " * (not after) + _speed(found, data["gpus"])
        yield "", f"{share(found['attainment'])} of its requests have {limits(data['goodput']['slo'])}; {target} must"
    else:
        yield "Capacity", f"none: at no level do {target} of requests have {limits(data['goodput']['slo'])}"
    if after:
        how_many = f"only {share(after['attainment'])}" if after["attainment"] else "none"
        why = f"{how_many} meet the limits ({misses(after['missed'])})"
        why = "it has no request to judge" if after["attainment"] is None else why
        yield "Next level" if found["tags"] else "Lowest level", f"{_level(after)}: {why}"
    else:
        yield "Next level", "none: the highest level tried still passes, so try more load"
    if found["missed_below"]:
        yield "Lower levels", f"these miss the limits, though a higher one passes: {_names(found['missed_below'])}"
    if found["too_few"]:
        needed = some(found["requests_needed"])
        yield "Not certain", f"too few requests to tell {target} at {_names(found['too_few'])}; a level needs {needed}"
    if cut := sum(level["goodput"]["cut_short"] for level in data["groups"] or data["levels"]):
        yield "Not judged", f"{some(cut)} that a level's end cut short within the limits"


def sweep(data: Data) -> Iterator[Line]:
    if data["capacity"]:
        yield from _capacity(data)
    if peak := data["peak"]:
        rising = ". That is the highest load tried" * peak["at_highest_load"]
        yield "Peak", _speed(peak, data["gpus"]) + rising
        if first := data["failures_begin"]:
            yield (
                "Failures",
                f"begin at {_level(first)}, where {rate(first['error_rate'])} of requests fail",
            )
        else:
            yield "Failures", "none at any level"
        if left := sum(it["requests"]["total"] for it in data["groups"] or data["levels"] if is_untagged(it)):
            yield "Not a level", f"{some(left)} with no tag that names the load"


def _requirement(gate: Data) -> str:
    return f"{_SIGNS[gate['operator']]} " + (
        f"{gate['limit'] * 100:.10g}%" if gate["figure"] in SHARES else f"{gate['limit']:,.10g}"
    )


def gate_line(gate: Data) -> str:
    figure = gate["figure"] + (f" at {group_name(gate['tags'])}" if gate["tags"] else "")
    value = gate["value"]
    if value is None:
        return f"{figure} must be {_requirement(gate)}, and has no value: {gate['reason']}"
    scale, unit = (100, "%") if gate["figure"] in SHARES else (1, "")
    # With enough digits to differ from the limit.
    texts = [number(value * scale), *(f"{value * scale:,.{digits}g}" for digits in (6, 12))]
    text = next((it for it in texts if float(it.replace(",", "")) != round(gate["limit"] * scale, 9)), texts[0])
    return f"{figure} is {text}{unit}, and must be {_requirement(gate)}" + (
        f": {gate['reason']}" if gate["reason"] else ""
    )


def gates(data: Data) -> Iterator[Line]:
    """Each failure has a line. A gate that holds everywhere has one in all."""
    each: dict[tuple[str, str], list[Data]] = {}
    for gate in data["gates"]:
        each.setdefault((gate["figure"], _requirement(gate)), []).append(gate)
    for (figure, limit), own in each.items():
        if failed := [gate for gate in own if gate["result"] == "failed"]:
            yield from (("Gate FAILED", gate_line(gate)) for gate in failed)
        else:
            yield "Gate passed", gate_line(own[0]) if len(own) == 1 else f"{figure} is {limit} in every group"
