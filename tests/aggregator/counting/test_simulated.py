"""Against a server that knows the truth, every figure is right, or marked as an estimate, or null."""

import random
from collections import Counter

import pytest
from pytest import approx

from tests.aggregator.simulator import as_record, generate
from tests.support import write_lines
from tokenlane import open_run


@pytest.mark.parametrize("seed", range(3))
def test_every_figure_is_right_or_says_that_it_may_not_be(tiny, tmp_path, seed):
    rng = random.Random(seed)
    replies = [generate(rng, 100 * n) for n in range(500)]
    path = write_lines(tmp_path / "r.jsonl", [as_record(reply, rng) for reply in replies])
    run, exact, wrong = open_run(path, tokenizer=tiny, shards=0), Counter(), []
    for reply, row in zip(replies, run.query("from requests order by seq"), strict=True):
        about = reply.dialect, reply.usage, reply.ending, reply.settings, reply.thoughts, reply.summarized, row["seq"]
        assert row["status"] == reply.status, about
        if reply.status != "ok":
            continue
        assert row["ttft_ms"] == min(chunk.ms for chunk in reply.chunks if chunk.tokens) - reply.start_ms, about
        for whose in ("tpot", "server_tpot"):
            if row[f"{whose}_ms"] is not None and row[f"{whose}_source"] != "estimate":
                exact[whose] += 1
                if row[f"{whose}_ms"] != approx(reply.pace_ms):
                    wrong.append((whose, row[f"{whose}_ms"], reply.pace_ms, *about))
        assert row["server_osl"] == (None if reply.usage == "none" else sum(reply.made)), about
        summary = sum(chunk.kind == "reasoning" for chunk in reply.chunks) * reply.summarized
        right = {"ids": sum(reply.made), "responses": reply.visible - summary}.get(reply.dialect, reply.visible)
        assert row["osl"] == right, about
    assert wrong == []
    # Calling everything an estimate would pass the above.
    ok = [reply for reply in replies if reply.status == "ok"]
    assert exact["tpot"] > 0.9 * len(ok) and exact["server_tpot"] > 0.55 * len(ok)


def test_rates_are_what_the_server_made(tiny, tmp_path):
    rng = random.Random(5)
    replies = [
        reply for n in range(300) if (reply := generate(rng, 100 * n)).usage != "none" and reply.ending != "cancel"
    ]
    records = [as_record(reply, rng) for reply in replies]
    seconds = (max(record["end_ns"] for record in records) - records[0]["start_ns"]) / 1e9
    report = open_run(write_lines(tmp_path / "r.jsonl", records), tokenizer=tiny, shards=0).report(counts="server")
    ok = [reply for reply in replies if reply.status == "ok"]
    assert report.throughput.requests_per_s == approx(len(ok) / seconds)
    assert report.throughput.output_tokens_per_s == approx(sum(sum(reply.made) for reply in ok) / seconds)
