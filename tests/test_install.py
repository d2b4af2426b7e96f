"""The command works where nothing but the default install is, from a wheel and from a git URL."""

import json
import os
import subprocess
import sys

import pytest

from tests.models import ROOT, missing, model

HEAVY = {"numpy", "pyarrow", "duckdb", "tokenizers", "tiktoken", "fastokens", "jinja2", "transformers", "rich", "typer"}


def run(*command, **keywords):
    return subprocess.check_output(list(map(str, command)), text=True, **keywords)


@pytest.mark.parametrize("source", ["wheel", "sdist", "git", "sdist with no compiler"])
def test_installed_elsewhere(tmp_path, source):
    model("smollm2")
    uv, scripts = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "env/bin"
    if source != "git":  # the wheel is built from the sdist
        run(*uv, "build", *["--sdist"] * (source != "wheel"), "--out-dir", tmp_path, ROOT)
    elif not (ROOT / ".git").exists():
        missing("this is no git checkout")
    run(*uv, "venv", "--python", sys.executable, tmp_path / "env")
    target = next(tmp_path.glob("*.whl" if source == "wheel" else "*.tar.gz"), f"git+{ROOT.as_uri()}")
    compiler = {"CC": "absent"} if "no compiler" in source else {}
    run(*uv, "pip", "install", "--python", scripts / "python", target, env=os.environ | compiler)
    assert not {"torch", "transformers"} & set(run(*uv[:-1], "pip", "list", "--python", scripts / "python").split())
    capture, page = ROOT / "docs/examples/requests.jsonl", tmp_path / "report.html"
    options = ["-t", "HuggingFaceTB/SmolLM2-135M-Instruct", "--shards", "1", "--json", "--html", page]
    report = json.loads(run(scripts / "tokenlane", "report", capture, *options, cwd=tmp_path))
    assert report["requests"]["ok"] == len(capture.read_text().splitlines())
    assert report["tokenizer"]["digest"] in page.read_text()
    assert report["tokenizer"]["backend"] == ("fastokens" if compiler else "native")
    assert ("C compiler" in run(scripts / "tokenlane", "inspect", options[1], cwd=tmp_path)) == bool(compiler)


def test_importing_loads_no_heavy_library():
    loaded = run(sys.executable, "-c", "import sys; from tokenlane import *; print(*sys.modules)").split()
    assert not HEAVY & set(loaded)
