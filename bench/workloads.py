"""The workloads, as request records. Each takes a number of requests and a seed, and repeats no text across seeds."""

import json

from bench import corpus

TURNS = 25
# 128,000 tokens of the corpus's prose, on Qwen3.
LONG_CHARS = 560_000


def _user(text):
    return {"role": "user", "content": text}


def _record(number, request, reply):
    """The reply comes as its first word and the rest, as MLPerf endpoints keeps it."""
    start, first = number * 5_000_000, reply.find(" ", 1) % 16
    chunks = [{"t_ns": start + 10**8, "content": reply[:first]}, {"t_ns": start + 10**9, "content": reply[first:]}]
    return {"id": f"r{number}", "start_ns": start, "end_ns": start + 10**9, "request": request, "chunks": chunks}


def _pairs(count, seed, asked, answered, words=corpus.prose):
    return ((words(asked, [seed, number, 0]), words(answered, [seed, number, 1])) for number in range(count))


def chat(count, seed, words=corpus.prose):
    pairs = _pairs(count, seed, 4000, 4000, words)
    return [_record(number, {"messages": [_user(prompt)]}, reply) for number, (prompt, reply) in enumerate(pairs)]


def multilingual(count, seed):
    return chat(count, seed, corpus.multilingual)


def text(count, seed):
    pairs = _pairs(count, seed, 12_000, 1000)
    return [_record(number, {"prompt": prompt}, reply) for number, (prompt, reply) in enumerate(pairs)]


def agent(count, seed):
    histories, records = [[] for _ in range(count // TURNS)], []
    for number, (prompt, reply) in enumerate(_pairs(count, seed, 3000, 1000)):
        history = histories[number % len(histories)]
        history.append(_user(prompt))
        records.append(_record(number, {"messages": history[:]}, reply))
        history.append({"role": "assistant", "content": reply})
    return records


def long(count, seed, seen=0):
    """`seen` percent of each prompt is a prefix that every seed shares."""
    prefix = corpus.prose(LONG_CHARS * seen // 100, seen)
    pairs = _pairs(count, seed, LONG_CHARS - len(prefix), 1000)
    return [_record(n, {"messages": [_user(prefix + rest)]}, reply) for n, (rest, reply) in enumerate(pairs)]


def write(path, records):
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    return path
