"""The cursor reads what `json.loads` does, wherever its blocks end."""

import io
import json
import random

import pytest

from aggregator.readers import cursor
from aggregator.readers.cursor import Cursor, Damage

LEAVES = [0, -12.5e-7, 1 << 80, float("inf"), float("-inf"), True, None, "", "é😀", "\ud83d", 'a"\\\n' * 9]


def made_up(rng, depth=3):
    if not depth or rng.random() < 0.2:
        return rng.choice(LEAVES)
    items = [made_up(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if rng.random() < 0.5 else {f"k{n}": item for n, item in enumerate(items)}


def walked(at):
    if at.peek() == "{":
        return {key: walked(at) for key in at.fields()}
    return [walked(at) for _ in at.items()] if at.peek() == "[" else at.value()


def entries(data, read=Cursor.value):
    return list(Cursor(io.BytesIO(data)).entries(lambda at: iter([read(at)])))


@pytest.mark.parametrize("read", [Cursor.value, walked])
def test_any_block_size_gives_the_same_values(monkeypatch, read):
    rng = random.Random(0)
    for _ in range(300):
        monkeypatch.setattr(cursor, "_BLOCK", rng.choice([1, 2, 3, 7, 64]))
        values, indent = [{"v": made_up(rng)} for _ in range(3)], rng.choice([None, 1])
        texts = [json.dumps(each, indent=indent, ensure_ascii=False) for each in rng.choice([values, [values]])]
        assert entries("\r\n".join(texts).encode(errors="backslashreplace"), read) == values


@pytest.mark.parametrize("read", [Cursor.value, walked])
def test_a_cut_anywhere_gives_whole_values_and_says_so(read):
    values = [{"a": [1.25, "é😀", None], "n": 1000 + n} for n in range(3)]
    data = json.dumps(values, ensure_ascii=False).encode()
    for cut in range(1, len(data)):
        *whole, last = entries(data[:cut], read)
        assert whole == values[: data[:cut].count(b"}")]
        assert isinstance(last, Damage) and "cut short" in str(last)


def test_damage_costs_only_its_line():
    found = entries(b'{"a": 1}\n{"a": "cut\n{"a": 2}\n[INFO] x\n{"a": "\xe9"}\n{"a": [1,\n{"a": 3}\n{"a": 4}\n')
    assert [each["a"] for each in found if isinstance(each, dict)] == [1, 2, 3, 4]
    assert [str(each)[:6] for each in found if isinstance(each, Damage)] == [f"line {n}" for n in (2, 4, 5, 6)]


def test_damage_at_the_end_is_not_called_a_cut():
    assert "not JSON" in str(entries(b'{"a": 1,}\n')[0])


def test_an_array_may_follow_a_log_line():
    assert entries(b'starting\n[{"a": 1}]')[1:] == [{"a": 1}]


def test_a_long_array_is_not_held():
    at = Cursor(io.BytesIO(json.dumps([{"text": "x" * 1000}] * 5000).encode()))
    held = [len(at._text) for _ in at.entries(lambda at: iter([at.value()]))]
    assert len(held) == 5000 and max(held) < 2 * cursor._BLOCK
