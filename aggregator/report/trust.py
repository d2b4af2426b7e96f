"""When not to trust a report's figures. Each warning says what to do, and a healthy run raises none."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow.compute as pc

from aggregator.model import caveats
from aggregator.model.columns import Mask, equals, numbers, present, timed, whole
from aggregator.model.stats import percentile_name
from aggregator.report import selection, timeline
from aggregator.report.frame import Frame
from aggregator.report.integrity import Notice, examples, some

Data = dict[str, Any]
_SHORT = 0.5  # of the length asked for, in at least half of the replies
_TOKENS_A_CHUNK = 2
# An event loop's timers are a few milliseconds late as a matter of course.
_LATE_MS, _LATE_OF_TTFT, _LATE_SHARE = 10, 0.05, 0.01
_IDLE = 0.1  # of the window
_GROUPS_NAMED = 5
_CAVEATS = {
    "ISL": [caveats.NO_PROMPT],
    "OSL": [caveats.NO_REPLY, caveats.PARTIAL_REPLY],
    "TPOT": [caveats.NO_FIRST_TEXT, caveats.NO_LAST_TIME, caveats.UNTIMED],
}


def notices(frame: Frame, data: Data) -> Iterator[Notice]:
    """`data` has the frame's figures and groups."""
    if frame.refused:
        yield Notice("selection_refused", f"{frame.refused}. This report is of all requests, in no groups", True)
    of_load = _nothing, _behind, _few, _short, _large_chunks
    for rule in (*of_load, _hidden, _estimates, _caveats, _unended, _apart, _wider_slices):
        yield from rule(frame, data)


def _nothing(frame: Frame, data: Data) -> Iterator[Notice]:
    requests = data["requests"]
    if not requests["total"]:
        empty = "the input has no requests; check the path, and that the runner ends each request that it starts"
        yield Notice("no_requests", selection.why_empty(frame) if frame.filtered or frame.warmup else empty)
    elif not requests["ok"]:
        cause = "; see the errors" if data["errors"] else "; give requests longer to finish"
        ended = f"{requests['failed']:,} failed, {requests['unfinished']:,} unfinished"
        yield Notice("none_ok", f"no request succeeded ({ended}), so there are no statistics{cause}")


def _behind(frame: Frame, data: Data) -> Iterator[Notice]:
    delay = numbers(frame.table, "send_delay_ms")
    if not len(delay := delay[~np.isnan(delay)]):
        return
    metrics = data["metrics"]
    allowed = max(_LATE_MS, _LATE_OF_TTFT * (metrics["ttft_ms"]["mean"] or 0))
    if (late := int((delay > allowed).sum())) > _LATE_SHARE * len(delay):
        yield Notice(
            "behind_schedule",
            f"the runner fell behind its schedule: {late:,} of {some(len(delay))} went over {allowed:,.0f} ms late, "
            f"the worst by {delay.max():,.0f} ms. TTFT and E2E leave that wait out; quote scheduled_ttft_ms and "
            "scheduled_e2e_ms, or give the runner more connections or processes",
        )


def needed(percentile: float) -> int:
    """Return the fewest values of which one lies beyond this percentile. 0 and 100 ask only for an extreme."""
    tail = min(percentile, 100 - percentile)
    return math.ceil(round(100 / tail, 6)) if tail else 0


def _few(frame: Frame, data: Data) -> Iterator[Notice]:
    def count(figures: Data) -> int:
        counts = [figures["metrics"][name]["count"] for name in ("ttft_ms", "tpot_ms", "e2e_ms")]
        return min(filter(None, counts), default=0)

    percentiles = frame.settings.percentiles
    most = max(map(needed, percentiles))
    if 0 < (fewest := count(data)) < most:
        where = f"only {some(fewest)}"
    elif thin := [group for group in data["groups"] if 0 < count(group) < most]:
        fewest = min(map(count, thin))
        names = ["/".join(value or "-" for value in group["tags"].values()) for group in thin[:_GROUPS_NAMED]]
        where = f"as few as {some(fewest)} in {', '.join(names)}{', …' if len(thin) > _GROUPS_NAMED else ''}"
    else:
        return
    weak = [percentile_name(percentile) for percentile in percentiles if needed(percentile) > fewest]
    yield Notice(
        "few_requests",
        f"{', '.join(weak)} rest{'s' * (len(weak) == 1)} on {where}, too few to be stable; "
        f"send at least {most:,}, or choose other --percentiles",
    )


def _short(frame: Frame, data: Data) -> Iterator[Notice]:
    table = frame.table
    # Hidden reasoning uses up the allowance too.
    asked, got = numbers(table, "requested_osl"), np.fmax(numbers(table, "osl"), numbers(table, "server_osl"))
    known = equals(table, "status", "ok") & (asked > 0) & (got >= 0)
    short = known & (got < _SHORT * asked)
    if short.any() and 2 * short.sum() >= known.sum():
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in data["finish_reasons"].items())
        yield Notice(
            "short_replies",
            f"{short.sum():,} of {some(int(known.sum()))} got under half the tokens asked for: on average "
            f"{asked[short].mean():,.0f} requested, {got[short].mean():,.0f} returned"
            f"{f' (finish reasons: {reasons})' if reasons else ''}. "
            "If the test is meant to have that length, send ignore_eos or min_tokens; if the limit is only a cap, "
            "quote the OSL returned",
        )


def _large_chunks(frame: Frame, data: Data) -> Iterator[Notice]:
    table = frame.table
    chunks, own = numbers(table, "chunks"), numbers(table, "client_osl")
    sent = numbers(table, "osl") - np.nan_to_num(numbers(table, "hidden_reasoning_tokens"))
    tokens = np.where(np.isnan(own), sent, own)
    # Servers hold a call back until they have parsed it.
    known = equals(table, "status", "ok") & (chunks > 0) & (tokens > 0) & ~(numbers(table, "tool_call_tokens") > 0)
    if known.any() and (each := tokens[known].sum() / chunks[known].sum()) >= _TOKENS_A_CHUNK:
        yield Notice(
            "large_chunks",
            f"a chunk carries {each:,.1f} tokens on average, so the chunk gap is not the time between tokens, and TTFT "
            "includes a whole chunk; quote TPOT, and check for a buffering proxy or the server's stream interval",
        )


def _hidden(frame: Frame, data: Data) -> Iterator[Notice]:
    if total := data["metrics"]["hidden_reasoning_tokens"]["total"]:
        counted = "the server's OSL includes them" if frame.settings.counts == "server" else "--counts server adds them"
        yield Notice(
            "hidden_reasoning",
            f"the server counted {some(total, 'reasoning token')} that it did not send. "
            f"Their time is in TTFT and not in TPOT; {counted}",
        )


def _estimates(frame: Frame, data: Data) -> Iterator[Notice]:
    table = frame.table
    ok, called = equals(table, "status", "ok"), numbers(table, "tool_call_tokens") > 0

    def marked(source: str) -> dict[str, Mask]:
        """Leave out those of which a file's own caveat speaks."""
        found = {}
        for figure, codes in _CAVEATS.items():
            if (mask := equals(table, f"{figure.lower()}_source", source) & ok).any():
                told = pc.fill_null(pc.match_substring_regex(table["caveats"], "|".join(codes)), False).to_numpy()
                found[figure] = mask & ~(told & ~called)
        return {figure: mask for figure, mask in found.items() if mask.any()}

    def listed(masks: dict[str, Mask]) -> str:
        return " and ".join(f"the {figure} of {some(int(mask.sum()))}" for figure, mask in masks.items())

    find = "isl_source, osl_source and tpot_source mark them in a query"
    if estimated := marked("estimate"):
        why = {
            "the server rewrites tool calls": any((mask & called).any() for mask in estimated.values()),
            "a first chunk that cannot be counted is taken as one token": (
                estimated.get("TPOT", called) & ~called
            ).any(),
        }
        reasons = " and ".join(reason for reason, applies in why.items() if applies) or "the input lacks their text"
        yield Notice("estimates", f"quote {listed(estimated)} as estimates, since {reasons}; {find}")
    # Other tools' definitions take the server's counts by design.
    if frame.settings.counts == "client" and not frame.definition.columns and (taken := marked("server")):
        yield Notice("server_counts", f"the client cannot count {listed(taken)}, so the server's stand in; {find}")


def _caveats(frame: Frame, data: Data) -> Iterator[Notice]:
    marks = pc.value_counts(frame.table["caveats"].drop_null()).to_pylist()
    for code, message in caveats.warnings((mark["values"], mark["counts"]) for mark in marks):
        if code != caveats.LEVELS or not (frame.settings.by or frame.filtered):
            yield Notice(code, message)


def _unended(frame: Frame, data: Data) -> Iterator[Notice]:
    """Some files show a stream that was cut short only by the finish reason that it lacks."""
    table = frame.table
    ok, given = equals(table, "status", "ok"), present(table, "finish_reason")
    if (ok & given).any() and (ok & ~given).any():
        usual = pc.is_in(table["source"], pc.unique(table["source"].filter(ok & given))).to_numpy()
        if len(ids := table["id"].filter(ok & ~given & usual)):
            yield Notice(
                "no_finish_reason",
                f"{some(len(ids))} ({examples(ids)}) ended with no finish reason, though others have one, and may have "
                "been cut short; leave them out with --where 'finish_reason is not null'",
            )


def _apart(frame: Frame, data: Data) -> Iterator[Notice]:
    if frame.settings.by or len({member.source for member in frame.members}) < 2:
        return
    placed, start, end = timed(frame.table), whole(frame.table, "start_ns"), whole(frame.table, "end_ns")
    sources = pc.index_in(frame.table["source"], pc.unique(frame.table["source"])).to_numpy()
    owned = (placed & (sources == source) for source in np.unique(sources[placed]))
    windows = sorted((int(start[own].min()), int(end[own].max())) for own in owned)
    ends = list(accumulate((until for _, until in windows), max))
    idle = sum(max(since - until, 0) for (since, _), until in zip(windows[1:], ends, strict=False))
    if idle and idle > _IDLE * (ends[-1] - windows[0][0]):
        yield Notice(
            "separate_runs",
            f"the inputs ran at different times, and throughput takes in the {idle / 1e9:,.1f} s between them; "
            "see each with --by source",
        )


def _wider_slices(frame: Frame, data: Data) -> Iterator[Notice]:
    width, window = timeline.asked_width(frame.settings), data["throughput"]["duration_s"]
    if width and window and window * 1e9 / width > timeline.MOST_SLICES:
        yield Notice(
            "slices_widened",
            f"slices are {data['slices'][0]['duration_s']:g} s wide, since a report holds {timeline.MOST_SLICES:,}; "
            "for finer ones, choose a part of the run with --where",
        )
