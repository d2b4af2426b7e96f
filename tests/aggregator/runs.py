"""Record seeded requests, and read back what was counted."""

import json
import os
import random
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import zstandard

from tests.support import MS, chat, frame, tokenlane
from tokenlane import Aggregator, open_run

WORDS = ["Hi", " one", " two", " three", " world", " é", "日本", "\n", " 12", "<|im_end|>"]
FACTS = "id, status, isl, osl, ttft_ms, tpot_ms, e2e_ms, finish_reason, error, problem, tags, chunk_ns, chunk_bytes"

_SABOTAGE = """
import os, resource, signal, time
from shards.counter import TokenCounter

count = TokenCounter.count
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

def sabotaged(self, inputs):
    text = repr(inputs)
    if "CRASH" in text:
        os.kill(os.getpid(), signal.SIGSEGV)
    if "WAIT" in text:
        open(os.path.join({folder!r}, "waiting", str(os.getpid())), "w").close()
        while not os.path.exists(os.path.join({folder!r}, "go")):
            time.sleep(0.01)
    if "SLOW" in text:
        time.sleep(0.05)
    return count(self, inputs)

TokenCounter.count = sabotaged
"""


def send(agg, number, text=""):
    """Record a request that depends on its number alone."""
    rng, start = random.Random(number), number * MS
    prompt = text + "".join(rng.choices(WORDS, k=rng.randrange(1, 40)))
    request = agg.request(chat(prompt), id=f"r{number}", tags={"even": number % 2 == 0}, t_ns=start)
    for at, word in enumerate(rng.choices(WORDS, k=rng.randrange(1, 9))):
        request.feed(frame(content=word), t_ns=start + (20 + 3 * at) * MS)
    if number % 11 == 10:
        request.fail("refused", t_ns=start + 60 * MS)
    elif number % 17 == 16:
        request.cancel(t_ns=start + 60 * MS)
    else:
        request.finish(finish_reason="stop", t_ns=start + 60 * MS)


def send_units(agg, numbers, unit=10, texts=None):
    """End a unit after every `unit` requests."""
    for at, number in enumerate(numbers, 1):
        send(agg, number, (texts or {}).get(number, ""))
        if at % unit == 0:
            agg._recorder.flush()


def backlog(tokenizer, run, numbers, unit=10, texts=None, **options):
    """Leave a closed run in which nothing is counted."""
    with Aggregator(tokenizer, run, live="off", drain_on_exit=False, **options) as agg:
        send_units(agg, numbers, unit, texts)
    return run


def facts(*runs):
    return open_run(*runs).query(f"select {FACTS} from requests order by start_ns, id")


def undisturbed(tokenizer, numbers, texts=None):
    """Return the rows and the report of these requests, from one writer and one drain."""
    with Aggregator(tokenizer, live="off", shards=0) as agg:
        send_units(agg, numbers, 1000, texts)
    return facts(agg.run_dir), agg.drain().to_dict()


def drain(run, *arguments, status=0, **keywords):
    return json.loads(tokenlane("drain", run, "--json", *arguments, status=status, **keywords).stdout)


def adds_up(data):
    requests = data["requests"]
    return (
        requests["total"] == requests["ok"] + requests["failed"] + requests["unfinished"]
        and (data["metrics"]["osl"]["count"] or 0) == requests["ok"] - requests["uncounted"]
    )


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stored(run):
    """Yield what each file of a run holds, and all that its compressed parts do."""
    for path in filter(Path.is_file, run.rglob("*")):
        yield (data := path.read_bytes())
        if path.suffix == ".parquet":
            yield str(pq.read_table(path).to_pylist()).encode()
        for frame_start in re.finditer(re.escape(zstandard.FRAME_HEADER), data):
            with suppress(zstandard.ZstdError):
                yield zstandard.ZstdDecompressor().decompressobj().decompress(data[frame_start.start() :])


def mounted(mount, folder, *command):
    """Return a command that runs `command` after `mount`, which has the folder as $0 and which nobody else sees."""
    wrapped = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec", f'{mount}; exec "$@"', folder]
    if subprocess.run(["env", *wrapped, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no private mounts")
    return [*wrapped, *command]


class Sabotage:
    """In processes started after this, a prompt with CRASH kills whoever counts it, and one with WAIT holds it."""

    def __init__(self, tmp_path, monkeypatch):
        self._folder = folder = tmp_path / "sabotage"
        (folder / "waiting").mkdir(parents=True)
        (folder / "sitecustomize.py").write_text(_SABOTAGE.format(folder=str(folder)))
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    def waiting(self):
        return {int(path.name) for path in (self._folder / "waiting").iterdir()}

    def go(self):
        (self._folder / "go").touch()
