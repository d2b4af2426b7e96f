"""The kernel's tables, as they are kept on disk."""

import json
import sys

import pytest

from shards.engines.native import compiler
from tests.processes import output
from tests.shards.folders import original, variant
from tokenlane import TokenCounter


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLANE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_cached_tables_need_no_reference_and_are_mapped(tiny, cache, monkeypatch):
    digest = TokenCounter(tiny).digest
    code = (
        "import sys, tokenlane; it = tokenlane.TokenCounter(sys.argv[1]); "
        "print(it.count(['Hi a', 'Hi\\ud800']), it.digest, {'tokenizers', 'fastokens', 'numpy'} & set(sys.modules), "
        "'/tables-' in open('/proc/self/maps').read())"
    )
    # Loading alone must store them all. A fresh process does it, since this one may remember some.
    output(sys.executable, "-c", "import sys, tokenlane; tokenlane.TokenCounter(sys.argv[1])", tiny)
    assert output(sys.executable, "-c", code, tiny) == f"[2, 4] {digest} set() True\n"


def test_a_changed_tokenizer_gets_its_own_tables(tmp_path, cache):
    folder = variant(tmp_path / "model")
    before = TokenCounter(folder).count(["Hello"])
    (folder / "tokenizer.json").write_text(json.dumps(original() | {"model": original()["model"] | {"merges": []}}))
    assert (before, TokenCounter(folder).count(["Hello"])) == ([1], [5])


@pytest.mark.parametrize("harm", ["flip", "cut", "empty", "swap", "unwritable"])
def test_a_bad_cache_costs_no_count(tiny, cache, harm):
    first, files = TokenCounter(tiny), sorted(cache.iterdir())
    contents = [path.read_bytes() for path in files]
    for place, (path, data) in enumerate(zip(files, contents, strict=True)):
        flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
        path.unlink()  # the first counter has it mapped
        if harm == "unwritable":
            path.mkdir()
        else:
            path.write_bytes({"flip": flipped, "cut": data[:-8], "empty": b"", "swap": contents[place - 1]}[harm])
    second = TokenCounter(tiny)
    assert (second.backend, second.digest, second.count(["Hi a"])) == ("native", first.digest, [2])
    assert harm == "unwritable" or [path.read_bytes() for path in files] == contents


def test_tables_that_fail_a_probe_are_not_kept(tiny, cache, monkeypatch):
    monkeypatch.setattr(compiler, "_trie", lambda *_: [])
    assert TokenCounter(tiny).backend == "fastokens" and not list(cache.glob("tables-*"))
