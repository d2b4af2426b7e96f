"""Each page's `python` and `sh` blocks run, in order. Blocks that need more than a clone are `py` and `shell`.

An `sh background` block is what the reader starts in another terminal, and "Press Ctrl-C" stops the last of them.
A `text` block after an example is part of its output. Of a `text varies` block, only each line's first word is.
"""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.models import ROOT, model

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"^```(python|sh)$", re.M)
STEP = re.compile(r"^```([^\n]+)\n(.*?)^```|^Press Ctrl-C", re.S | re.M)
PATIENCE_S = 120


def name_of(page):
    return str(page.relative_to(ROOT))


def with_free_ports(text):
    with ExitStack() as stack:
        for port in ("8080", "8081", "8400"):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            text = re.sub(rf"\b{port}\b", str(listener.getsockname()[1]), text)
    return text


def start(command, log, stack):
    with log.open("w") as output:
        process = stack.enter_context(subprocess.Popen(shlex.split(command), stdout=output, stderr=output))
    stack.callback(process.kill)
    deadline = time.monotonic() + PATIENCE_S
    while "listening" not in log.read_text():
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.02)
    return process


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    return done.stdout


def first_words(text):
    """The rest of a wrapped line is indented, and may begin with any word."""
    return {re.sub(r"\d+", "0", word) for word in re.findall(r"^\w+", text, re.M)}


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch):
    text = with_free_ports(page.read_text())
    if "curl " in text and not shutil.which("curl"):
        pytest.skip("curl is not installed")
    model("smollm2")
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    script, printed, started = "", None, []
    with ExitStack() as stack:
        for kind, code in STEP.findall(text):
            if kind == "python":  # it may use the names of the blocks before it
                script += code
                printed = run(sys.executable, "-c", script)
            elif kind == "sh":
                printed = run("bash", "-eo", "pipefail", "-c", code)
            elif kind == "sh background":
                log = tmp_path / f"{len(started)}.log"
                started.append((start(code, log, stack), log))
            elif not kind:
                process, log = started[-1]
                process.send_signal(signal.SIGINT)
                assert process.wait(PATIENCE_S) == 0, log.read_text()
                printed = log.read_text()
            elif kind == "text" and printed is not None:
                assert " ".join(code.split()) in " ".join(printed.split())
            elif kind == "text varies":
                assert first_words(code) <= first_words(printed)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    def leads_somewhere(name, anchor):
        target = page.parent / name if name else page
        headings = re.findall("^#+ (.+)", target.read_text(), re.M) if anchor and target.exists() else []
        return anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings] or (
            not anchor and target.exists()
        )

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [name_of(page) for page in PAGES[1:] if f"]({name_of(page)})" not in readme] == []
