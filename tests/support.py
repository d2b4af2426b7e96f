"""What many tests do: run the command, and make records and frames."""

import json
import subprocess
import sys

from aggregator.model import wire
from aggregator.model import without_extension as stand_ins
from aggregator.streams import parse

MS = 1_000_000
COMMAND = [sys.executable, "-m", "tokenlane"]


def tokenlane(*arguments, status=0, **keywords):
    """Run the command in a process of its own, and check its exit status. No mistake ends in a traceback."""
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **keywords)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def report(*arguments, status=0, **keywords):
    return json.loads(tokenlane("report", *arguments, "--json", status=status, **keywords).stdout)


def codes(data):
    return [warning["code"] for warning in data["warnings"]]


def chat(text="Hi", **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def frame(finish_reason=None, usage=None, index=0, **delta):
    """Return one SSE frame of an OpenAI chat stream."""
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice], 'usage': usage})}\n\n".encode()


def record(id, start_ms=0, ttft_ms=100, tpot_ms=10, tokens=5, **fields):
    """Return a request record whose reply is `tokens` chunks of " a", which is one token in every tokenizer."""
    times = [round((start_ms + ttft_ms + n * tpot_ms) * MS) for n in range(tokens)]
    start, chunks = round(start_ms * MS), [{"t_ns": time, "content": " a"} for time in times]
    return {"id": id, "start_ns": start, "end_ns": max([start, *times]), "request": chat(), "chunks": chunks, **fields}


def write_lines(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def is_whole(received):
    return parse.is_whole(wire.fold([0], [received]))


def without_extension(monkeypatch):
    """Fold and unfold as an install does that has no C extension."""
    for name in ("Fold", "Unfold", "times_and_ends"):
        monkeypatch.setattr(wire, name, getattr(stand_ins, name))
