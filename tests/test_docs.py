"""Each page's `python` and `sh` blocks run, in order. Blocks that need a server or a cluster are `py` and `shell`.

A `text` block straight after an `sh` block is part of its output.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models import ROOT, model

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    model("smollm2")
    script = [
        code
        if kind == "python"
        else f"__import__('subprocess').run(['bash', '-eo', 'pipefail', '-c', {code!r}], check=True)"
        for kind, code in BLOCK.findall(page.read_text())
    ]
    (tmp_path / "page.py").write_text("\n".join(script))
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for shown in re.findall(r"^```sh\n[^`]*^```\n\n```text\n(.*?)^```", page.read_text(), re.S | re.M):
        assert " ".join(shown.split()) in " ".join(done.stdout.split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(name, anchor):
        target = page.parent / name if name else page
        headings = re.findall("^#+ (.+)", target.read_text(), re.M) if anchor and target.exists() else []
        return anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings] or (
            not anchor and target.exists()
        )

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(*link)] == []
