"""An unedited load tester goes from one command to a page."""

import json

from tests.models import HUB, model
from tests.support import tokenlane

MODEL = HUB["smollm2"]


def one_command(url, folder, flags, command):
    model("smollm2")
    own = ["--server", "llama.cpp", "--json", "--html", "page.html", "--title", "One command", *flags.split()]
    done = tokenlane("proxy", url, *own, "--", *command.split(), cwd=folder)
    data, page = json.loads(done.stdout), (folder / "page.html").read_text()
    assert (data["tokenizer"]["name"], data["models"], data["server"]) == (MODEL, [MODEL], url)
    assert data["audit"]["isl"]["equal"] == data["audit"]["isl"]["compared"] >= data["requests"]["ok"] > 0
    assert all(fact in page for fact in ("One command", url, MODEL, data["date"]))
    return data, page


def test_aiperf(url, aiperf, tmp_path):
    ours, _ = one_command(
        url,
        tmp_path,
        "",
        f"{aiperf} profile --model {MODEL} --url {{url}} --endpoint-type chat --streaming --request-count 8 "
        "--concurrency 2 --isl 24 --osl 12 --use-server-token-count --ui none --no-gpu-telemetry --no-server-metrics "
        "--artifact-dir aiperf",
    )
    theirs = json.loads((tmp_path / "aiperf/profile_export_aiperf.json").read_text())
    assert ours["requests"]["total"] == ours["requests"]["ok"] == theirs["request_count"]["avg"] == 8
    assert ours["audit"]["isl"]["server_tokens"] == ours["metrics"]["isl"]["total"] == theirs["total_isl"]["avg"]
    assert ours["audit"]["osl"]["server_tokens"] == theirs["total_osl"]["avg"]


def test_guidellm_s_own_sweep_comes_out_as_its_levels(url, guidellm, tmp_path, monkeypatch):
    monkeypatch.setenv("GUIDELLM__MAX_WORKER_PROCESSES", "1")  # ten would take a minute to start at each level
    data, page = one_command(
        url,
        tmp_path,
        "--slo ttft_ms:20000",
        f"{guidellm} run --backend kind=openai_http,target={{url}},model={MODEL} --disable-progress "
        "--profile kind=sweep,sweep_size=4,max_concurrency=8 --constraint kind=max_requests,count=12 "
        "--data kind=synthetic_text,prompt_tokens=8,output_tokens=24",
    )
    theirs = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    assert [it["metrics"]["request_totals"]["successful"] for it in theirs] == [12] * 4
    found = sorted(level["requests"]["ok"] for level in data["levels"])
    # On a busy machine the server may gain so little from load that GuideLLM's two paces are one.
    lower, higher = sorted(it["config"]["strategy"]["rate"] for it in theirs[2:])
    assert found == [12] * 4 or (higher < 1.15 * lower and found == [12, 12, 24])
    assert data["capacity"]["tags"] in [level["tags"] for level in data["levels"]] and "(capacity)" in page
