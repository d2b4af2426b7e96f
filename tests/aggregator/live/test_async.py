"""`async with`"""

import asyncio
import signal
import time

import pytest

from aggregator.counting.units import UnitCounter
from tests.aggregator.runs import send_units
from tests.support import chat, tokenlane
from tokenlane import Aggregator, open_run


def test_the_loop_goes_on_while_the_block_s_end_drains(tiny, tmp_path, monkeypatch):
    ticks, count = [], UnitCounter.run

    def once_the_loop_has_run(*given):
        before, deadline = len(ticks), time.monotonic() + 30
        while len(ticks) == before:
            assert time.monotonic() < deadline, "the loop is blocked"
            time.sleep(0.001)
        return count(*given)

    async def tick():
        while True:
            ticks.append(await asyncio.sleep(0.001))

    async def main():
        ticking = asyncio.create_task(tick())
        async with Aggregator(tiny, tmp_path, live="off", shards=0) as agg:
            async with agg.request(chat(), id="good") as request:
                request.chunk(" a")
            with pytest.raises(ValueError, match="broke"):
                async with agg.request(chat(), id="bad"):
                    raise ValueError("broke")
        ticking.cancel()

    monkeypatch.setattr(UnitCounter, "run", once_the_loop_has_run)
    before = signal.getsignal(signal.SIGTERM)
    asyncio.run(main())
    rows = open_run(tmp_path).query("select id, status, osl from requests where osl or status != 'ok' order by id")
    assert [(row["id"], row["status"]) for row in rows] == [("bad", "failed"), ("good", "ok")]
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_cancelled_block_closes_its_journal_and_leaves_the_drain_for_later(tiny, tmp_path):
    async def main():
        async with asyncio.timeout(None) as limit, Aggregator(tiny, tmp_path, live="off") as agg:
            send_units(agg, range(5))
            limit.reschedule(0)
            await asyncio.sleep(60)

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert not open_run(tmp_path).query("from requests")
    assert "5 total" in tokenlane("drain", tmp_path).stdout
