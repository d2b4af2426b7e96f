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


def test_guidellm_s_own_sweep_comes_out_as_its_levels(url, guidellm, tmp_path, monkeypatch):
    monkeypatch.setenv("GUIDELLM__MAX_WORKER_PROCESSES", "1")  # ten would take a minute to start at each level
    data, page = one_command(
        url,
        tmp_path,
        "--slo ttft_ms:20000",
        f"{guidellm} run --backend kind=openai_http,target={{url}},model={MODEL} --disable-progress "
        "--profile kind=sweep,sweep_size=4,max_concurrency=12 --constraint kind=max_requests,count=16 "
        "--data kind=synthetic_text,prompt_tokens=8,output_tokens=6",
    )
    theirs = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    sent = [it["metrics"]["request_totals"]["successful"] for it in theirs]
    assert len(sent) == 4 and sorted(level["requests"]["ok"] for level in data["levels"]) == sorted(sent)
    assert data["capacity"]["tags"] in [level["tags"] for level in data["levels"]] and "(capacity)" in page
