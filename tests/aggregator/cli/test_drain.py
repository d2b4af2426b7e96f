import os

from tests.aggregator.runs import backlog
from tests.support import tokenlane


def test_a_drain_says_how_many_shards_it_used_and_warns_of_too_many(tiny, tmp_path):
    one_cpu = min(os.sched_getaffinity(0))
    said = [
        tokenlane(
            "drain", backlog(tiny, tmp_path / str(shards), range(30)), "--shards", shards, "--cpus", one_cpu
        ).stderr
        for shards in range(3)
    ]
    assert "used 0 shards, only this process" in said[0] and "used 1 shard\n" in said[1] and "used 2 shards" in said[2]
    assert ["more than there are CPUs (1)" in it for it in said] == [False, False, True]
