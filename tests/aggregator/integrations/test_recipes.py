"""Every recipe in docs/reference/recipes.md runs: runners against a server on loopback, tools on their files."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fixtures import fixture
from tests.models import HUB, ROOT, model
from tests.support import tokenlane
from tokenlane import open_run

SECTIONS = dict(re.findall(r"^### (.+)\n((?s:.*?))(?=^##|\Z)", (ROOT / "docs/reference/recipes.md").read_text(), re.M))
RUNNERS = ("httpx", "openai", "aiohttp", "Locust", "By hand")
# Each tool's run in the fixtures, by the name that its recipe gives it.
TOOLS = {
    "MLPerf endpoints": ("mlperf", "mlperf-messages"),
    "AIPerf": ("aiperf", "aiperf"),
    "GuideLLM": ("guidellm", "guidellm"),
    "inference-perf": ("inference-perf", "inference-perf"),
    "vLLM": ("vllm-result.json", "vllm/completions-appended.json"),
    "SGLang": ("sglang-result.jsonl", "sglang/chat-usage.jsonl"),
    "EvalScope": ("evalscope", "evalscope"),
    "genai-bench": ("genai-bench", "genai-bench"),
}


def blocks(section, kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", section, re.S | re.M)


def test_no_recipe_is_left_out():
    assert {name for name, section in SECTIONS.items() if "```" in section} == {*RUNNERS, *TOOLS}


@pytest.mark.parametrize("name", RUNNERS)
def test_runner(name, server, tiny, tmp_path):
    section = SECTIONS[name].replace("http://127.0.0.1:8080", server.url).replace(HUB["smollm2"], tiny)
    assert set(re.findall(r"https?://[\w.:]+", section)) == {server.url}
    [code] = blocks(section, "py")
    if name == "aiohttp":
        assert all(
            line.partition(",")[0] in (ROOT / "docs/examples/runner.py").read_text() for line in code.split("\n")
        )
    (tmp_path / ("locustfile.py" if name == "Locust" else "recipe.py")).write_text(code)
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    [script] = blocks(section, "shell") or ["python recipe.py"]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip()
    rows = open_run(tmp_path / "runs/a").query("select status, osl, isl_source, ttft_ms > 0 as timed from requests")
    if name == "Locust":  # it may stop a user that it has only just started
        rows = [row for row in rows if row["status"] != "unfinished"]
    assert rows
    assert rows == [{"status": "ok", "osl": 3, "isl_source": "client", "timed": True}] * len(rows)
    assert name == "Locust" or len(rows) == len(server.bodies)


@pytest.mark.parametrize("name", TOOLS)
def test_tool(name, tmp_path):
    path, source = TOOLS[name]
    (tmp_path / path).symlink_to(fixture(f"runs/{source}"))
    [script] = blocks(SECTIONS[name].replace(HUB["smollm2"], model("smollm2")), "shell")
    for program, *arguments in map(shlex.split, script.splitlines()):
        assert program == "tokenlane"
        report = json.loads(tokenlane(*arguments, "--json", cwd=tmp_path).stdout)
        assert all(report["metrics"][metric]["mean"] > 0 for metric in ("isl", "osl", "ttft_ms", "tpot_ms"))
