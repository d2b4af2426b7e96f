"""When not to trust a report's figures. Each warning says what to do, and a healthy run raises none."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from aggregator.figures.formulas import first_of
from aggregator.figures.metrics import LATENCIES
from aggregator.figures.stats import fewest_values, percentile_name
from aggregator.figures.words import group_name, listed, share, some
from aggregator.model.codes import GUESSES, IN_DOUBT, Code, Kind, Notice
from aggregator.report import selection, timeline
from aggregator.report.integrity import examples
from aggregator.report.results import Figures, ReportData
from aggregator.report.row_set import RowSet
from aggregator.store.columns import Mask, coded, equals, marked, ordinals, present

_SHORT = 0.5  # of the length asked for, in at least half of the replies
_TOKENS_A_CHUNK = 2
# An event loop's timers are a few milliseconds late as a matter of course.
_LATE_MS = 10
_LATE_OF_TTFT = 0.05
_LATE_SHARE = 0.01
_GROUPS_NAMED = 5
_REPEATED = 0.1  # of the requests; any data set has a few twins
_FEWEST_REPEATED = 32  # tokens; a shorter prompt is mostly its template, and takes no time to read
_CAVEATS = {
    "ISL": [Code.NO_PROMPT_TEXT, Code.PROMPT_ESTIMATED, Code.PARTS_DO_NOT_FIT],
    "OSL": [Code.NO_REPLY_TEXT, Code.PARTIAL_REPLY_TEXT, Code.FEWER_TOKENS_THAN_LISTED, *IN_DOUBT],
    "TPOT": [Code.EMPTY_CHUNKS, Code.NO_FIRST_CHUNK_TEXT, Code.NO_LAST_CHUNK_TIME, Code.UNTIMED_OUTPUT, *IN_DOUBT],
}


def notices(rows: RowSet, report: ReportData) -> Iterator[Notice]:
    if rows.refused:
        yield Code.SELECTION_REFUSED(why=rows.refused)
    for rule in _RULES:
        yield from rule(rows, report)


def _nothing(rows: RowSet, report: ReportData) -> Iterator[Notice]:
    requests = report.requests
    if rows.emptied:
        groups = listed(list(map(group_name, rows.emptied)), _GROUPS_NAMED, "; ")
        yield Code.WARMUP_TOO_LONG(warmup=rows.settings["warmup"], groups=groups)
    if not requests.total:
        empty = "the input has no requests; check the path, and that the runner ends each request that it starts"
        yield Code.NO_REQUESTS(why=selection.why_empty(rows) if rows.filtered or rows.warmup else empty)
    elif not requests.ok:
        advice = "see the errors" if report.errors else "give requests longer to finish"
        yield Code.NONE_OK(failed=requests.failed, unfinished=requests.unfinished, advice=advice)


def _behind(rows: RowSet, report: ReportData) -> Iterator[Notice]:
    delay = rows["send_delay_ms"][~marked(rows.table, Code.QUEUED_AT_ONCE)]
    delay = delay[~np.isnan(delay)]
    allowed = max(_LATE_MS, _LATE_OF_TTFT * (report.metrics.ttft_ms.mean or 0))
    late = np.count_nonzero(delay > allowed)
    if late > _LATE_SHARE * len(delay):
        yield Code.BEHIND_SCHEDULE(late=late, requests=some(len(delay)), allowed=allowed, worst=delay.max())


def _few(rows: RowSet, report: ReportData) -> Iterator[Notice]:
    def count(figures: Figures) -> int:
        return min(filter(None, (figures.metrics[name].count for name in LATENCIES)), default=0)

    percentiles = rows.settings["percentiles"]
    most = max(map(fewest_values, percentiles))
    fewest = count(report)
    if 0 < fewest < most:
        where = f"only {some(fewest)}"
    elif thin := [group for group in report.groups if 0 < count(group) < most]:
        fewest = min(map(count, thin))
        names = ["/".join(value or "-" for value in group.tags.values()) for group in thin]
        where = f"as few as {some(fewest)} in {listed(names, _GROUPS_NAMED)}"
    else:
        return
    weak = [percentile_name(percentile) for percentile in percentiles if fewest_values(percentile) > fewest]
    yield Code.FEW_REQUESTS(percentiles=", ".join(weak), there_are=where, needed=most)


def _short(rows: RowSet, report: ReportData) -> Iterator[Notice]:
    # Hidden reasoning uses up the allowance too.
    asked = rows["requested_osl"]
    got = np.fmax(rows["osl"], rows["server_osl"])
    known = rows.ok & (asked > 0) & (got >= 0)
    short = known & (got < _SHORT * asked)
    if short.any() and 2 * short.sum() >= known.sum():
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in report.finish_reasons.items())
        yield Code.SHORT_REPLIES(
            short=short.sum(),
            requests=some(int(known.sum())),
            asked=asked[short].mean(),
            got=got[short].mean(),
            reasons=reasons and f" (finish reasons: {reasons})",
        )


def _large_chunks(rows: RowSet, report: ReportData) -> Iterator[Notice]:
    chunks = rows["chunks"]
    sent = rows["osl"] - np.nan_to_num(rows["hidden_reasoning_tokens"])
    tokens = first_of(rows["client_osl"], sent)
    # Servers hold a call back until they have parsed it.
    known = rows.ok & (chunks > 0) & (tokens > 0) & ~(rows["tool_call_tokens"] > 0)
    each = tokens[known].sum() / max(chunks[known].sum(), 1)
    if each >= _TOKENS_A_CHUNK:
        yield Code.LARGE_CHUNKS(each=each)


def _cache(rows: RowSet, report: ReportData) -> Iterator[Notice]:
    if report.cache_verdict not in ("warm", "missed"):
        return
    tokens = rows.cache_use().tokens
    worst = np.argsort(-tokens, kind="stable")[: np.count_nonzero(tokens > 0)]
    code = Code.WARM_CACHE if report.cache_verdict == "warm" else Code.CACHE_MISSED
    yield code(
        requests=some(len(worst)),
        ids=examples(rows.table["id"].take(worst)),
        cached=share(report.cache_hit_rate),
        reusable=share(report.reusable_rate),
    )


def _repeats(rows: RowSet, report: ReportData) -> Iterator[Notice]:
    """Each level of a sweep may be a file of its own, and still have gone to one server."""
    repeats = rows.reuse.repeats[rows.row_numbers]
    if report.unpooled and report.unpooled.is_sweep and len(report.sources) > 1:
        prompts = pc.bit_wise_xor(rows.column("prompt_hash"), rows.column("cache_scope"))
        repeats |= ordinals(coded(prompts), rows.starts) * prompts.is_valid().to_numpy() > 1
    ids = rows.table["id"].filter(repeats & rows.ok & (rows["stored_isl"] > _FEWEST_REPEATED))
    if len(ids) > _REPEATED * report.requests.ok:
        yield Code.PROMPTS_REPEAT(repeated=len(ids), requests=some(report.requests.ok), ids=examples(ids))


def _hidden(rows: RowSet, report: ReportData) -> Iterator[Notice]:
    if total := report.metrics.hidden_reasoning_tokens.total:
        osl = "OSL includes them" if report.counts == "server" else "--counts server adds them to OSL"
        yield Code.HIDDEN_REASONING(tokens=some(int(total), "reasoning token"), osl=osl)


def _taken_from(rows: RowSet, source: str) -> dict[str, Mask]:
    """Mark the ok requests whose ISL, OSL or TPOT has this source. Leave out those of which a caveat speaks."""
    called = rows["tool_call_tokens"] > 0
    found = {}
    for figure, codes in _CAVEATS.items():
        is_rewritten = called & (figure != "ISL")
        mask = equals(rows.table, f"{figure.lower()}_source", source) & rows.ok
        mask &= is_rewritten | ~marked(rows.table, *codes)
        if mask.any():
            found[figure] = mask
    return found


def _each(masks: dict[str, Mask], what: str) -> str:
    return ", and ".join(f"{figure} is {what} for {some(int(mask.sum()))}" for figure, mask in masks.items())


def _estimates(rows: RowSet, report: ReportData) -> Iterator[Notice]:
    if estimated := _taken_from(rows, "estimate"):
        called = rows["tool_call_tokens"] > 0
        of_tpot = estimated.get("TPOT", False)
        reasons = [code.message for code in GUESSES if (of_tpot & marked(rows.table, code)).any()]
        if any(called[mask].any() for mask in estimated.values()):
            reasons.append("the server rewrites tool calls before it sends them")
        if (of_tpot & ~called & ~marked(rows.table, *GUESSES)).any():
            reasons.append(
                "where a first chunk cannot be counted, as without a tokenizer, it is assumed to hold one token"
            )
        yield Code.ESTIMATES(
            figures=_each(estimated, "an estimate"), why="; ".join(reasons) or "the input lacks their text"
        )
    if report.counts == "server" or rows.definition.rewrite:
        return  # other tools' definitions take the server's counts by design
    if taken := _taken_from(rows, "server"):
        yield Code.SERVER_COUNTS(figures=_each(taken, "the server's count"))


def _caveats(rows: RowSet, report: ReportData) -> Iterator[Notice]:
    marks = " ".join(pc.unique(rows.table["caveats"]).drop_null().to_pylist()).split()
    for code in Code:
        if code.kind is Kind.CAVEAT and code in marks:
            own = rows.table.select(["id", "note"]).filter(marked(rows.table, code))
            why = "; ".join(pc.unique(own["note"].drop_null())[:_GROUPS_NAMED].to_pylist())
            yield code(requests=some(len(own)), ids=examples(own["id"]), why=why)


def _unended(rows: RowSet, report: ReportData) -> Iterator[Notice]:
    """Some files show a stream that was cut short only by the finish reason that it lacks."""
    table = rows.table
    given = present(table, "finish_reason")
    sources = coded(table["source"])
    if ids := table["id"].filter(rows.ok & ~given & np.isin(sources, sources[rows.ok & given])):
        yield Code.NO_FINISH_REASON(requests=some(len(ids)), ids=examples(ids))


def _apart(rows: RowSet, report: ReportData) -> Iterator[Notice]:
    """Groups that each have their rates need no warning, though the whole has none."""
    if lacking := [(group.tags, group.unpooled) for group in report.groups if group.unpooled]:
        (tags, why), *others = lacking
        more = f" (so too in {some(len(others), 'more group')})" if others else ""
        yield Notice(why.code, f"in {group_name(tags)}, {why.message}{more}")
    elif report.unpooled and not report.groups:
        yield Notice(report.unpooled.code, report.unpooled.message)


def _wider_slices(rows: RowSet, report: ReportData) -> Iterator[Notice]:
    width = timeline.asked_width(rows.settings)
    window = report.throughput.duration_s
    if width and window and window * 1e9 / width > timeline.MOST_SLICES:
        yield Code.SLICES_WIDENED(width=report.slices[0].duration_s, most=timeline.MOST_SLICES)


# In the order of their warnings.
_RULES = (
    _nothing,
    _behind,
    _few,
    _short,
    _large_chunks,
    _cache,
    _repeats,
    _hidden,
    _estimates,
    _caveats,
    _unended,
    _apart,
    _wider_slices,
)
