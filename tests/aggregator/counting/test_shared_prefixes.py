import json
import random
from functools import partial

import pytest

from aggregator.counting.shared_prefixes import LONG, SharedPrefixes
from aggregator.model.record import Record
from aggregator.readers import records
from tests.support import chat, record

BODIES = {
    "prompt": lambda text: {"prompt": text},
    "message": chat,
    "part": lambda text: chat([{"type": "text", "text": "Read:"}, {"type": "text", "text": text}]),
}


def words(rng, chars):
    return "".join(rng.choices(["word ", '"', "\\", "\n", "é", "中", "👩", "/", "u0041"], k=chars // 2))


def decoder(sizes):
    def decode(data):
        sizes.append(len(data))
        return records.decode(data, 0)

    return decode


@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize("shape", BODIES)
def test_a_shared_start_is_not_decoded_again(shape, escaped):
    rng, resent, sizes = random.Random(1), SharedPrefixes(), []
    starts = [words(rng, LONG), words(rng, LONG)]
    for number in range(12):
        body = BODIES[shape](starts[number % 2] + words(rng, 500))
        line = json.dumps(record("r" * number, request=body), ensure_ascii=escaped).encode()
        assert resent.decode(memoryview(line), decoder(sizes)) == records.decode(line, 0)
    assert max(sizes[4:]) < LONG // 8


def test_any_change_to_the_json_decodes_as_it_would_whole():
    rng, resent = random.Random(2), SharedPrefixes()
    start = words(rng, LONG)
    for _ in range(200):
        place = rng.choice([{}, {}, {"tags": {"echo": start}}, {"id": '"' + start}])
        line = json.dumps(place | record("r", request=chat(start + words(rng, 50))) | place).encode()
        if rng.random() < 0.6:
            at = rng.choice([rng.randrange(150), len(line) - rng.randrange(5000), rng.randrange(len(line))])
            line = line[:at] + rng.choice([b"", b'"', b"\\", b"\\ud83d", b"\xff", b"x"]) + line[at + rng.randrange(3) :]
        if rng.random() < 0.1:
            resent = SharedPrefixes()
        assert resent.decode(line, partial(records.decode, seq=0)) == records.decode(line, 0)


def test_a_recorded_body_is_decoded_or_left_to_be_reported():
    resent, start = SharedPrefixes(), "word " * LONG
    for tail in "abc":
        recorded = Record(request=json.dumps(chat(start + tail)).encode())
        resent.decode_body(recorded)
        assert recorded.request == chat(start + tail)
    cut = json.dumps(chat(start + "d")).encode()[:-1]
    recorded = Record(request=cut)
    resent.decode_body(recorded)
    assert recorded.request == cut
