"""What the proxy adds, with one worker on a core of its own. The server, clients and counting share the other."""

import json
import socket
import subprocess
import sys

import psutil
import pytest

from tests.aggregator.integrations.test_proxy import proxy
from tests.models import ROOT, model


@pytest.fixture
def added(all_cores, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        own = listener.getsockname()[1]

        def run(port, streams):
            command = [sys.executable, "-m", "bench.streams", *map(str, (listener.fileno(), port, streams))]
            return json.loads(subprocess.check_output(command, cwd=ROOT, pass_fds=[listener.fileno()]))

        def measure(streams):
            """Return the figures through the proxy and without it, each in the better of two rounds."""
            rounds = [(run(through, streams), run(own, streams)) for _ in range(2)]
            return [min(side, key=lambda it: it["p99_ms"]) for side in zip(*rounds, strict=True)]

        with proxy(f"http://127.0.0.1:{own}", model("qwen3"), tmp_path / "run") as it:
            through, command = it.url.rpartition(":")[2], psutil.Process(it.process.pid)
            for process, cpu in ((command, 0), (psutil.Process(), 0), (command.children()[0], 1)):
                for thread in process.threads():
                    psutil.Process(thread.id).cpu_affinity([all_cores[cpu]])
            yield measure
            assert it.stop()["requests"]["ok"] > 100


def test_first_byte(added, show, hold):
    through, alone = added(0)
    name, milliseconds = "proxy: added median time to first byte (ms)", through["p50_ms"] - alone["p50_ms"]
    show("single figures", {"Figure": name, "Value": f"{milliseconds:.2f}"})
    hold({name: milliseconds})


def test_streams(added, show, hold):
    carried = 0
    for streams in (500, 1000, 1500, 2000, 3000):
        through, alone = added(streams)
        delays = {f"{rank} delay (ms)": f"{through[f'{rank}_ms']:.2f}" for rank in ("p50", "p99")}
        load = {"Streams": f"{streams:,}", "Frames a second": f"{through['frames_per_s']:,.0f}"}
        show("one worker of the proxy", load | delays | {"p99 without the proxy (ms)": f"{alone['p99_ms']:.2f}"})
        if through["p99_ms"] > 5 or through["frames_per_s"] < 49 * streams:
            break
        carried = streams
    hold({"proxy: streams under a p99 delay of 5 ms": carried})
