"""A file in a folder is read, or named in an incomplete report. Only what is plainly no result is passed over."""

import gzip
import json

import pytest
import zstandard

from tests.support import codes, record, report, write_lines
from tokenlane import open_run

BAD = "".join(json.dumps(record(f"b{n}", 60_000 + n, status=503)) + "\n" for n in range(20)).encode()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "results").mkdir()
    write_lines(tmp_path / "results/c1.jsonl", [record(f"a{n}", n) for n in range(20)])
    return tmp_path / "results"


def reported(folder, tiny):
    return open_run(folder, tokenizer=tiny, shards=0).report().to_dict()


@pytest.mark.parametrize("name", ["c2.JSONL", "c2", "c2.txt", "c2.jsonl.1", "c2.JSON.GZ", ".c2.jsonl", ".old/c2.log"])
def test_a_result_is_read_whatever_its_name(folder, tiny, name):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(gzip.compress(BAD) if name.endswith("GZ") else BAD)
    data = reported(folder, tiny)
    assert data["complete"] and data["requests"]["failed"] == 20


def test_a_linked_folder_is_read_once(folder, tiny, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/c2.jsonl").write_bytes(BAD)
    for name, target in (("link", "elsewhere"), ("again", "elsewhere"), ("up", ".")):
        (folder / name).symlink_to(tmp_path / target)
    assert reported(folder, tiny)["requests"]["total"] == 40


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("c2.jsonl", BAD.decode().encode("utf-16"), "UTF-16"),
        ("c2.jsonl.zst", zstandard.compress(BAD), "not with gzip"),
        ("c2.jsonl", BAD[:20], ""),
        ("c2.jsonl", b"", "no requests"),
        ("c2.csv", b"id,ttft\n1,5\n", ""),
        ("c2.jsonl", b'{"id": "a", "took": 5}\n{"id": "b", "took": 6}\n', ""),
        ("c2.jsonl", None, "broken link"),
    ],
    ids=["UTF-16", "zstd", "cut", "empty", "a table", "unknown lines", "a broken link"],
)
def test_a_file_that_cannot_be_read_is_named_and_the_gate_does_not_pass(folder, tiny, name, content, cause):
    if content is None:
        (folder / name).symlink_to("gone")
    else:
        (folder / name).write_bytes(content)
    data = report(folder, "-t", tiny, "--require", "error_rate<1%", status=3)
    assert data["requests"]["ok"] == 20
    assert any(name in warning["message"] and cause in warning["message"] for warning in data["warnings"])


def test_what_is_plainly_no_result_is_passed_over(folder, tiny):
    others = {
        "plot.PNG": b"\x89PNG\r\n\x1a\n\0",
        "server.log": b"INFO started\n",
        "README.md": b"# Notes\n",
        "config.json": b'{"model": "m", "users": 4}',
        "dataset.jsonl": b'{"prompt": "Hi", "max_tokens": 4}\n',
        "summary.csv": b"mean\n1\n",
        ".DS_Store": b"\0\0\0\1Bud1",
    }
    for name, content in others.items():
        (folder / name).write_bytes(content)
    (folder / "report.json").write_text(json.dumps(report(folder, "-t", tiny, "--out", folder / "run")))
    assert codes(reported(folder, tiny)) == ["few_requests"]
