"""Seeded properties: cuts change nothing, and each fast path equals the general one."""

import json
import random
from itertools import accumulate, pairwise, product

import pytest

from aggregator.model.record import Record
from aggregator.model.reply import merge_chunks
from aggregator.streams import openai, plain, repeats, sse
from aggregator.streams.parse import is_whole, parse
from tests.aggregator.streams.events import messages_stream, responses_stream
from tests.support import frame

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


# Each has an @ for its text, and may have a # for a number that changes.
MODELS = [
    [frame(reasoning_content="@", content=None), frame(content="@")],
    [frame(reasoning="@", content=""), frame(reasoning="@", reasoning_content="@"), frame(content="@", role="x")],
    [frame(content="@", usage={"prompt_tokens": 3, "completion_tokens": "#"}).replace(b'"#"', b"#")],
    [_data({"note": {"text": "@"}, "choices": [{"text": "same"}]}), _data({"choices": [{"text": "@"}], "id": "#"})],
    [frame(content="@").replace(b"null}\n", b'null, "obfuscation": "#@", "created": 1#}\n')],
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
            it.finished,
        )
        for n, it in reply.choices.items()
    }
    return vars(reply) | {"choices": choices}


@pytest.mark.parametrize("seed", range(4))
def test_any_cutting_gives_the_same_reply(seed):
    rng = random.Random(seed)
    streams = [responses_stream(*TEXTS), messages_stream(*TEXTS), *(stream(rng) for _ in range(50))]
    for frames in streams:
        whole, reads = facts([b"".join(frames)]), cut(rng, frames)
        assert facts(reads, [0] * len(reads)) == whole


@pytest.mark.parametrize("seed", range(4))
def test_the_fast_paths_equal_the_general_one(seed, monkeypatch):
    rng, used = random.Random(seed), set()
    cases = [cut(rng, stream(rng)) for _ in range(100)]
    # Broken strings that may make whole ones when they are decoded side by side.
    for pair in list(product(RAW, RAW))[seed::4]:
        texts = [text.encode(errors="surrogateescape") for text in (*"a" * 40, *pair, "a")]
        cases.append([frame(content="@").replace(b"@", text) for text in texts])

    def spy(module, name):
        inner = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: (result := inner(*given), result and used.add(name))[0])

    for module, name in ((sse, "split_regular"), (plain, "add_run"), (repeats._native, "scan")):
        spy(module, name)
    fast = list(map(facts, cases))
    assert used == {"split_regular", "add_run", "scan"}
    monkeypatch.setattr(repeats, "AVAILABLE", False)
    assert fast == list(map(facts, cases))  # as without a compiler
    for module, name in ((sse, "split_regular"), (openai, "shape"), (plain, "event")):
        monkeypatch.setattr(module, name, lambda *_: None)
    used.clear()
    for reads, found in zip(cases, fast, strict=True):
        assert found == facts(reads)
    assert not used


def test_the_scanner_equals_the_parser_on_frames_with_a_changed_byte(monkeypatch):
    rng, cases = random.Random(0), []
    for _ in range(1500):
        model = rng.choice(rng.choice(MODELS))
        frames = [model.replace(b"#", b"%d" % n).replace(b"@", b"\\u00e9 \xc3\xa9") for n in range(8, 28)]
        changed = bytearray(frames[at := rng.randrange(len(frames))])
        changed[rng.randrange(len(changed))] = rng.choice(b'"\\{}:,01 \n\re.\xff')
        frames[at : at + rng.choice([1, 5])] = [bytes(changed)] * 3
        cases.append(cut(rng, frames))
    fast = list(map(facts, cases))
    monkeypatch.setattr(repeats, "AVAILABLE", False)
    assert [reads for reads, found in zip(cases, fast, strict=True) if found != facts(reads)] == []


def test_no_value_of_the_wrong_type_raises():
    def spoil(value):
        if rng.random() < 0.1:
            return rng.choice([None, 0, -1.5, True, "", "\ud800", [], [7], [{}], {}, {"type": []}])
        if isinstance(value, dict):
            return {name: spoil(item) for name, item in value.items()}
        return list(map(spoil, value)) if isinstance(value, list) else value

    rng = random.Random(0)
    for frames in (responses_stream(" a", " b"), messages_stream(" a", " b"), ODD[:10]):
        values = list(map(json.loads, sse.split([0], [b"".join(frames)]).data))
        for _ in range(300):
            reply = parse(Record(times=list(range(len(values))), parts=[_data(spoil(value)) for value in values]))
            for choice in reply.choices.values():
                texts = [channel.joined() for channel in (choice.reasoning, *choice.answers())]
                assert sum(choice.chunks()[1]) == len("".join(texts).encode(errors="surrogatepass"))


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
