"""Row files: each row once, however they were written and joined."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq

from aggregator.store import rows
from aggregator.store.rows import RowFiles, gaps
from tests.aggregator.runs import backlog, facts
from tokenlane import open_run


def put(files, first, stop):
    files.put(first, stop, pa.table({"seq": range(first, stop)}), sync=False)


def numbers(files, spans):
    return [seq for table in files.tables(spans, ["seq"]) for seq in table["seq"].to_pylist()]


def members(spans):
    return [number for span in spans for number in range(*span)]


def test_gaps_are_a_difference_of_sets():
    rng = random.Random(0)
    for _ in range(500):
        spans, seen = (
            [span for span in pairwise(cuts) if rng.random() < 0.6]
            for cuts in (sorted(rng.sample(range(30), 9)) for _ in range(2))
        )
        assert members(gaps(spans, seen)) == sorted(set(members(spans)) - set(members(seen)))


def test_units_counted_in_any_order_and_again_are_read_once_while_files_are_joined(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_SMALL_FILES", 4)
    units = [(first, first + 3) for first in range(0, 180, 3)]

    def work(seed):
        files = RowFiles(tmp_path)
        for unit in random.Random(seed).sample(units, len(units)):
            put(files, *unit)
            spans = files.spans()
            files.compact()
            assert numbers(files, gaps(spans, [])) == members(spans)
            assert numbers(files, [unit]) == members([unit])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
    files = RowFiles(tmp_path)
    for _ in range(4):
        files.spans()
        files.compact()
    assert numbers(files, files.spans()) == list(range(180)) and len(list(tmp_path.glob("*.parquet"))) < 4


def test_a_drain_leaves_few_files(tiny, tmp_path):
    open_run(backlog(tiny, tmp_path, range(150), unit=1)).report()
    assert len(list(tmp_path.rglob("*.parquet"))) < 32 and len(facts(tmp_path)) == 150


def test_columns_that_a_file_lacks_are_null_and_those_of_a_later_release_are_kept(tiny, tmp_path, monkeypatch):
    before = open_run(backlog(tiny, tmp_path, range(30)), shards=1).report().to_dict()
    first, second, *_ = paths = sorted(tmp_path.rglob("*.parquet"))
    older, newer = (pq.ParquetFile(path).read() for path in (first, second))
    pq.write_table(older.drop_columns(["cached_tokens", "first_chunk_tokens"]), first)
    pq.write_table(newer.append_column("later", pa.repeat(1, len(newer))), second)
    for joined in (len(paths) + 1, len(paths)):
        monkeypatch.setattr(rows, "_SMALL_FILES", joined)
        run = open_run(tmp_path)
        assert run.report().to_dict()["metrics"] == before["metrics"]
        assert run.get("r0").first_chunk_tokens is None and run.get("r29").first_chunk_tokens
        assert run.query("select count(first_chunk_tokens) n from requests") == [{"n": 30 - len(older)}]
    (path,) = tmp_path.rglob("*.parquet")
    assert "later" in pq.read_schema(path).names


def test_files_that_overlap_give_each_row_once(tiny, tmp_path):
    before = open_run(backlog(tiny, tmp_path, range(30))).report().to_dict(), facts(tmp_path)
    paths = sorted(tmp_path.rglob("*.parquet"))
    table = pa.concat_tables(pq.ParquetFile(path).read() for path in paths)
    RowFiles(paths[0].parent).put(5, 25, table.slice(5, 20), False)
    assert (facts(tmp_path), open_run(tmp_path).report().to_dict()) == before[::-1]
