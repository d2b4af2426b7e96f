"""A runner with a 1 ms heartbeat: `python -m bench.heartbeat WORKLOAD LIVE`. With LIVE `none`, it records nothing.

It prints how late the heartbeat was, and how long the drain took afterwards.
"""

import asyncio
import functools
import json
import sys
import tempfile
import time

import numpy as np

from bench import corpus, wire, workloads
from tests.models import model
from tokenlane import Aggregator

SECONDS = 10


def agent():
    return 200, [record["request"] for record in workloads.agent(200 * SECONDS, 1)]


def conversations():
    """Fifty of 100,000 tokens, each of which takes four more turns."""
    histories, bodies = [[] for _ in range(50)], []
    for turn in range(4):
        for number, history in enumerate(histories):
            while len(history) < 215 + 2 * turn:
                role, chars = (("user", 3000), ("assistant", 1000))[len(history) % 2]
                history.append({"role": role, "content": corpus.prose(chars, [number, len(history)])})
            bodies.append({"messages": history[:]})
    return len(bodies) // SECONDS, bodies


async def exchange(aggregator, body, reply):
    request = aggregator.request(body) if aggregator else None
    for start in range(0, len(reply), 50):
        await asyncio.sleep(0.01)
        if request:
            request.chunk(reply[start : start + 50])
    if request:
        request.finish(finish_reason="stop")


async def beat(lateness):
    while True:
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        lateness.append(time.perf_counter() - before - 0.001)


def ranks(lateness):
    return {f"p{rank}_ms": np.percentile(lateness, rank) * 1e3 for rank in (50, 99, 100)}


async def run(aggregator, rate, bodies, replies):
    heartbeat, start = asyncio.create_task(beat(lateness := [])), time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for number, (body, reply) in enumerate(zip(bodies, replies, strict=True)):
            await asyncio.sleep(start + number / rate - time.perf_counter())
            group.create_task(exchange(aggregator, body, reply))
    heartbeat.cancel()
    return ranks(lateness)


async def streams(aggregator, exchanges):
    """Each of 500 streams has had most of a reply of 1,024 frames, so that they end at the rate of a steady test."""
    lateness, start = [], time.perf_counter() + 1

    async def one(number, body, frames):
        request, left = aggregator.request(body) if aggregator else None, 1 + number * 1024 // 500
        for frame in frames[:-left] if request else ():
            request.feed(frame)
        for step in range(50 * SECONDS):
            await asyncio.sleep(start + (step + number % 20 / 20) * 0.02 - time.perf_counter())
            if request:
                request.feed(frames[(step - left) % len(frames)])
                if step + 1 == left:
                    request.finish()
                    request = aggregator.request(body)

    tasks = [asyncio.create_task(one(number, *exchange)) for number, exchange in enumerate(exchanges)]
    await asyncio.sleep(1)
    heartbeat = asyncio.create_task(beat(lateness))
    await asyncio.gather(*tasks)
    heartbeat.cancel()
    return ranks(lateness)


def main(workload, live):
    if workload == "wire":
        test = functools.partial(streams, exchanges=wire.plain(500, 1))
    else:
        rate, bodies = {"agent": agent, "conversations": conversations}[workload]()
        replies = [corpus.prose(1000, [2, number]) for number in range(len(bodies))]
        test = functools.partial(run, rate=rate, bodies=bodies, replies=replies)
    with tempfile.TemporaryDirectory() as folder:
        aggregator = None if live == "none" else Aggregator(model("qwen3"), folder, live=live)
        figures = asyncio.run(test(aggregator))
        if aggregator:
            start = time.perf_counter()
            report = aggregator.drain().to_dict()
            figures["drain_s"] = time.perf_counter() - start
            assert report["complete"] and report["requests"]["ok"] == aggregator.snapshot()["ended"] >= 200
            aggregator.close()
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
