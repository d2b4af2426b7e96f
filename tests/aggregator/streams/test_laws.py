"""Seeded properties: cuts change nothing, and a run of folded frames equals the general path."""

import json
import random
import tracemalloc
from itertools import accumulate, pairwise, product

import pytest
from msgspec.structs import asdict

from aggregator.model import wire
from aggregator.model.record import Record
from aggregator.model.reply import Channel, merge_chunks
from aggregator.streams import sse
from aggregator.streams.parse import parse
from tests.aggregator.streams.events import messages_stream, responses_stream
from tests.support import frame, is_whole, without_extension

TEXTS = [" a", "é", "世界", "😀", '"', "\\", "\n\n", "data: ", '","', "[DONE]", "?", '"content":"x"']
RAW = ['a","b', 'a",\n"b', "a\\", ',"b', "\\ud83d", "\\u00", "", 'a", "reasoning": "b', "a\rb", "\udcff"]
RAW += [
    "\\ud83d\\ude00",
    "\\ude00",
    "\\x",
    "\\u0000\\/",
    "\udced\udca0\udc80",
    "\udcc0\udc80",
    "\udce4\udcb8",
    "\x7f",
    "a" * 9000,
]
ODD = [
    frame(),
    frame(content=" a", index=1),
    frame("stop", content=" a"),
    frame(content=" a", reasoning=" b"),
    frame(content=" a", refusal="no", tool_calls=[]),
    frame(content=" a", tool_calls=[{"index": 0, "function": {"name": "f"}}]),
    frame(content=""),
    frame(content=" a", reasoning_details=[{"text": " b"}]),
    frame(content=" a").replace(b'"index": 0', b'"index": 0, "token_ids": [1]'),
    frame(content=" a").replace(b'"usage": null', b'"modality": "audio"'),
    frame(content=" a").replace(b'"usage": null', b'"x_groq": {"error": "busy"}'),
    frame(content=" a", audio={"data": "x"}),
    frame(content=[{"type": "text", "text": " a"}]),
    frame(usage={"prompt_tokens": 5, "completion_tokens": 10**6}, content=""),
    frame(usage={"prompt_tokens": -1, "completion_tokens": 2}, content=" a"),
    frame(content=" a").replace(b'"usage": null', b'"error": "bad"'),
    frame(content=" a").replace(b"[{", b"[\n{"),
    frame(content=" a").replace(b"data: ", b""),
    frame(content=" a").replace(b"\n\n", b"\n"),
    frame(content=" a").replace(b"data: ", b"event: error\ndata: "),
    b": keep-alive\n\n",
    b"data:\n\n",
    b"\n",
]


def _data(value):
    return f"data: {json.dumps(value)}\n\n".encode()


def _event(kind, delta):
    return f"event: {kind}\n".encode() + _data({"type": kind, "delta": delta})


LOGPROBS = {"content": [{"token": "@", "logprob": -0.77, "bytes": [32, 77], "small": 1e-77}]}
# Each has an @ for its text, and may have a # for a number that changes.
MODELS = [
    [frame(reasoning_content="@", content=None), frame(content="@")],
    [frame(reasoning="@", content=""), frame(reasoning="@", reasoning_content="@"), frame(content="@", role="x")],
    [frame(content="@", usage={"prompt_tokens": 3, "completion_tokens": "#"}).replace(b'"#"', b"#")],
    [_data({"note": {"text": "@"}, "choices": [{"text": "same"}]}), _data({"choices": [{"text": "@"}], "id": "#"})],
    [frame(content="@").replace(b"null}\n", b'null, "obfuscation": "#@", "created": 1#}\n')],
    [frame(content="", reasoning="@"), frame(content="@", reasoning=""), frame(content=" same", id="#")],
    [_data({"choices": [{"delta": {"content": "@"}, "logprobs": LOGPROBS}]}).replace(b"77", b"#")],
    [b"id: #\n" + frame(content="@"), _data({"#": 1, "choices": [{"delta": {"content": "@", "note": "#"}}]})],
    [_event("content_block_delta", {"type": f"{field}_delta", field: "@"}) for field in ("thinking", "text")],
    [_event(f"response.{kind}.delta", "@") for kind in ("reasoning_text", "reasoning_summary_text", "output_text")],
]


def stream(rng):
    frames, oddness, period = [], rng.choice([0, 0, 0.01, 0.2]), rng.choice([1, 70, 10**6])
    for model in rng.choice(MODELS):
        for n in range(rng.choice([1, 40, 300])):
            text = json.dumps(rng.choice(TEXTS), ensure_ascii=rng.random() < 0.5)[1:-1]
            text = rng.choice(RAW) if rng.random() < oddness else text
            made = model.replace(b"#", b"%d" % (n // period)).replace(b"@", text.encode(errors="surrogateescape"))
            frames.append(rng.choice(ODD) if rng.random() < oddness else made)
    if not frames[0].startswith(b"event"):
        frames += [frame("stop"), b"data: [DONE]\n\n"][: rng.randrange(3)]
    return [data.replace(b"\n", b"\r\n") for data in frames] if rng.random() < 0.2 else frames


def cut(rng, frames):
    """Join some frames, and cut some anywhere."""
    joined, share = b"".join(frames), rng.choice([0, 0.01, 0.7])
    ends = {end for end in accumulate(map(len, frames)) if rng.random() >= share}
    ends |= {rng.randrange(len(joined)) for _ in range(rng.choice([0, 0, 3, 2 * len(frames)]))}
    return [joined[start:stop] for start, stop in pairwise(sorted(ends | {0, len(joined)}))]


def pieces(channel):
    return list(zip(channel.times, channel.pieces(), channel.sizes(), strict=True))


def facts(reads, times=None):
    reply = parse(Record(times=times or list(range(len(reads))), parts=reads))
    choices = {
        n: (
            *map(pieces, (it.content, it.reasoning)),
            it.calls,
            it.silent_tokens,
            it.empty_chunks,
            it.ids,
            it.running,
            it.shown,
            it.finish_ns,
        )
        for n, it in reply.choices.items()
    }
    return asdict(reply) | {"choices": choices}


@pytest.mark.parametrize("seed", range(2))
def test_any_cutting_gives_the_same_reply(seed):
    rng = random.Random(seed)
    streams = [responses_stream(*TEXTS), messages_stream(*TEXTS), *(stream(rng) for _ in range(50))]
    for frames in streams:
        whole, reads = facts([b"".join(frames)]), cut(rng, frames)
        assert facts(reads, [0] * len(reads)) == whole


def taken_in_runs(monkeypatch):
    """Return a list that gets the number of frames in each run."""
    runs, add_packed = [], Channel.add_packed
    monkeypatch.setattr(Channel, "add_packed", lambda *given: (runs.append(len(given[2]) // 8), add_packed(*given)))
    return runs


@pytest.mark.parametrize("seed", range(2))
def test_runs_equal_the_general_path(seed, monkeypatch):
    rng, runs = random.Random(seed), taken_in_runs(monkeypatch)
    cases = [cut(rng, stream(rng)) for _ in range(150)]
    # Broken strings that may make whole ones when they are decoded side by side.
    for pair in list(product(RAW, RAW))[seed::2]:
        texts = [text.encode(errors="surrogateescape") for text in (*"ab" * 4, *pair, "a")]
        cases.append([frame(content="@").replace(b"@", text) for text in texts])
    fast = list(map(facts, cases))
    assert sum(runs) > 5000
    runs.clear()
    without_extension(monkeypatch)
    for reads, found in zip(cases, fast, strict=True):
        assert found == facts(reads)
    assert not runs


@pytest.mark.parametrize("kind", [0, 1, 2, 4, 5, 6, 8])
@pytest.mark.parametrize("ragged", [False, True])
def test_usual_streams_are_taken_in_runs(kind, ragged, monkeypatch):
    runs = taken_in_runs(monkeypatch)
    frames = [it.replace(b"#", b"%d" % n).replace(b"@", b" %d" % n) for it in MODELS[kind] for n in range(1, 91)]
    joined = b"".join(frames)
    facts([joined[at : at + 333] for at in range(0, len(joined), 333)] if ragged else frames)
    assert sum(runs) >= len(frames) - 2 * len(MODELS[kind])


def test_runs_equal_the_general_path_on_frames_with_a_changed_byte(monkeypatch):
    rng, cases = random.Random(0), []
    for _ in range(1500):
        model = rng.choice(rng.choice(MODELS))
        frames = [model.replace(b"#", b"%d" % n).replace(b"@", b"\\u00e9 \xc3\xa9") for n in range(8, 28)]
        changed = bytearray(frames[at := rng.randrange(len(frames))])
        changed[rng.randrange(len(changed))] = rng.choice(b'"\\{}:,01 \n\re.\xff-[]')
        frames[at : at + rng.choice([1, 5])] = [bytes(changed)] * 3
        cases.append(cut(rng, frames))
    fast = list(map(facts, cases))
    without_extension(monkeypatch)
    assert [reads for reads, found in zip(cases, fast, strict=True) if found != facts(reads)] == []


@pytest.mark.parametrize("field", ["content", "refusal", "tool_calls", "function_call"])
def test_a_null_that_becomes_a_number_starts_no_run(field, monkeypatch):
    reads = [frame(reasoning=" a", **{field: value}) for value in (None, 40, 41)]
    fast = facts(reads)
    without_extension(monkeypatch)
    assert fast == facts(reads) and fast["problem"]


def test_no_value_of_the_wrong_type_raises():
    def spoil(value):
        if rng.random() < 0.1:
            return rng.choice([None, 0, -1.5, True, "", "\ud800", [], [7], [{}], {}, {"type": []}])
        if isinstance(value, dict):
            return {name: spoil(item) for name, item in value.items()}
        return list(map(spoil, value)) if isinstance(value, list) else value

    rng = random.Random(0)
    sglang = [_data({"text": " a", "meta_info": {"completion_tokens": 1}})]
    for frames in (responses_stream(" a", " b"), messages_stream(" a", " b"), ODD[:10], sglang):
        values = list(map(json.loads, sse.split(b"".join(frames)).data))
        for _ in range(300):
            reply = parse(Record(times=list(range(len(values))), parts=[_data(spoil(value)) for value in values]))
            for choice in reply.choices.values():
                texts = [channel.joined() for channel in (choice.reasoning, choice.content, *choice.call_parts())]
                assert sum(choice.chunks()[1]) == len("".join(texts).encode(errors="surrogatepass"))


def test_a_choice_keeps_its_content_as_it_came_only_if_an_echo_was_removed():
    record = Record(times=[1, 2], parts=[_data({"choices": [{"text": text}]}) for text in ("Say", " hi a")])
    [echoed] = parse(record, {"prompt": "Say hi", "echo": True}).choices.values()
    [other] = parse(record, {"prompt": "Count", "echo": True}).choices.values()
    assert (pieces(echoed.content), pieces(echoed.with_echo)) == ([(2, " a", 2)], pieces(other.content))
    assert other.with_echo is None


def test_merged_chunks_are_the_sums_by_time():
    rng = random.Random(0)
    for _ in range(300):
        lists = [(sorted(rng.choices(range(12), k=n)), rng.choices(range(5), k=n)) for n in rng.choices(range(5), k=2)]
        pairs = [pair for times, sizes in lists for pair in zip(times, sizes, strict=True)]
        times = sorted({time for time, _ in pairs})
        sizes = [sum(size for at, size in pairs if at == time) for time in times]
        assert list(map(list, merge_chunks(lists))) == [times, sizes]


def test_a_reply_is_whole_only_from_its_ending_on():
    text, other = frame(content='"finish_reason":"stop" data: [DONE]'), frame(content=" a", index=1)
    for frames in (
        [text] * 9 + [frame("stop")],
        messages_stream(*TEXTS),
        responses_stream(*TEXTS),
        [b'{"choices', b'":[]}'],
    ):
        assert [is_whole(b"".join(frames[:n])) for n in range(len(frames) + 1)] == [False] * len(frames) + [True]
    assert not is_whole(text + other + frame("stop") + other)


@pytest.mark.parametrize("api", ["sglang", "chat", "lines"])
def test_cumulative_frames_are_read_in_memory_that_grows_with_their_text(api):
    words, reads = [f" w{n}" * 4 for n in range(2500)], []
    for made, text in enumerate(accumulate(words), 1):
        values = {
            "sglang": {"text": text, "meta_info": {"completion_tokens": made}},
            "lines": {"response": text, "done": False},
        }
        data = _data(values.get(api, {"choices": [{"delta": {"content": text}}]}))
        reads.append(data[6:-1] if api == "lines" else data)
    record = Record(folded=wire.fold(list(range(len(reads))), reads), cancelled=True)
    tracemalloc.start()
    content = parse(record).choices[0].content
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (content.pieces(), list(content.times)) == (words, list(range(len(words))))
    assert peak < record.folded.size / 8
