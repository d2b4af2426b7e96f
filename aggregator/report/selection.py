"""Which requests a report is about: `--where`, and then the warm-up cut."""

import re
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.figures.separation import DERIVED_TAGS
from aggregator.figures.words import listed
from aggregator.model.options import Chosen, Settings, warmup, with_defaults
from aggregator.report import conversations, separate
from aggregator.report.row_set import SOURCE_TAG, RowSet, natural, read
from aggregator.store import derived
from aggregator.store.columns import Mask, among, equals
from aggregator.store.table import AS_READ
from aggregator.store.union import Member
from shards.errors import BadOption, SetupError

_PAIR = re.compile(r"""\s*([^=!<>]+?)\s*(==?|!=)\s*(?:'([^']*)'|"([^"]*)"|(.*?))\s*""", re.S)
_COMPOUND = re.compile(r"\s(and|or)\s", re.I)
_WORD = re.compile(r"[\w.-]+")
_VALUE = re.compile(r"[\w./:-]+")  # such as a model's name
_LISTED = 20
_OFTEN_TAGS = ("model",)  # columns that give way to a tag of their name


def conditions(settings: Settings) -> Sequence[str]:
    return (settings["where"],) if isinstance(settings["where"], str) else settings["where"]


def check(settings: Settings) -> None:
    warmup(settings)
    for condition in conditions(settings):
        if not _PAIR.fullmatch(condition):
            import duckdb

            try:
                duckdb.SQLExpression(condition)
            except duckdb.Error:
                raise BadOption(
                    f'--where {condition!r} is neither TAG=VALUE nor one SQL condition, like "isl > 1000"'
                ) from None


def select(members: list[Member], settings: Settings) -> RowSet:
    """Choose on a few columns and then read the rest, so that a large table is never in memory twice."""
    warms_up = any(warmup(settings))
    cuts = settings["where"] or warms_up
    rows = read(members, settings, ["n", "source", "status", "start_ns", "end_ns", "e2e_ms"] if cuts else None)
    everything = len(rows.table)
    separate.survey(rows)
    conversations.survey(rows)
    _refuse_source_tag(rows, settings["by"])
    for condition in conditions(settings):
        separate.derive(rows, _derived_tags(condition))
        rows = rows.take(_matches(rows, condition))
    separate.derive(rows, settings["by"])
    matching = len(rows.table)
    rows.places(settings["by"])  # refuses a tag that is unknown, or makes too many groups
    if warms_up:
        rows = _warmed(rows)
    rows.filtered = everything - matching
    rows.warmup = matching - len(rows.table)
    return rows.again(settings) if cuts else rows


def after_warmup(members: list[Member], options: Chosen) -> pa.Table | None:
    """Return the `writer` and `seq` of the requests that are left by a warm-up, which is the only option."""
    return select(members, with_defaults(options)).identities() if options.get("warmup") else None


def _refuse_source_tag(rows: RowSet, names: Iterable[str]) -> None:
    if "source" in rows.known_tags.intersection(names):
        raise BadOption(
            f"source is both a tag of these requests and the name of their input. For the tag, write {SOURCE_TAG}; "
            "for the input, --where \"requests.source in ('NAME')\""
        )


def _pair(condition: str) -> tuple[str, str, str] | None:
    """Split NAME=VALUE or NAME!=VALUE."""
    match = _PAIR.fullmatch(condition)
    return (match[1], match[2], match[3] or match[4] or match[5] or "") if match else None


def _derived_tags(condition: str) -> list[str]:
    return [name for name in DERIVED_TAGS if name in re.findall(r"\w+", condition)]


def _matches(rows: RowSet, condition: str) -> Mask:
    pair = _pair(condition)
    if not pair:
        return _by_sql(rows, condition)
    name, sign, value = pair
    tags = rows.tag_names()
    _refuse_source_tag(rows, [name])
    if name in derived.NAMES and name not in tags:
        return _by_sql(rows, f"{name} {sign} '{value}'" if name == "reuses" else condition)
    if name == "source" or name.lower() not in AS_READ.names or (name in tags and name in _OFTEN_TAGS):
        if name in tags or _WORD.fullmatch(name):
            same = equals(pa.table({name: rows.tag(name)}), name, value)
            if same.any() or not _COMPOUND.search(value):
                return ~same if sign == "!=" else same
    elif name in tags and not _COMPOUND.search(value):
        raise BadOption(
            f"--where {condition!r} is ambiguous, since {name} is a tag and a column; "
            f"write \"tags['{name}'] {sign} '{value}'\" or \"({condition})\""
        )
    elif AS_READ.field(name.lower()).type == pa.string() and _VALUE.fullmatch(value) and value not in AS_READ.names:
        condition = f"{name} {sign} '{value}'"
    return _by_sql(rows, condition)


def _by_sql(rows: RowSet, condition: str) -> Mask:
    """The condition sees the `requests` table as a query does, and each tag that it names as a column."""
    from aggregator.store import sql

    tags = rows.tag_names()
    for name in _derived_tags(condition):
        if name not in rows.known_tags:
            raise BadOption(f"--where {condition!r}: SQL cannot see {name}; give it alone, like {name}=2")
    words = set(re.findall(r"(?<![\w.])\w+", re.sub(r"'[^']*'", "", condition)))
    _refuse_source_tag(rows, map(str.lower, words))
    # SQL ignores a name's case.
    for word in words:
        alike = sorted(tag for tag in rows.known_tags if tag.lower() == word.lower())
        is_either_tag = len(alike) > 1 and len(words.intersection(alike)) != 1
        is_tag_or_column = word in alike and word not in AS_READ.names and word.lower() in AS_READ.names
        if is_either_tag or is_tag_or_column:
            raise BadOption(
                f"--where {condition!r}: SQL ignores case, so {word} is ambiguous; write tags['{alike[0]}']"
            )
    named = [word for word in tags & words if word.lower() not in AS_READ.names or word in _OFTEN_TAGS]
    # Tags come first, so that one keeps its name though a derived column has it too.
    added = "".join(f"tags['{word}'] as \"{word}\", " for word in named)
    query = f"select writer, seq from (select {added}* from requests) requests where ({condition}\n)"
    try:
        with sql.query(rows.members, query, derive=any(word.lower() in derived.NAMES for word in words)) as reader:
            found = reader.read_all()
    except SetupError as error:
        known = f"; known tags: {', '.join(sorted(tags))}; known columns: {', '.join([*AS_READ.names, *derived.NAMES])}"
        hint = known if isinstance(error, sql.UnknownName) else ""
        raise BadOption(f"--where {condition!r}: {error}{hint}") from None
    return among(rows.identities(), found)


def _warmed(rows: RowSet) -> RowSet:
    """Cut the warm-up. Each group, and each separate test in it, warms up by itself, as each has its own window."""
    requests, time = warmup(rows.settings)
    starts = rows.starts
    ends = rows.ends
    if time and rows.table and not rows.placed.any():
        raise BadOption("a warm-up time needs start times, and the input has none; give a number of requests")
    tests = separate.each(rows, rows.settings["by"])
    cut = np.zeros_like(rows.placed)
    for at in tests:
        cut[at[starts[at].argsort(kind="stable")[:requests]]] = True
        at = at[rows.placed[at]]
        if time and len(at):
            cut[at] = starts[at] - starts[at].min() < time
    kept = rows.take(~cut)
    early = np.zeros_like(cut)
    for at in tests if separate.unpooled(kept) else [np.arange(len(cut))]:
        at = at[rows.placed[at]]
        opens = starts[at[~cut[at]]]
        if len(opens):
            early[at] = cut[at] & (ends[at] > opens.min())
    emptied = []
    if kept.table and any(cut[at].all() for at in tests):
        by = rows.settings["by"] or separate.levels(rows)
        emptied = [dict(zip(by, values, strict=True)) for values, at in rows.places(by).items() if cut[at].all()]
    return msgspec.structs.replace(kept, emptied=emptied, early_table=rows.table.filter(early))


def why_empty(rows: RowSet) -> str:
    if rows.warmup:
        return f"the warm-up cut, {rows.settings['warmup']}, leaves no request; shorten it"
    values = {name: pc.unique(column).drop_null().to_pylist() for name, column in rows.looked_up.items()}
    values["source"] = {member.source for member in rows.members}
    for name, sign, value in filter(None, map(_pair, conditions(rows.settings))):
        if name in values and value not in values[name] and sign != "!=" and not _COMPOUND.search(value):
            return f"no request has {name}={value}; known values: {listed(sorted(values[name], key=natural), _LISTED)}"
    return f"no request meets --where {' and '.join(conditions(rows.settings))}; loosen it"
