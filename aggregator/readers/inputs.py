"""From the paths that a user gives to the files that hold requests."""

import hashlib
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from aggregator.model.record import Record, as_text
from aggregator.readers import base, folders, formats, records
from aggregator.readers.cursor import GZIP_ERRORS, opened
from aggregator.readers.formats import Format, Summary
from shards.errors import BadFile

log = logging.getLogger("tokenlane")


class Found(msgspec.Struct):
    name: str
    path: Path
    format: Format

    @property
    def in_place(self) -> bool:
        """Whether shards can read it where it is."""
        return self.format is formats.RECORDS and records.is_lines(self.path)

    def identity(self) -> str:
        """Name a file's writer for its content, so that a file given twice counts once."""
        digest = hashlib.sha256()
        if self.format in formats.FORMATS:
            with opened(self.path) as file, suppress(*GZIP_ERRORS):  # the reader reports those
                while block := file.read1(1 << 20):
                    digest.update(block)
        else:  # nothing is read from it, and each such file must be named
            digest.update(self.name.encode())
        return digest.hexdigest()[:32]

    def read(self) -> Iterator[Record]:
        return self.format.read(self.path)


def find(paths: Mapping[str, Path], counting: bool, runs: Collection[Path] = ()) -> list[Found]:
    """`paths` are by the names that reports give them. `counting` says whether there is a tokenizer.

    `runs` are those that the command has already, which a folder may hold.
    """
    found: list[Found] = []
    for name, path in paths.items():
        if path.is_dir():
            found += _in_folder(name, path, {run.resolve() for run in runs})
            continue
        known = formats.survey(path).known
        found.append(Found(name, path, known if isinstance(known, Format) else formats.unknown(name, path, known)))
    return _without_twins(found, counting, paths)


def _in_folder(name: str, folder: Path, given_runs: set[Path]) -> list[Found]:
    found: list[Found] = []
    summaries: list[tuple[str, Path, Summary]] = []
    faults: dict[Path, str] = {}
    runs: list[Path] = []

    def shown(path: Path) -> str:
        return as_text(str(name / path.relative_to(folder)))

    for path in folders.entries(folder, set()):
        if folders.is_run(path):
            runs.append(path)
            continue
        try:
            known = folders.examine(path)
        except BadFile as error:
            faults[path] = str(error)
            continue
        if isinstance(known, Format):
            found.append(Found(shown(path), path, known))
        elif known:
            summaries.append((shown(path), path, known))
    for run in runs:
        # It is a copy if it has nothing but these files, as when `--out` made it from them.
        writers = {writer.name for writer in run.glob("writers/[!.]*")}
        if run.resolve() not in given_runs and writers.difference(map(Found.identity, found)):
            faults[run] = "it is a run directory; give it as an input of its own"
    if not found:
        if faults:
            path, why = next(iter(faults.items()))
            raise BadFile(f"{name} has no file that can be read. {shown(path)}: {why}")
        if summaries:
            raise formats.refusal(*summaries[0])
        raise BadFile(
            f"{name} is not a run, having no run.json, and has no file of a known format. Known: {formats.KNOWN}"
        )
    for label, path, summary in summaries:
        if not summary.companion:
            log.warning("left out: %s", formats.refusal(label, path, summary))
    advice = "If it is not part of this test, move it out of the folder"
    return found + [
        Found(shown(path), path, formats.stand_in(base.unreadable(f"{why}. {advice}"))) for path, why in faults.items()
    ]


def _without_twins(found: list[Found], counting: bool, named: Mapping[str, Path]) -> list[Found]:
    """AIPerf writes each request into two files. Keep the one with text, or without a tokenizer the one with counts."""
    best, worse = (formats.AIPERF_RAW, formats.AIPERF) if counting else (formats.AIPERF, formats.AIPERF_RAW)
    kept = []
    for file in found:
        twins = (other for other in found if other.format is best and _share_a_request(file, other))
        twin = next(twins, None) if file.format is worse else None
        if not twin:
            kept.append(file)
        elif file.name in named:
            log.warning("%s has the same requests as %s, and is left out", file.name, twin.name)
    return kept


def _share_a_request(file: Found, other: Found) -> bool:
    if file.path.parent != other.path.parent:
        return False
    first = next((record.id for record in file.read() if record.id), None)
    return first is not None and any(record.id == first for record in other.read())
