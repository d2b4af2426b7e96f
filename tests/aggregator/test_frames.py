"""A resent history is stored once, and comes back whole."""

import random

import pytest

from aggregator import Aggregator, open_run
from shards import TokenCounter


def converse(run, tiny, **options):
    """Record three interleaved conversations, now and then edited. Return each request's body by its id."""
    rng, histories, bodies = random.Random(1), [[], [], []], {}
    with Aggregator(tiny, run, live="off", **options) as aggregator:
        for turn in range(40):
            for number, history in enumerate(histories):
                if turn == 20 + number:
                    history[7] = {"role": "user", "content": "edited"}
                history.append({"role": "user", "content": " ".join(str(rng.random()) for _ in range(150))})
                bodies[id := f"{turn}.{number}"] = {"messages": history[:]}
                aggregator.request(bodies[id], id=id).finish()
            if turn % 3 == 0:
                aggregator._recorder.flush()
    return bodies


@pytest.mark.parametrize("keep_text", [True, False])
def test_every_turn_is_counted_whole(tmp_path, tiny, keep_text):
    bodies = converse(tmp_path, tiny, keep_text=keep_text)
    expected = dict(zip(bodies, TokenCounter(tiny, no_cache=True).count(bodies.values()), strict=True))
    assert {row["id"]: row["isl"] for row in open_run(tmp_path).query("from requests")} == expected


def test_the_journal_holds_about_what_is_new(tmp_path, tiny):
    sent = len(str(converse(tmp_path, tiny)))
    assert sum(path.stat().st_size for path in tmp_path.glob("writers/*/*.seg")) < sent / 8


def test_damage_to_a_shared_block_is_reported_for_each_record_that_needs_it(tmp_path, tiny):
    bodies = converse(tmp_path, tiny, drain_on_exit=False)
    [segment] = tmp_path.glob("writers/*/*.seg")
    data = bytearray(segment.read_bytes())
    data[data.rindex(bodies["30.0"]["messages"][-1]["content"][:15].encode())] ^= 1
    segment.write_bytes(data)
    run = open_run(tmp_path)
    requests = run.report().to_dict()["requests"]
    assert 1 < requests["unreadable"] <= 10 and requests["ok"] == len(bodies) - requests["unreadable"]
    counter = TokenCounter(tiny)
    assert all([row["isl"]] == counter.count([bodies[row["id"]]]) for row in run.query("from requests"))
