"""What the prefix cache could have reused, beside a real server's cache and a real replay."""

import random
import subprocess
import sys

import httpx

from tests.aggregator.integrations.server import free_port
from tests.aggregator.integrations.test_proxy import proxy
from tests.aggregator.report.test_reuse import exchange, said, words
from tests.e2e.conftest import serve
from tests.models import HUB, ROOT, model
from tests.processes import started
from tests.support import codes, tokenlane, write_lines
from tokenlane import Aggregator, instrument, open_run

WARNINGS = {"warm_cache", "cache_missed", "prompts_repeat"}


def test_fresh_prompts_raise_no_warning_and_a_second_run_finds_the_cache_warm(programs, weights, tmp_path):
    def run(url):
        """Four chats of two turns, one for each of the server's slots."""
        with Aggregator(model("smollm2"), server="llama.cpp") as agg:
            with instrument(httpx.Client(headers={"Connection": "close"}, timeout=300), agg) as client:
                chats = [[said("system", f"{number} {words(number, 120)}")] for number in range(4)]
                for turn in range(2):
                    for slot, chat in enumerate(chats):
                        chat.append(said("user", words(10 + turn, 10)))
                        body = {"messages": chat, "max_tokens": 4, "temperature": 0, "id_slot": slot}
                        reply = client.post(url + "/v1/chat/completions", json=body).json()
                        chat.append(reply["choices"][0]["message"])
            return agg.drain()

    with serve(programs, weights, tmp_path / "log") as url:
        fresh, again = run(url), run(url)
    assert (fresh.cache_verdict, WARNINGS & set(codes(fresh.to_dict()))) == ("works", set())
    assert 0.4 < fresh.reusable_rate <= fresh.cache_hit_rate < fresh.reusable_rate + 0.1
    assert WARNINGS & set(codes(again.to_dict())) == {"warm_cache"}


def test_aiperf_replays_a_trace_with_the_same_reuse(aiperf, tmp_path):
    rng, tokenizer, records = random.Random(0), model("smollm2"), []
    chats = [[said("system", words(0, 2000))] for _ in range(4)]
    for _ in range(10):
        for chat in chats:
            chat.append(said("user", words(rng.random(), rng.randrange(400, 1400))))
            records.append(exchange(str(len(records)), len(records) * 150, chat[:], words(1, 30)))
            chat.append(said("assistant", words(1, 30)))
    capture = write_lines(tmp_path / "requests.jsonl", records)
    (tmp_path / "trace.jsonl").write_text(tokenlane("export", capture, "-t", tokenizer, "--format", "mooncake").stdout)
    port = free_port()
    with started(sys.executable, ROOT / "docs/examples/server.py", "--port", port, "--token-ms", 1) as mock:
        mock.stdout.readline()
        with proxy(f"http://127.0.0.1:{port}", tokenizer, tmp_path / "run") as it:
            flags = (
                f"profile --model smollm2 --url {it.url} --endpoint-type chat --streaming "
                f"--tokenizer {HUB['smollm2']} "  # the workers that make its prompts take no folder
                "--input-file trace.jsonl --custom-dataset-type mooncake_trace --fixed-schedule --ui none "
                "--no-gpu-telemetry --no-server-metrics"
            )
            done = subprocess.run([aiperf, *flags.split()], capture_output=True, text=True, cwd=tmp_path, timeout=600)
            assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
            replay = it.stop()
    original = open_run(capture, tokenizer=tokenizer).report()
    print(f"mean ISL {original.metrics.isl.mean}: {original.reusable_rate} and {replay['reusable_rate']}")
    assert replay["requests"]["ok"] == len(records)
    assert original.reusable_rate > 0.8 and abs(replay["reusable_rate"] - original.reusable_rate) < 0.05
