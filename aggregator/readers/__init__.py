"""Readers turn a file into records. They know nothing of counts or reports."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from aggregator.readers import records
from aggregator.record import Record
from shards.errors import SetupError


class Found(msgspec.Struct):
    """What an input that is not a run turns out to be."""

    path: Path
    read: Callable[[], Iterator[Record]]
    in_place: bool = False  # plain request records, which shards can read where they are


def find(path: Path) -> Found:
    if path.is_dir():
        raise SetupError(f"{path} is a folder but not a run: it has no run.json; give a file in it")

    def read() -> Iterator[Record]:
        with path.open("rb") as file:
            yield from records.read(file)

    return Found(path, read, in_place=True)
