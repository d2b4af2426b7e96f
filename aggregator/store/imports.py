"""Add a file's records, or another run's writer, to a run."""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from aggregator.model.options import AboutOptions
from aggregator.model.record import Record
from aggregator.model.wire import with_fold
from aggregator.store import credentials, journal, record_bytes, roster
from aggregator.store.appender import Appender
from aggregator.store.capture import body_json, remove_credentials
from aggregator.store.ledger import Part
from aggregator.store.roster import Origin
from aggregator.store.union import Member
from shards.errors import BadRun


@contextmanager
def _writer(run: Path, name: str, origin: Origin, durable: bool) -> Iterator[Appender]:
    """The writer appears whole or not at all."""
    appender = Appender(run / "writers", origin, False)
    scratch = appender.folder
    try:
        try:
            yield appender
        finally:
            appender.close(durable)
        appender.publish(name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def in_place(run: Path, name: str, origin: Origin) -> None:
    with _writer(run, name, origin, False) as appender:
        appender.written = sum(unit.count for unit in origin.units)


def copy_records(run: Path, name: str, origin: Origin, records: Iterable[Record], durable: bool) -> None:
    with _writer(run, name, origin, durable) as appender:
        batch = journal.Batch()
        for record in map(with_fold, records):
            known: list[str] = []
            if isinstance(record.request, dict | bytes):
                record.request, known = credentials.from_body(body_json(record.request))
            remove_credentials(record, known)
            batch.add(*record_bytes.encode(record))
            if batch.full:
                appender.append(batch)
                batch = journal.Batch()
        if batch.records:
            appender.append(batch)


def copy_writer(target: Part, member: Member, options: AboutOptions) -> None:
    """Its rows come too, unless they lack counts that the target's have."""
    writer = member.writer
    stored = member.part.manifest
    lacking = sorted(set(target.manifest.definitions).difference(stored.definitions))
    if lacking and not stored.keep_text:
        raise BadRun(f"{member.source} has no text left to count under {lacking[0]}; leave out that definition")
    if writer.fault:
        raise BadRun(f"{member.source} cannot be copied, since a writer's {writer.fault}; leave out --out")
    if writer.state == "open":
        raise BadRun(f"{member.source} is still being written, so it cannot be copied; leave out --out for now")
    if member.account.rows.folder.exists() and not lacking:
        with member.account.rows.held():
            shutil.copytree(member.account.rows.folder, target.rows / writer.name, dirs_exist_ok=True)
    scratch = target.run / "writers" / f".{uuid.uuid4().hex}.tmp"
    try:
        shutil.copytree(writer.folder, scratch)
        origin = msgspec.structs.replace(writer.origin, source=member.source, about=writer.origin.about.under(options))
        roster.describe(scratch, origin)
        scratch.rename(scratch.with_name(writer.name))
        roster.enrol(scratch.with_name(writer.name), origin)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
