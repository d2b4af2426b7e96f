"""What an adapter or the proxy records: each request's body, and the raw frames of its reply. A frame has one token."""

import functools
import json
import random
from itertools import accumulate, pairwise, takewhile

from tokenizers import Tokenizer

from bench import corpus
from tests.models import model

TOKENS, TURNS = 1024, 25


@functools.cache
def _vocabulary():
    """Return each token's text as JSON, the tokens that are whole text, and the tokens of some megabytes of code."""
    engine = Tokenizer.from_file(f"{model('qwen3')}/tokenizer.json")
    texts = engine.decode_batch([[id] for id in range(engine.get_vocab_size(False))])
    source = corpus.source().encode("ascii", "ignore").decode()
    parts = [source[at : at + 20_000] for at in range(0, len(source), 60_000)]
    code = [id for found in engine.encode_batch_fast(parts, add_special_tokens=False) for id in found.ids]
    return [json.dumps(it, ensure_ascii=False) for it in texts], [it for it in texts if it and "\ufffd" not in it], code


def _reply(rng, tokens, extra=lambda made: ""):
    """Return vLLM's frames for some code. `extra` gives more fields for each."""
    quoted, _, code = _vocabulary()
    at = rng.randrange(len(code) - tokens)
    envelope = f'"id":"chatcmpl-{rng.getrandbits(128):032x}","object":"chat.completion.chunk","created":1798195254'
    start = f'data: {{{envelope},"model":"m","choices":[{{"index":0,"delta":{{'
    rest = '"logprobs":null,"finish_reason":null,"token_ids":null}]'
    made = enumerate(code[at : at + tokens], 1)
    frames = [f'{start}"content":{quoted[id]}}},{rest}{extra(number)}}}\n\n'.encode() for number, id in made]
    return [*frames, f'{start}}},"finish_reason":"length"}}]}}\n\ndata: [DONE]\n\n'.encode()]


def _random_prompt(rng, tokens):
    return {"messages": [{"role": "user", "content": "".join(rng.choices(_vocabulary()[1], k=tokens))}]}


def plain(count, seed, isl=1024):
    rng = random.Random(seed)
    return [(_random_prompt(rng, isl), _reply(rng, TOKENS)) for _ in range(count)]


def usage(count, seed):
    """With vLLM's running usage in each frame."""
    rng, form = random.Random(seed), ',"usage":{{"prompt_tokens":1024,"total_tokens":{},"completion_tokens":{}}}'
    extras = [form.format(1024 + made, made) for made in range(TOKENS + 1)]
    return [(_random_prompt(rng, 1024), _reply(rng, TOKENS, extras.__getitem__)) for _ in range(count)]


def padded(count, seed):
    """With OpenAI's random padding in each frame."""
    rng = random.Random(seed)
    pads = [f',"obfuscation":"{"".join(rng.choices("abcdefghXYZ012", k=rng.randint(1, 14)))}"' for _ in range(997)]
    extras = [lambda made, number=number: pads[(number + made) % 997] for number in range(count)]
    return [(_random_prompt(rng, 1024), _reply(rng, TOKENS, extra)) for extra in extras]


def agents(count, seed):
    """Interleaved conversations. Each turn adds 3,000 characters of code, and a reply of 256 frames."""
    rng, source, exchanges = random.Random(seed), corpus.source(), []
    histories = [[] for _ in range(count // TURNS)]
    for _ in range(TURNS):
        for history in rng.sample(histories, len(histories)):
            at, frames = rng.randrange(len(source) - 3000), _reply(rng, 256)
            history.append({"role": "user", "content": source[at : at + 3000]})
            exchanges.append(({"messages": history[:]}, frames))
            texts = (json.loads(frame[6:])["choices"][0]["delta"]["content"] for frame in frames[:-1])
            history.append({"role": "assistant", "content": "".join(texts)})
    return exchanges


def ragged(frames, rng):
    """Return the same bytes as reads of 100 to 700."""
    data = b"".join(frames)
    ends = takewhile(lambda end: end < len(data), accumulate(rng.choices(range(100, 701), k=len(data) // 100)))
    return [data[start:stop] for start, stop in pairwise([0, *ends, len(data)])]


def with_times(exchanges, seed):
    """Reads come 20 ms apart, give or take a few, as they do from a real server."""
    rng = random.Random(seed)
    gaps = [int(rng.gauss(20e6, 2e6)) for _ in range(1 << 16)]
    starts = range(10**13, 10**14, 40_000_000)
    return [
        (body, reads, list(accumulate(rng.choices(gaps, k=len(reads)), initial=start)))
        for (body, reads), start in zip(exchanges, starts, strict=False)
    ]


def record(aggregator, timed_exchanges):
    """The times are made up. Passing one costs about what `feed` otherwise spends on reading the clock."""
    for number, (body, reads, (start, *times)) in enumerate(timed_exchanges):
        request = aggregator.request(body, id=number, t_ns=start)
        for read, time in zip(reads, times, strict=True):
            request.feed(read, time)
        request.finish(t_ns=times[-1])
