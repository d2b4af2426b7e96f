"""A resent history is stored once, and comes back whole."""

import random
from itertools import accumulate

import pytest

from aggregator.store import journal
from tests.support import chat, frame
from tokenlane import Aggregator, TokenCounter, open_run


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


def test_a_damaged_unit_costs_only_itself_though_later_ones_refer_to_it(tmp_path, tiny):
    bodies = converse(tmp_path, tiny, drain_on_exit=False)
    expected = dict(zip(bodies, TokenCounter(tiny).count(bodies.values()), strict=True))
    [segment] = tmp_path.glob("writers/*/*.seg")
    sound = segment.read_bytes()
    for unit in journal.scan(segment, "", 0, True).units:
        segment.write_bytes(sound[: unit.offset] + bytes(unit.length) + sound[unit.offset + unit.length :])
        run = open_run(tmp_path, tokenizer=tiny, recount=True)
        others = [*list(expected)[: unit.first], *list(expected)[unit.stop :]]
        assert {row["id"]: row["isl"] for row in run.query("from requests")} == {id: expected[id] for id in others}
        assert run.report().requests.unreadable == unit.count


def test_a_raw_stream_takes_a_few_bytes_a_frame_and_keeps_each_time(tmp_path, tiny):
    times = list(accumulate(random.Random(0).choices(range(1, 10**7), k=2000)))
    with Aggregator(tiny, tmp_path, live="off") as aggregator, aggregator.request(chat(), t_ns=0) as request:
        for time in times:
            request.feed(frame(content=" a"), time)
        request.finish(finish_reason="stop", t_ns=times[-1])
    assert open_run(tmp_path).query("select osl, chunk_ns from requests") == [{"osl": 2000, "chunk_ns": times}]
    assert sum(path.stat().st_size for path in tmp_path.glob("writers/*/*.seg")) < 8 * 2000
