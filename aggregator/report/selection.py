"""Which requests a report is about: `--where`, and then the warm-up cut."""

import re
from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.figures.separation import DERIVED_TAGS
from aggregator.figures.words import listed
from aggregator.model.options import Settings, warmup
from aggregator.report import conversations, separate
from aggregator.report.frame import SOURCE_TAG, Frame, natural, read, with_chunks
from aggregator.store import derived
from aggregator.store.columns import Ints, Mask, equals, timed, whole
from aggregator.store.table import AS_READ
from aggregator.store.union import Member
from shards.errors import BadOption, SetupError

_PAIR = re.compile(r"""\s*([^=!<>]+?)\s*(==?|!=)\s*(?:'([^']*)'|"([^"]*)"|(.*?))\s*""", re.S)
_COMPOUND = re.compile(r"\s(and|or)\s", re.I)
_WORD = re.compile(r"[\w.-]+")
_LISTED = 20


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


def select(members: list[Member], settings: Settings) -> Frame:
    """Choose on a few columns and then read the rest, so that a large table is never in memory twice."""
    warms_up = any(warmup(settings))
    cuts = settings["where"] or warms_up
    frame = read(members, settings, ["n", "source", "status", "start_ns", "end_ns", "e2e_ms"] if cuts else None)
    everything = len(frame.table)
    separate.survey(frame)
    conversations.survey(frame)
    if "source" in (*settings["by"], *(pair[0] for pair in map(_pair, conditions(settings)) if pair)):
        _refuse_source_tag(frame)
    for condition in conditions(settings):
        separate.derive(frame, _derived_tags(condition))
        frame = frame.take(_matches(frame, condition))
    separate.derive(frame, settings["by"])
    matching = len(frame.table)
    groups = frame.places(settings["by"])
    if warms_up:
        frame = _warmed(frame, [at for _, at in groups] or [np.arange(matching)])
    frame.filtered = everything - matching
    frame.warmup = matching - len(frame.table)
    frame = frame.again(settings) if cuts else frame
    frame.early = frame.early and with_chunks(frame.early)
    return frame


def after_warmup(members: list[Member], settings: Settings) -> dict[str, Ints] | None:
    """Return the `seq` of each writer's requests that a report with this warm-up is about."""
    if not settings["warmup"]:
        return None
    frame = select(members, settings | {"where": ()})
    names = ("writer", "seq")
    rows = pa.table([pa.chunked_array(frame.stored(name)) for name in names], names).take(frame.table["n"])
    found = rows.group_by("writer").aggregate([("seq", "list")])
    return {it.as_py(): seqs.values.to_numpy() for it, seqs in zip(found["writer"], found["seq_list"], strict=True)}


def _refuse_source_tag(frame: Frame) -> None:
    if "source" in frame.tag_names() & frame.known_tags:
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


def _matches(frame: Frame, condition: str) -> Mask:
    tags = frame.tag_names()
    if not (pair := _pair(condition)):
        return _by_sql(frame, condition, tags)
    name, sign, value = pair
    if name in derived.NAMES and name not in tags:
        return _by_sql(frame, condition, tags)
    if name == "source" or name.lower() not in AS_READ.names:
        if name in tags or _WORD.fullmatch(name):
            same = equals(pa.table({name: frame.tag(name)}), name, value)
            if same.any() or not _COMPOUND.search(value):
                return ~same if sign == "!=" else same
    elif name in tags and not _COMPOUND.search(value):
        raise BadOption(
            f"--where {condition!r} is ambiguous, since {name} is a tag and a column; "
            f"write \"tags['{name}'] {sign} '{value}'\" or \"({condition})\""
        )
    elif AS_READ.field(name.lower()).type == pa.string() and _WORD.fullmatch(value) and value not in AS_READ.names:
        condition = f"{name} {sign} '{value}'"
    return _by_sql(frame, condition, tags)


def _by_sql(frame: Frame, condition: str, tags: set[str]) -> Mask:
    """The condition sees the `requests` table as a query does, and each tag that it names as a column."""
    from aggregator.store import sql

    for name in _derived_tags(condition):
        if name not in frame.known_tags:
            raise BadOption(f"--where {condition!r}: SQL cannot see {name}; give it alone, like {name}=2")
    words = set(re.findall(r"(?<![\w.])\w+", re.sub(r"'[^']*'", "", condition)))
    if "source" in map(str.lower, words):
        _refuse_source_tag(frame)
    # SQL ignores a name's case.
    for word in words:
        alike = sorted(tag for tag in frame.known_tags if tag.lower() == word.lower())
        if (len(alike) > 1 and len(words.intersection(alike)) != 1) or (
            word in alike and word != word.lower() in AS_READ.names
        ):
            raise BadOption(
                f"--where {condition!r}: SQL ignores case, so {word} is ambiguous; write tags['{alike[0]}']"
            )
    named = [word for word in tags & words if word.lower() not in AS_READ.names]
    # Tags come first, so that one keeps its name though a derived column has it too.
    added = "".join(f"tags['{word}'] as \"{word}\", " for word in named)
    query = f"select writer, list(seq) from (select {added}* from requests) requests where ({condition}\n) group by 1"
    try:
        with sql.query(frame.members, query, derive=any(word.lower() in derived.NAMES for word in words)) as reader:
            found = reader.read_all()
    except SetupError as error:
        known = f"; known tags: {', '.join(sorted(tags))}; known columns: {', '.join([*AS_READ.names, *derived.NAMES])}"
        raise BadOption(f"--where {condition!r}: {error}{known * isinstance(error, sql.UnknownName)}") from None
    chosen = {writer.as_py(): numbers.values.to_numpy() for writer, numbers in zip(*found.columns, strict=True)}
    masks = [np.zeros(0, bool)]
    for member in frame.members:
        stored = [np.zeros(0, int), *(whole(table, "seq") for table in member.tables(["seq"]))]
        masks.append(np.isin(np.concatenate(stored), chosen.get(member.account.writer.name, [])))
    mask: Mask = np.concatenate(masks)[whole(frame.table, "n")]
    return mask


def _warmed(frame: Frame, groups: list[Ints]) -> Frame:
    """Cut the warm-up. Each group, and each separate test in it, warms up by itself, as each has its own window."""
    tests = separate.each(frame, groups)
    cut = _warming(frame, tests)
    placed = timed(frame.table)
    starts = whole(frame.table, "start_ns")
    ends = whole(frame.table, "end_ns")
    kept = frame.take(~cut)
    early = np.zeros(len(cut), bool)
    for at in tests if len(tests) == 1 or separate.unpooled(kept) else [np.arange(len(cut))]:
        at = at[placed[at]]
        if len(opens := starts[at[~cut[at]]]):
            early[at] = cut[at] & (ends[at] > opens.min())
    emptied = []
    if not cut.all() and any(cut[at].all() for at in tests):
        emptied = [tags for tags, at in frame.places(frame.settings["by"] or separate.levels(frame)) if cut[at].all()]
    return msgspec.structs.replace(kept, emptied=emptied, early=frame.take(early) if early.any() else None)


def _warming(frame: Frame, groups: list[Ints]) -> Mask:
    requests, time = warmup(frame.settings)
    starts = whole(frame.table, "start_ns")
    placed = timed(frame.table)
    if time and len(placed) and not placed.any():
        raise BadOption("a warm-up time needs start times, and the input has none; give a number of requests")
    cut = np.zeros(len(starts), bool)
    for at in groups:
        cut[at[starts[at].argsort(kind="stable")[:requests]]] = True
        if time and len(at := at[placed[at]]):
            cut[at] = starts[at] - starts[at].min() < time
    return cut


def why_empty(frame: Frame) -> str:
    if frame.warmup:
        return f"the warm-up cut, {frame.settings['warmup']}, leaves no request; shorten it"
    values = {name: pc.unique(column).drop_null().to_pylist() for name, column in frame.looked_up.items()}
    values["source"] = {member.source for member in frame.members}
    for name, sign, value in filter(None, map(_pair, conditions(frame.settings))):
        if name in values and value not in values[name] and sign != "!=" and not _COMPOUND.search(value):
            return f"no request has {name}={value}; known values: {listed(sorted(values[name], key=natural), _LISTED)}"
    return f"no request meets --where {' and '.join(conditions(frame.settings))}; loosen it"
