"""Which of a folder's files are results. Only what is plainly none is passed over: a gate would pass without it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from aggregator.readers import cursor, formats
from aggregator.readers.formats import Format, Summary, Survey
from shards.errors import BadFile

# Other programs keep these for themselves, and some hold stale copies of results.
_NOT_ENTERED = frozenset({".git", ".hg", ".svn", ".venv", ".ipynb_checkpoints", "__pycache__", "__MACOSX"})
_PICTURES = frozenset({".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".ico", ".svg", ".pdf"})
_LOGS = frozenset({".log", ".txt", ".out", ".err"})
_DATA = frozenset({".json", ".jsonl", ".ndjson", ".db", ".sqlite", ".sqlite3"})
_TABLES = frozenset({".csv", ".tsv", ".parquet", ".xlsx"})
_GUIDELLM_YAML = "benchmarks.yaml"
_BINARY = re.compile(rb"[\x00-\x06\x0e-\x1a]")
_OPENS_AN_OBJECT = re.compile(rb'[^\w{]*\{[\s\0]*"')
_MAY_BE_READ = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*[{\[]|^SQLite", re.MULTILINE)
# Settings and datasets have none of these fields.
_OF_A_RESULT = re.compile(
    r"(?i)(start|end)_?(ns|ms|s|time)|.*latenc.*|(ttft|tpot|e2e).*"
    r"|status|error|chunks|requests?|responses|results"
)
_OF_A_DATASET = re.compile(r"(?i)prompt|messages|conversations?|turns|texts?|input|question|instruction|hash_ids")


def entries(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield each file, run, broken link and folder that cannot be listed. `seen` gains the folders entered."""
    here = folder.resolve()
    seen.add(here)
    try:
        paths = sorted(folder.iterdir(), key=lambda path: (os.path.isdir(path), os.path.islink(path), path.name))
    except OSError:
        yield folder
        return
    for path in paths:
        if not os.path.isdir(path) or is_run(path):
            yield path
        elif path.name not in _NOT_ENTERED:
            target = path.resolve()
            leads_back = here.is_relative_to(target)
            if not leads_back and target not in seen:
                yield from entries(path, seen)


def is_run(path: Path) -> bool:
    return os.path.isfile(path / "run.json")


def examine(path: Path) -> Format | Summary | None:
    """Return None for what is plainly no result. Raise BadFile for what may be one, and cannot be read."""
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if path.suffix.lower() in _PICTURES or _is_our_output(path):
        return None
    if not os.path.isfile(path):
        if path.suffix.lower() in _LOGS:
            return None
        raise BadFile(_why_no_file(path))
    head = cursor.head(path)
    # A long log is not searched to its end.
    survey = formats.survey(path) if suffixes & _DATA or _MAY_BE_READ.search(head) else Survey(damaged=True)
    known = survey.known
    if isinstance(known, Format) or (known and (known.companion or not survey.damaged)):
        return known
    if path.name.startswith(".") or _is_no_result(path, suffixes, head, survey):
        return None
    return formats.unknown("it", path, known)


def _is_no_result(path: Path, suffixes: set[str], head: bytes, survey: Survey) -> bool:
    if suffixes & _TABLES or path.name == _GUIDELLM_YAML:
        return "summary" in path.name.lower() or _has_json_twin(path)
    if survey.keys and not survey.damaged:
        is_log = bool(suffixes & _LOGS) and "start_ns" not in survey.keys
        if is_log or any(map(_OF_A_RESULT.fullmatch, survey.keys)):
            return is_log
        # One object may be settings. Line upon line of them is a dataset, or may be requests.
        return suffixes.isdisjoint({".jsonl", ".ndjson"}) or any(map(_OF_A_DATASET.fullmatch, survey.keys))
    if suffixes & _DATA:
        return head.strip() == b"{}"
    if _OPENS_AN_OBJECT.match(head):
        return False
    return bool(suffixes & _LOGS) or not _BINARY.search(head)


def _has_json_twin(path: Path) -> bool:
    """Tools write one thing in several forms."""
    stem = Path(path.name.removesuffix(".gz")).stem
    return any(os.path.isfile(path.with_name(stem + suffix)) for suffix in (".json", ".json.gz", ".jsonl", ".jsonl.gz"))


def _is_our_output(path: Path) -> bool:
    """Under `tokenlane report . > report.json`, the shell has made an empty file already."""
    with suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(1))
    return False


def _why_no_file(path: Path) -> str:
    try:
        os.listdir(path)
    except NotADirectoryError:
        pass
    except OSError as error:
        if os.path.islink(path):
            return f"it is a broken link ({error.strerror})"
        return f"cannot read it: {error.strerror}"
    return "it is not a regular file; give it as an input of its own"
