"""The command works where nothing but the default install is, from a wheel and from a git URL."""

import json
import os
import subprocess
import sys

from tests.models import ROOT, missing, model

HEAVY = {"numpy", "pyarrow", "duckdb", "tokenizers", "tiktoken", "fastokens", "jinja2", "transformers", "rich", "typer"}
UV = [sys.executable, "-m", "uv", "--quiet"]


def run(*command, **keywords):
    return subprocess.check_output(list(map(str, command)), text=True, **keywords)


def install(folder, target, **environment):
    """Return the command, in a new environment that has only what `target` needs."""
    run(*UV, "venv", "--python", sys.executable, folder)
    run(*UV, "pip", "install", "--python", folder, target, env=os.environ | environment)
    return folder / "bin/tokenlane"


def test_a_wheel_that_is_built_from_the_sdist_has_all_that_a_report_needs(tmp_path):
    run(*UV, "build", "--out-dir", tmp_path, ROOT)
    command = install(tmp_path / "env", next(tmp_path.glob("*.whl")))
    assert not {"torch", "transformers"} & set(run(*UV[:-1], "pip", "list", "--python", tmp_path / "env").split())
    capture, page = ROOT / "docs/examples/requests.jsonl", tmp_path / "report.html"
    model("smollm2")
    options = ["-t", "HuggingFaceTB/SmolLM2-135M-Instruct", "--shards", "1", "--json", "--html", page]
    report = json.loads(run(command, "report", capture, *options, cwd=tmp_path))
    assert report["requests"]["ok"] == len(capture.read_text().splitlines())
    assert report["tokenizer"]["digest"] in page.read_text()
    assert report["tokenizer"]["backend"] == "native"


def test_an_sdist_installs_with_no_compiler(tmp_path, tiny):
    run(*UV, "build", "--sdist", "--out-dir", tmp_path, ROOT)
    command = install(tmp_path / "env", next(tmp_path.glob("*.tar.gz")), CC="absent")
    facts = json.loads(run(command, "inspect", tiny, "--json", cwd=tmp_path))
    assert (facts["backend"], "C compiler" in facts["backends"]["native"]) == ("fastokens", True)
    assert 'a chat of "Hi" is 9 tokens' in facts["template"]


def test_a_git_url_installs_with_the_extension(tmp_path):
    if not (ROOT / ".git").exists():
        missing("this is no git checkout")
    run(*UV, "pip", "install", "--python", sys.executable, "--no-deps", "--target", tmp_path, f"git+{ROOT.as_uri()}")
    assert run(sys.executable, "-c", "import shards._native as it; print(it.__file__)", cwd=tmp_path).startswith(
        str(tmp_path)
    )


def test_importing_loads_no_heavy_library():
    loaded = run(sys.executable, "-c", "import sys; from tokenlane import *; print(*sys.modules)").split()
    assert not HEAVY & set(loaded)
