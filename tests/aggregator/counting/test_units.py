import random

import pytest

from aggregator.readers import records
from tests.support import chat, record, tokenlane, write_lines
from tokenlane import Aggregator


def lines_of(path, workers=2):
    with path.open("rb") as file:
        return [
            [bytes(line) for line in records.split(file.fileno(), unit)]
            for unit in records.units(path, "", workers, False)
        ]


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_units_and_windows_give_back_every_line(tmp_path, end):
    rng, path = random.Random(1), tmp_path / "lines"
    sizes = [0, 1, 100, (1 << 18) - 1, 1 << 18, 700_000]
    path.write_bytes(b"\n".join(b"x" * size for size in [*rng.choices(sizes, k=60), 5]) + end)
    units = lines_of(path)
    assert len(units) > 2
    assert [line for unit in units for line in unit] == path.read_bytes().splitlines(keepends=True)


def test_a_line_past_the_limit_is_not_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_BYTES", 1 << 20)
    (path := tmp_path / "lines").write_bytes(b"a\n" + b"x" * (5 << 20) + b"\nb\n")
    assert [list(map(len, unit)) for unit in lines_of(path)] == [[2, (1 << 20) + 1], [2]]


@pytest.mark.parametrize("shards", [0, 1])
def test_the_command_tells_of_cache_hits(tmp_path, tiny, shards):
    path = write_lines(tmp_path / "in", [record(n, request=chat(" one two" * 10_000 + str(n))) for n in range(10)])
    assert "prefix cache: 87%" in tokenlane("report", path, "-t", tiny, "--shards", shards).stderr
    assert "prefix cache" not in tokenlane("report", path, "-t", tiny, "--shards", shards, "--no-cache").stderr


def test_the_snapshot_has_the_hit_rate(tiny):
    with Aggregator(tiny) as aggregator:
        assert aggregator.snapshot()["cache_hit_rate"] is None
        for number in range(10):
            aggregator.request(chat(" one two" * 10_000 + str(number))).finish()
    assert aggregator.snapshot()["cache_hit_rate"] > 0.8
