"""From the paths that a user gives to the files that hold requests."""

import hashlib
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from aggregator.model.record import Record, as_text
from aggregator.readers import formats, records
from aggregator.readers.cursor import GZIP_ERRORS, opened
from aggregator.readers.formats import Format, Summary
from shards.errors import BadFile

log = logging.getLogger("tokenlane")
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".gz", ".db")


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
        with opened(self.path) as file, suppress(*GZIP_ERRORS):  # the reader reports those
            while block := file.read1(1 << 20):
                digest.update(block)
        return digest.hexdigest()[:32]

    def read(self) -> Iterator[Record]:
        empty = True
        for record in self.format.read(self.path):
            empty = False
            yield record
        if empty:
            log.warning("%s (%s) has no measured requests; check that the test ran", self.name, self.format.name)


def find(paths: Mapping[str, Path], counting: bool) -> list[Found]:
    """`paths` are by the names that reports give them. `counting` says whether there is a tokenizer."""
    found: list[Found] = []
    for name, path in paths.items():
        if path.is_dir():
            found += _in_folder(name, path)
        elif isinstance(format := formats.recognize(path), Format):
            found.append(Found(name, path, format))
        elif formats.is_empty(path):
            found.append(Found(name, path, formats.EMPTY))
        else:
            raise formats.refusal(name, path, format)
    return _without_twins(found, counting, paths)


def _files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise BadFile(f"cannot read {error.filename}: {error.strerror}")

    for root, folders, names in os.walk(folder, onerror=refuse):
        is_run = "run.json" in names and "writers" in folders
        folders[:] = sorted(name for name in folders if not is_run and not name.startswith("."))
        paths = (Path(root, name) for name in sorted(names) if name.endswith(_SUFFIXES) and not name.startswith("."))
        yield from filter(Path.is_file, paths)


def _in_folder(name: str, folder: Path) -> list[Found]:
    found: list[Found] = []
    summaries: list[tuple[str, Path, Summary]] = []
    for path in _files(folder):
        shown = as_text(str(name / path.relative_to(folder)))
        if isinstance(format := formats.recognize(path), Format):
            found.append(Found(shown, path, format))
        elif format:
            summaries.append((shown, path, format))
    if not found and summaries:
        raise formats.refusal(*summaries[0])
    if not found:
        known = "; ".join(format.name for format in formats.FORMATS)
        raise BadFile(f"{name} is not a run, having no run.json, and has no file of a known format. Known: {known}")
    for shown, path, summary in summaries:
        if not summary.companion:
            log.warning("left out: %s", formats.refusal(shown, path, summary))
    return found


def _without_twins(found: list[Found], counting: bool, named: Mapping[str, Path]) -> list[Found]:
    """AIPerf writes each request into two files. Keep the one with text, or without a tokenizer the one with counts."""
    best, worse = (formats.AIPERF_RAW, formats.AIPERF) if counting else (formats.AIPERF, formats.AIPERF_RAW)
    kept = []
    for file in found:
        others = [other for other in found if other.format is best and other.path.parent == file.path.parent]
        if file.format is worse and (twin := next((other for other in others if _shares_a_request(file, other)), None)):
            if file.name in named:
                log.warning("%s has the same requests as %s, and is left out", file.name, twin.name)
        else:
            kept.append(file)
    return kept


def _shares_a_request(file: Found, other: Found) -> bool:
    first = next((record.id for record in file.format.read(file.path) if record.id), None)
    return first is not None and any(record.id == first for record in other.format.read(other.path))
