"""Print a runner's memory in MB. Each measurement needs a process of its own.

python -m bench.memory streams          its growth with 2,000 open streams of 1,000 frames
python -m bench.memory API TOKENS       its peak as it records and counts one reply in cumulative frames
"""

import json
import sys
from pathlib import Path

from bench import corpus
from tests.models import model
from tokenlane import Aggregator

FRAME = (
    b'data: {"id":"chatcmpl-%032d","object":"chat.completion.chunk","created":1798195254,"model":"m","choices":[{'
    b'"index":0,"delta":{"content":"%b"},"logprobs":null,"finish_reason":null,"token_ids":null}]}\n\n'
)


def megabytes(name):
    return int(Path("/proc/self/status").read_text().partition(name)[2].split()[0]) / 1000


def streams(aggregator):
    words = [f" {word}".encode() for word in corpus.prose(100_000, 0).split() if word.isalpha()]
    bodies = [{"messages": [{"role": "user", "content": corpus.prose(4000, number)}]} for number in range(2000)]
    before = megabytes("VmRSS:")
    requests = list(map(aggregator.request, bodies))
    for step in range(1000):
        for number, request in enumerate(requests):
            request.feed(FRAME % (number, words[number + step]), (number + 10**13) + step * 20_000_000)
    return megabytes("VmRSS:") - before


def cumulative(aggregator, api, tokens):
    """Each frame has all the text so far, and comes in reads of at most 64 KB. SGLang's has all the ids too."""
    text, words = "", [f" {word}" for word in ("the", "of", "and", "to", "in", "is", "that")]
    request = aggregator.request(
        {"text": "Hi"} if api == "sglang" else {"messages": [{"role": "user", "content": "Hi"}]}
    )
    for made in range(1, tokens + 1):
        text += words[made * made % 7]
        ending = "length" if made == tokens else None
        frame = {"choices": [{"delta": {"content": text}, "finish_reason": ending}]}
        if api == "sglang":
            facts = {"prompt_tokens": 1, "completion_tokens": made, "finish_reason": ending and {"type": ending}}
            frame = {"text": text, "output_ids": list(range(10_000, 10_000 + made)), "meta_info": facts}
        data = f"data: {json.dumps(frame)}\n\n".encode()
        for at in range(0, len(data), 1 << 16):
            request.feed(data[at : at + (1 << 16)])
    request.finish()
    assert aggregator.drain().metrics.osl.total == tokens
    return megabytes("VmHWM:")


def main(what, tokens=None):
    with Aggregator(model("qwen3"), shards=0, drain_on_exit=False) as aggregator:
        print(streams(aggregator) if what == "streams" else cumulative(aggregator, what, int(tokens)))


if __name__ == "__main__":
    main(*sys.argv[1:])
