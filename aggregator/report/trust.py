"""When not to trust a report's figures. Each warning says what to do, and a healthy run raises none."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from aggregator.figures.metrics import LATENCIES
from aggregator.figures.stats import fewest_values, percentile_name
from aggregator.figures.words import group_name, listed, some
from aggregator.model.codes import GUESSES, IN_DOUBT, Code, Kind, Notice
from aggregator.report import selection, timeline
from aggregator.report.frame import Frame
from aggregator.report.integrity import examples
from aggregator.store.columns import Mask, equals, marked, numbers, present

Data = dict[str, Any]
_SHORT = 0.5  # of the length asked for, in at least half of the replies
_TOKENS_A_CHUNK = 2
# An event loop's timers are a few milliseconds late as a matter of course.
_LATE_MS = 10
_LATE_OF_TTFT = 0.05
_LATE_SHARE = 0.01
_GROUPS_NAMED = 5
_CAVEATS = {
    "ISL": [Code.NO_PROMPT_TEXT, Code.PROMPT_ESTIMATED, Code.PARTS_DO_NOT_FIT],
    "OSL": [Code.NO_REPLY_TEXT, Code.PARTIAL_REPLY_TEXT, Code.FEWER_TOKENS_THAN_LISTED, *IN_DOUBT],
    "TPOT": [Code.EMPTY_CHUNKS, Code.NO_FIRST_CHUNK_TEXT, Code.NO_LAST_CHUNK_TIME, Code.UNTIMED_OUTPUT, *IN_DOUBT],
}


def notices(frame: Frame, data: Data) -> Iterator[Notice]:
    """`data` has the frame's figures and groups."""
    if frame.refused:
        yield Code.SELECTION_REFUSED(why=frame.refused)
    of_load = _nothing, _behind, _few, _short, _large_chunks
    for rule in (*of_load, _hidden, _estimates, _caveats, _unended, _apart, _wider_slices):
        yield from rule(frame, data)


def _nothing(frame: Frame, data: Data) -> Iterator[Notice]:
    requests = data["requests"]
    if frame.emptied:
        groups = listed(list(map(group_name, frame.emptied)), _GROUPS_NAMED, "; ")
        yield Code.WARMUP_TOO_LONG(warmup=frame.settings["warmup"], groups=groups)
    if not requests["total"]:
        empty = "the input has no requests; check the path, and that the runner ends each request that it starts"
        yield Code.NO_REQUESTS(why=selection.why_empty(frame) if frame.filtered or frame.warmup else empty)
    elif not requests["ok"]:
        advice = "see the errors" if data["errors"] else "give requests longer to finish"
        yield Code.NONE_OK(failed=requests["failed"], unfinished=requests["unfinished"], advice=advice)


def _behind(frame: Frame, data: Data) -> Iterator[Notice]:
    delay = numbers(frame.table, "send_delay_ms")[~marked(frame.table, Code.QUEUED_AT_ONCE)]
    if not len(delay := delay[~np.isnan(delay)]):
        return
    metrics = data["metrics"]
    allowed = max(_LATE_MS, _LATE_OF_TTFT * (metrics["ttft_ms"]["mean"] or 0))
    if (late := int((delay > allowed).sum())) > _LATE_SHARE * len(delay):
        yield Code.BEHIND_SCHEDULE(late=late, requests=some(len(delay)), allowed=allowed, worst=delay.max())


def _few(frame: Frame, data: Data) -> Iterator[Notice]:
    def count(figures: Data) -> int:
        counts = [figures["metrics"][name]["count"] for name in LATENCIES]
        return min(filter(None, counts), default=0)

    percentiles = frame.settings["percentiles"]
    most = max(map(fewest_values, percentiles))
    if 0 < (fewest := count(data)) < most:
        where = f"only {some(fewest)}"
    elif thin := [group for group in data["groups"] if 0 < count(group) < most]:
        fewest = min(map(count, thin))
        names = ["/".join(value or "-" for value in group["tags"].values()) for group in thin]
        where = f"as few as {some(fewest)} in {listed(names, _GROUPS_NAMED)}"
    else:
        return
    weak = [percentile_name(percentile) for percentile in percentiles if fewest_values(percentile) > fewest]
    yield Code.FEW_REQUESTS(percentiles=", ".join(weak), there_are=where, needed=most)


def _short(frame: Frame, data: Data) -> Iterator[Notice]:
    table = frame.table
    # Hidden reasoning uses up the allowance too.
    asked = numbers(table, "requested_osl")
    got = np.fmax(numbers(table, "osl"), numbers(table, "server_osl"))
    known = equals(table, "status", "ok") & (asked > 0) & (got >= 0)
    short = known & (got < _SHORT * asked)
    if short.any() and 2 * short.sum() >= known.sum():
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in data["finish_reasons"].items())
        yield Code.SHORT_REPLIES(
            short=short.sum(),
            requests=some(int(known.sum())),
            asked=asked[short].mean(),
            got=got[short].mean(),
            reasons=reasons and f" (finish reasons: {reasons})",
        )


def _large_chunks(frame: Frame, data: Data) -> Iterator[Notice]:
    table = frame.table
    chunks = numbers(table, "chunks")
    own = numbers(table, "client_osl")
    sent = numbers(table, "osl") - np.nan_to_num(numbers(table, "hidden_reasoning_tokens"))
    tokens = np.where(np.isnan(own), sent, own)
    # Servers hold a call back until they have parsed it.
    known = equals(table, "status", "ok") & (chunks > 0) & (tokens > 0) & ~(numbers(table, "tool_call_tokens") > 0)
    if known.any() and (each := tokens[known].sum() / chunks[known].sum()) >= _TOKENS_A_CHUNK:
        yield Code.LARGE_CHUNKS(each=each)


def _hidden(frame: Frame, data: Data) -> Iterator[Notice]:
    if total := data["metrics"]["hidden_reasoning_tokens"]["total"]:
        osl = "OSL includes them" if frame.settings["counts"] == "server" else "--counts server adds them to OSL"
        yield Code.HIDDEN_REASONING(tokens=some(total, "reasoning token"), osl=osl)


def _estimates(frame: Frame, data: Data) -> Iterator[Notice]:
    table = frame.table
    ok = equals(table, "status", "ok")
    called = numbers(table, "tool_call_tokens") > 0

    def taken_from(source: str) -> dict[str, Mask]:
        """Leave out those of which a file's own caveat speaks."""
        found = {}
        for figure, codes in _CAVEATS.items():
            if (mask := equals(table, f"{figure.lower()}_source", source) & ok).any():
                found[figure] = mask & ~(marked(table, *codes) & ~(called & (figure != "ISL")))
        return {figure: mask for figure, mask in found.items() if mask.any()}

    def each(masks: dict[str, Mask], what: str) -> str:
        return ", and ".join(f"{figure} is {what} for {some(int(mask.sum()))}" for figure, mask in masks.items())

    if estimated := taken_from("estimate"):
        timed_so = estimated.get("TPOT", np.zeros(len(table), bool))
        explained = marked(table, *GUESSES)
        reasons = {code.message: (timed_so & marked(table, code)).any() for code in GUESSES}
        reasons |= {
            "the server rewrites tool calls before it sends them": any((m & called).any() for m in estimated.values()),
            "where a first chunk cannot be counted, as without a tokenizer, it is assumed to hold one token": (
                timed_so & ~called & ~explained
            ).any(),
        }
        why = "; ".join(reason for reason, applies in reasons.items() if applies) or "the input lacks their text"
        yield Code.ESTIMATES(figures=each(estimated, "an estimate"), why=why)
    # Other tools' definitions take the server's counts by design.
    if frame.settings["counts"] == "client" and not frame.definition.rewrite and (taken := taken_from("server")):
        yield Code.SERVER_COUNTS(figures=each(taken, "the server's count"))


def _caveats(frame: Frame, data: Data) -> Iterator[Notice]:
    marks = " ".join(pc.unique(frame.table["caveats"]).drop_null().to_pylist()).split()
    for code in Code:
        if code.kind is Kind.CAVEAT and code in marks:
            rows = frame.table.select(["id", "note"]).filter(marked(frame.table, code))
            why = "; ".join(pc.unique(rows["note"].drop_null())[:_GROUPS_NAMED].to_pylist())
            yield code(requests=some(len(rows)), ids=examples(rows["id"]), why=why)


def _unended(frame: Frame, data: Data) -> Iterator[Notice]:
    """Some files show a stream that was cut short only by the finish reason that it lacks."""
    table = frame.table
    ok = equals(table, "status", "ok")
    given = present(table, "finish_reason")
    if (ok & given).any() and (ok & ~given).any():
        usual = pc.is_in(table["source"], pc.unique(table["source"].filter(ok & given))).to_numpy()
        if len(ids := table["id"].filter(ok & ~given & usual)):
            yield Code.NO_FINISH_REASON(requests=some(len(ids)), ids=examples(ids))


def _apart(frame: Frame, data: Data) -> Iterator[Notice]:
    """Groups that each have their rates need no warning, though the whole has none."""
    if lacking := [part for part in data["groups"] or [data] if part["unpooled"]]:
        why = lacking[0]["unpooled"]
        where = f"in {group_name(lacking[0]['tags'])}, " if data["groups"] else ""
        more = f" (so too in {some(len(lacking) - 1, 'more group')})" if lacking[1:] else ""
        yield Notice(why["code"], where + why["message"] + more)


def _wider_slices(frame: Frame, data: Data) -> Iterator[Notice]:
    width = timeline.asked_width(frame.settings)
    window = data["throughput"]["duration_s"]
    if width and window and window * 1e9 / width > timeline.MOST_SLICES:
        yield Code.SLICES_WIDENED(width=data["slices"][0]["duration_s"], most=timeline.MOST_SLICES)
