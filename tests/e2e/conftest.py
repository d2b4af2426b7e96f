"""llama.cpp's server on loopback, with SmolLM2. The first run installs it into `.cache`, which takes about 1 GB."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial

import httpx
import pytest

from tests.aggregator.integrations.server import free_port
from tests.models import cached, missing, shared

UV = [sys.executable, "-m", "uv", "--quiet"]


def _run(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


def from_conda_forge(package, folder):
    if not shutil.which("micromamba"):
        missing(f"micromamba, which installs {package}, is not on the PATH")
    _run("micromamba", "create", "-qy", "-p", folder / "env", "--override-channels", "-c", "conda-forge", package)


def _install(folder):
    from_conda_forge("llama.cpp=*=cpu*", folder)


def _convert(programs, folder):
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        _run(sys.executable, shared("tools/make_gguf.py"), "model", "f16.gguf", cwd=scratch)
        _run(programs / "llama-quantize", "f16.gguf", folder / "q8.gguf", "Q8_0", "1", cwd=scratch)


def _is_up(url):
    try:
        return httpx.get(url + "/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.fixture(scope="session")
def programs():
    if os.environ.get("E2E") != "1":
        pytest.skip("the real server runs under `make e2e`")
    shared("tools/make_gguf.py")
    return cached("llama", _install) / "env" / "bin"


@pytest.fixture(scope="session")
def weights(programs):
    return cached("smollm2-gguf", lambda folder: _convert(programs, folder)) / "q8.gguf"


@contextlib.contextmanager
def serve(programs, weights, log):
    url = f"http://127.0.0.1:{(port := free_port())}"
    options = f"--host 127.0.0.1 --port {port} -t 1 -tb 1 -np 4 -c 8192 --poll 0 --cache-ram 0 --offline --no-ui"
    command = [programs / "llama-server", "-m", weights, "-a", "smollm2", *options.split()]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 300
            while not _is_up(url):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
                time.sleep(0.1)
            yield url
        finally:
            server.kill()


@pytest.fixture(scope="session")
def url(programs, weights, tmp_path_factory):
    with serve(programs, weights, tmp_path_factory.mktemp("llama") / "log") as url:
        yield url


def _install_tool(requirement, folder):
    _run(*UV, "venv", "--relocatable", "--python", sys.executable, folder / "env")
    _run(*UV, "pip", "install", "--python", folder / "env", requirement)


@pytest.fixture(scope="session")
def aiperf(programs):
    return cached("aiperf", partial(_install_tool, "aiperf==0.13.0")) / "env/bin/aiperf"


@pytest.fixture(scope="session")
def guidellm(programs):
    return cached("guidellm", partial(_install_tool, "guidellm==0.8.1")) / "env/bin/guidellm"


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
