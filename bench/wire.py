"""What an adapter or the proxy records in the commonest benchmark: random tokens in, and 1,024 raw frames out."""

import functools
import json
import random

from tokenizers import Tokenizer

from bench import corpus
from tests.models import model

# Each shape's frames, and its prompt's tokens.
SHAPES = {"plain": ("plain", 1024), "usage": ("usage", 1024), "padded": ("padded", 1024), "plain 8k": ("plain", 8192)}
TOKENS, _REPLY_CHARS = 1024, 7000


@functools.cache
def _tokens():
    engine = Tokenizer.from_file(f"{model('qwen3')}/tokenizer.json")
    texts = engine.decode_batch([[id] for id in range(engine.get_vocab_size(False))])
    return (
        engine,
        [json.dumps(text, ensure_ascii=False) for text in texts],
        [it for it in texts if it and "\ufffd" not in it],
    )


def traffic(shape, count, seed):
    """Yield each request's body, and its frames: vLLM's, alone or with running usage or OpenAI's padding."""
    (engine, quoted, words), rng, (kind, isl) = _tokens(), random.Random(seed), SHAPES[shape]
    pads = ["".join(rng.choices("abcdefghXYZ012", k=rng.randint(1, 14))) for _ in range(997)]
    for number in range(count):
        at = (seed * count + number) * _REPLY_CHARS % (len(corpus.source()) - _REPLY_CHARS)
        reply = corpus.source()[at : at + _REPLY_CHARS].encode("ascii", "ignore").decode()
        envelope = f'"id":"chatcmpl-{rng.getrandbits(128):032x}","object":"chat.completion.chunk","created":1798195254'
        start, frames = f'data: {{{envelope},"model":"m","choices":[{{"index":0,"delta":{{', []
        for made, id in enumerate(engine.encode(reply, add_special_tokens=False).ids[:TOKENS], 1):
            extra = f',"obfuscation":"{pads[(number + made) % 997]}"' if kind == "padded" else ""
            if kind == "usage":
                extra = f',"usage":{{"prompt_tokens":{isl},"total_tokens":{isl + made},"completion_tokens":{made}}}'
            rest = f'"logprobs":null,"finish_reason":null,"token_ids":null}}]{extra}}}'
            frames.append(f'{start}"content":{quoted[id]}}},{rest}\n\n'.encode())
        frames.append(f'{start}}},"finish_reason":"length"}}]}}\n\ndata: [DONE]\n\n'.encode())
        yield {"messages": [{"role": "user", "content": "".join(rng.choices(words, k=isl))}]}, frames


def record(aggregator, exchanges):
    """Frames come 20 ms apart, give or take a few, as they do from a real server."""
    rng = random.Random(0)
    gaps = [int(rng.gauss(20e6, 2e6)) for _ in range(TOKENS * 64)]
    for number, (body, frames) in enumerate(exchanges):
        request = aggregator.request(body, id=number, t_ns=(now := 10**13 + number * 40_000_000))
        for frame in frames:
            request.feed(frame, now := now + gaps[rng.getrandbits(16)])
        request.finish(t_ns=now)
