"""Folding loses nothing, whatever is fed, and keeps little of a stream that repeats itself."""

import json
import random
import threading
from contextlib import suppress
from itertools import pairwise

import pytest

from aggregator.model import wire
from aggregator.model.record import TIME_LIMIT, Folded
from aggregator.model.wire import Wire
from tests.aggregator.streams.test_laws import cut, stream
from tests.support import frame, without_extension

PIECES = [b'"', b"\\", b"\n", b"\n\n", b"\r\n", b"{", b"}\n", b":", b",", b"1", b"a", b"\x00", b"\xff", b"word " * 20]


def noise(rng):
    """Frames of any bytes, each a few edits away from the one before."""
    pieces, frames = rng.choices(PIECES[:2] + PIECES[5:], k=30), []
    for _ in range(40):
        at = rng.randrange(len(pieces) + 1)
        pieces[at : at + rng.randrange(2)] = rng.choices(PIECES, k=rng.randrange(3))
        frames.append(b"".join(pieces) + b"\n\n")
    return frames


def cumulative(rng):
    words = [rng.choice([" a", '"', " 世界", "\\"]) for _ in range(100)]
    steps = [{"text": "".join(words[:n]), "ids": list(range(n)), "all": words[:n], "n": n} for n in range(100)]
    form = rng.choice(["data: {}\n\n", "{}\n"])
    return [form.format(json.dumps(step)).encode() for step in steps]


def case(rng):
    reads = cut(rng, rng.choice([noise, noise, stream, cumulative])(rng))
    for _ in range(rng.randrange(3)):
        reads.insert(rng.randrange(len(reads) + 1), b"")
    limit = rng.choice([100, 10**12, TIME_LIMIT])
    return [rng.randrange(1 - limit, limit) for _ in reads], reads


def unfolded(folded, least):
    read = Wire(folded)
    data = b"".join(iter(lambda: read.read(least), b""))
    assert not read.left
    return read.times.tolist(), [data[start:stop] for start, stop in pairwise([0, *read.ends])]


@pytest.mark.parametrize("seed", range(2))
def test_unfolding_gives_the_bytes_cuts_and_times_that_were_fed(seed, monkeypatch):
    rng = random.Random(seed)
    cases = [case(rng) for _ in range(300)]
    written = [wire.fold(*each) for each in cases]
    with monkeypatch.context() as patch:
        without_extension(patch)
        written += [wire.fold(*each) for each in cases]
        assert [unfolded(folded, 1) for folded in written] == cases * 2
    assert [unfolded(folded, rng.choice([1, 1000])) for folded in written] == cases * 2


def test_a_fold_can_be_looked_at_and_then_go_on():
    rng = random.Random(0)
    for times, reads in (case(rng) for _ in range(30)):
        folding = wire.Fold()
        for count, (time, read) in enumerate(zip(times[:50], reads, strict=False), 1):
            folding.feed(t_ns=time, data=read)
            assert unfolded(Folded(*folding._folded()), 1) == (times[:count], reads[:count])


def test_the_reads_of_each_block_add_up_to_all_the_reads():
    rng = random.Random(0)
    for times, reads in (case(rng) for _ in range(100)):
        read, found = Wire(wire.fold(times, reads)), []
        while data := read.read(500):
            found += [time for time, size in zip(*read.reads(read.at - len(data)), strict=True) for _ in range(size)]
        assert found == [time for time, each in zip(times, reads, strict=True) for _ in each]


@pytest.mark.parametrize("size", [7, 333, 10**6])
def test_frames_that_repeat_take_a_few_bytes_however_they_are_cut(size):
    usage = [{"prompt_tokens": 9, "completion_tokens": n} for n in range(1000)]
    data = b"".join(frame(content=f" w{n % 7}", usage=usage[n]) for n in range(1000))
    reads = [data[at : at + size] for at in range(0, len(data), size)]
    assert len(wire.fold([0] * len(reads), reads).frames) < 9000


def test_cumulative_frames_take_room_in_step_with_their_text():
    steps = ({"text": " word" * n, "output_ids": list(range(n)), "meta_info": {"tokens": n}} for n in range(1000))
    folded = wire.fold(list(range(1000)), [f"data: {json.dumps(step)}\n\n".encode() for step in steps])
    assert folded.size > 4_000_000 > 50 * len(folded.frames)


def test_threads_may_share_a_fold():
    folding, frames = wire.Fold(), [frame(content=f" {n}") for n in range(20_000)]
    threads = [threading.Thread(target=lambda at=at: [folding.feed(it, 0) for it in frames[at::4]]) for at in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(unfolded(Folded(*folding._folded()), 1)[1]) == sorted(frames)


def test_damaged_frames_raise_or_give_bytes_and_never_crash():
    rng, refused = random.Random(0), 0
    for _ in range(1500):
        frames = bytearray(wire.fold([0], [b"".join(rng.choice([noise, stream])(rng)[:30])]).frames)
        frames[rng.randrange(len(frames))] = rng.choice([0, 1, 2, 128, 255])
        unfold = wire.Unfold(bytes(frames[: rng.choice([None, -3])]))
        with suppress(ValueError):
            while unfold.read(1):
                if unfold.stretches():
                    unfold.run(0, b"a", 0, 0, bytes(8), bytes(8))
            continue
        refused += 1
    assert refused > 500
