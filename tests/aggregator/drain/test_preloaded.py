from tests.aggregator.runs import send_units
from tests.processes import shards_of
from tokenlane import Aggregator


def test_named_shards_load_before_the_test_and_serve_every_drain(tiny):
    with Aggregator(tiny, live="off", shards=2) as aggregator:
        early = set(shards_of())
        assert len(early) == 2
        for stop in (30, 60):
            send_units(aggregator, range(stop - 30, stop))
            requests = aggregator.drain().to_dict()["requests"]
            assert (requests["total"], requests["pending"]) == (stop, 0)
            assert set(shards_of()) == early
    assert not shards_of()


def test_a_shard_that_dies_while_it_waits_is_replaced(tiny):
    with Aggregator(tiny, live="off", shards=1) as aggregator:
        shards_of()[0].kill()
        send_units(aggregator, range(30))
        assert aggregator.drain().complete
    assert not shards_of()
