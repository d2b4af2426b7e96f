"""Tokenlane installs beside load testers and servers, and records one that nobody edited."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.e2e.conftest import UV, from_conda_forge
from tests.models import ROOT, cached

# SGLang's GPU kernels and other compiled packages, of which not every index has the versions that it pins.
KERNELS = """
    sgl-deep-ep sgl-deep-gemm sgl-deepseek-recipe sgl-fa3 sgl-flash-mla sglang-kernel tml-renderers flashinfer-python
    humming-kernels nvidia-cutlass-dsl quack-kernels tilelang torch torchaudio torchcodec torchvision
"""
MLPERF = (
    "duckdb==1.5.1 msgspec==0.20.0 transformers==5.5.0 tiktoken==0.13.0 rich==14.3.3 psutil==7.2.2 uvloop==0.22.1 "
    "httptools==0.7.1 jinja2==3.1.6 sentencepiece==0.2.1 protobuf==7.34.1"
)
OTHERS = ["aiperf==0.13.0", "sglang==1.0.1", "inference-perf==0.7.0", "vllm==0.35.0", "guidellm==0.8.1", MLPERF]


def test_it_resolves_beside_each(programs, tmp_path):
    """All at once, since each spends its time waiting for the index."""
    (tmp_path / "kernels").write_text("\n".join(KERNELS.split()))
    command = [*UV, "pip", "compile", "--python-version", "3.12", "--prerelease", "allow", "-", "--excludes"]

    def resolve(others):
        wanted = "\n".join([f"{ROOT}[transformers]", *others.split()])
        return subprocess.run([*command, tmp_path / "kernels"], input=wanted, capture_output=True, text=True)

    with ThreadPoolExecutor(len(OTHERS)) as threads:
        results = dict(zip(OTHERS, threads.map(resolve, OTHERS), strict=True))
    assert {others: done.stderr for others, done in results.items() if done.returncode} == {}


def test_it_builds_and_counts_on_free_threaded_python(programs, tmp_path, tiny):
    """With only what counting needs: some other dependencies have no wheel there."""
    python = cached("free-threaded", partial(from_conda_forge, "python-freethreading=3.14")) / "env/bin/python"
    subprocess.run([*UV, "build", "--sdist", "--out-dir", tmp_path, ROOT], check=True)
    wanted = [*tmp_path.glob("*.tar.gz"), "jinja2", "markupsafe", "msgspec", "tokenizers<1", "xxhash"]
    subprocess.run([*UV, "pip", "install", "--python", python, "--target", tmp_path, "--no-deps", *wanted], check=True)
    code = (
        "import sys, tokenlane; counter = tokenlane.TokenCounter(sys.argv[1]); "
        "print(counter.count(['Hi a', {'messages': [{'role': 'user', 'content': 'Hi'}]}]), counter.backend)"
    )
    assert subprocess.check_output([python, "-c", code, tiny], cwd=tmp_path, text=True) == "[2, 9] reference\n"
