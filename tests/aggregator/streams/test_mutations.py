"""Rename, nest or drop a field of a recorded stream: each figure is then right, marked, or missing with a reason."""

import gzip
import json
import random
from functools import partial

import pytest

from tests.fixtures import fixture
from tests.models import model, shared
from tests.support import read_lines, write_lines
from tokenlane import open_run

FIGURES = "id, status, osl, osl_source, tpot_ms, tpot_source, problem"
MUTATIONS = {
    "rename": lambda name, value: {f"{name}_v2": value},
    "nest": lambda name, value: {name: {"value": value}},
    "drop": lambda name, value: {},
}


def recorded(name):
    if name == "llama-server":
        return read_lines(fixture("runs/llama-server/requests.jsonl"))
    with gzip.open(shared("public/streams.jsonl.gz")) as file:
        return [line for line in map(json.loads, file) if len(line["chunks"]) < 60]


def each_frame(line, change):
    """Return a record whose frames are changed, and come 10 ms apart."""

    def changed(text):
        before, brace, rest = text.partition("{")
        try:
            return before + json.dumps(change(json.loads(brace + rest)))
        except ValueError:
            return text

    texts = ["\n".join(map(changed, chunk["sse"].replace("\r\n", "\n").split("\n"))) for chunk in line["chunks"]]
    chunks = [{"t_ns": (n + 1) * 10**7, "sse": text} for n, text in enumerate(texts)]
    return {"request": line["request"], "chunks": chunks, "start_ns": 0, "end_ns": chunks[-1]["t_ns"]}


def paths(value, path=()):
    for item in value if isinstance(value, list) else ():
        yield from paths(item, path)
    for name, item in value.items() if isinstance(value, dict) else ():
        yield (*path, name)
        yield from paths(item, (*path, name))


def noted(found, value):
    found.update(paths(value))
    return value


def mutated(value, path, mutate):
    if isinstance(value, list):
        return [mutated(item, path, mutate) for item in value]
    if not isinstance(value, dict) or value.get(path[0]) is None:
        return value
    others = {name: item for name, item in value.items() if name != path[0]}
    if path[1:]:
        return others | {path[0]: mutated(value[path[0]], path[1:], mutate)}
    return others | mutate(path[0], value[path[0]])


def is_another_reply(kind, path):
    """Without its text, or without what tells reasoning from an answer, a stream is a sound one of another reply."""
    texts = "choices delta content text reasoning reasoning_content reasoning_details thinking partial_json tool_calls"
    texts += " function arguments name candidates parts functionCall args message response item content_block input"
    has_lost_text = kind == "drop" and (path[-1] in texts.split() or {"args", "arguments", "input"} & set(path))
    return has_lost_text or path[-1] == "thought"


def is_sound(id, row, right):
    if row["status"] == "failed":
        return right["status"] == "failed" or "finish" in id or id.endswith(" candidates")  # no ending was seen
    if row["osl"] is None:
        return bool(row["problem"])
    if row["osl_source"] != "client":
        return True
    # Only its usage shows that a reply's reasoning is a summary, which is no part of its TPOT.
    is_paced = row["tpot_source"] != "client" or " usage" in id or row["tpot_ms"] == pytest.approx(right["tpot_ms"])
    return row["osl"] == right["osl"] and is_paced


@pytest.mark.parametrize("name", ["llama-server", "public"])
def test_no_mutation_gives_a_wrong_figure_as_exact(tmp_path, name):
    chance, lines = random.Random(0), []
    for number, line in enumerate(recorded(name)):
        found = set()
        lines.append(each_frame(line, partial(noted, found)) | {"id": str(number)})
        for path in chance.sample(sorted(found), min(4, len(found))):
            for kind, mutate in MUTATIONS.items():
                if not is_another_reply(kind, path):
                    new = each_frame(line, partial(mutated, path=path, mutate=mutate))
                    lines.append(new | {"id": f"{number} {kind} {'.'.join(path)}"})
    run = open_run(write_lines(tmp_path / "r.jsonl", lines), tokenizer=model("smollm2"), shards=0)
    rows = {row["id"]: row for row in run.query(f"select {FIGURES} from requests")}
    judged = {id: row for id, row in rows.items() if rows[id.split()[0]]["osl_source"] == "client"}
    assert len(rows) == len(lines) and len(judged) > len(lines) / 3
    assert [id for id, row in judged.items() if not is_sound(id, row, rows[id.split()[0]])] == []
