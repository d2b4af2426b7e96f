import pytest

from tests.aggregator.readers import samples
from tests.aggregator.report.records import usage
from tests.support import record


def talk(name, turns=3, start_ms=0, **tags):
    """Turn n has 100 n tokens, of which all but 100 are cached, and a TTFT of 10 n ms. A turn starts each second."""
    return [
        record(
            f"{name}-{n}",
            start_ms + 1000 * n,
            10 * n,
            request={"prompt": " a" * 100 * n},
            usage=usage(100 * n, 5, cached=100 * (n - 1)),
            tags={"conversation_id": name, **tags},
        )
        for n in range(1, turns + 1)
    ]


def test_turns_are_numbered_in_order_of_time(run_of):
    lines = [record("alone"), *talk("a"), *talk("b"), *talk("c", 2)][::-1]
    lines[0]["status"] = 500
    found = run_of(lines).report()
    turns, whole = found.conversations.by_turn, found.conversations.whole
    assert [(it.turn, it.requests, it.ok, it.isl.mean, it.ttft_ms.p50) for it in turns] == [
        *((1, 3, 3, 100, 10), (2, 3, 2, 200, 20), (3, 2, 2, 300, 30))
    ]
    assert [it.cache_hit_rate for it in turns] == pytest.approx([0, 1 / 2, 2 / 3])
    assert (whole.count, whole.ok, whole.turns.mean, whole.isl.mean, whole.osl.max) == (3, 2, 3, 600, 15)
    assert (whole.e2e_ms.mean, whole.duration_ms.mean, found.cache_hit_rate) == (180, 2070, 600 / 1300)
    assert "Conversations: 2 of 3 ok" in str(found)


def test_each_level_has_its_own_conversations(run_of):
    found = run_of(talk("a", users=1) + talk("a", 2, 10_000, users=2)).report()
    assert [it.requests for it in found.conversations.by_turn] == [2, 2, 1]
    assert [level.conversations.whole.turns.max for level in found.levels] == [3, 2]


def test_a_turn_tag_is_believed_and_single_turns_are_no_conversations(run_of):
    found = run_of([record(str(n), tags={"turn": n % 2 * 10}) for n in range(4)]).report().conversations
    assert ([it.turn for it in found.by_turn], found.whole) == ([0, 10], None)
    assert run_of(talk("a", 1) + talk("b", 1)).report().conversations is None


def test_aiperfs_file_names_each_playing_of_a_conversation(tmp_path):
    def line(n):
        about = {"conversation_id": "same", "x_correlation_id": f"c{n // 2}", "turn_index": n % 2}
        times = {"request_start_ns": n * 10**9, "request_end_ns": (n + 1) * 10**9}
        return {"metadata": about | times, "metrics": {"request_latency": {"value": 1000, "unit": "ms"}}}

    whole = samples.load(tmp_path, list(map(line, range(6))), counts="server").report().conversations.whole
    assert (whole.count, whole.turns.max, whole.duration_ms.mean) == (3, 2, 2000)


def test_a_selection_or_a_retry_moves_no_turn(run_of):
    first = talk("b", start_ms=1500)[1] | {"status": 503}
    retried = [it | {"start_ns": it["start_ns"] + 1} for it in talk("b", start_ms=1500)]
    run = run_of([*talk("a"), first, *retried, *talk("c", start_ms=5000)])
    for options, whole in (({}, 3), ({"warmup": "1.2s"}, 2), ({"where": "isl > 150"}, None)):
        found = run.report(**options).conversations
        assert [it.isl.mean for it in found.by_turn] == [100 * it.turn for it in found.by_turn]
        assert (found.whole and found.whole.count) == whole
