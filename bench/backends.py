"""Print the table of backend by model family for docs/performance.md. Run nothing beside it.

    python -m bench.backends [--multilingual] [MODEL...]

A figure is MB of UTF-8 per CPU-second on one core, through `TokenCounter.count`, with each text seen once.
"""

import argparse
import logging
import os
import statistics
import time

from bench import corpus
from shards.pool import cores
from tests.models import model
from tokenlane import TokenCounter

FAMILIES = {
    "qwen3": "Qwen3",
    "deepseek-v3": "DeepSeek-V3",
    "llama-3.1": "Llama 3.1",
    "gpt-oss": "gpt-oss",
    "kimi-k2": "Kimi K2, K3",
    "gemma-3": "Gemma 3",
    "mistral-7b": "Mistral 7B",
    "smollm2": "SmolLM2",
    "gpt2": "GPT-2",
    "bert": "BERT",
    "t5": "T5",
}
# Texts in a round. The reference gets fewer, since it takes tens of times as long.
TEXTS = {"native": 500, "fastokens": 500, "basetenkenizer": 500, "reference": 50}
CHARS, ROUNDS = 4000, 5


def measure(name, backend, rounds):
    """Return the median speed, the seconds of loading and the first round's counts, or None if the backend gave way."""
    start = time.process_time()
    counter = TokenCounter(model(name), backend=backend, no_cache=True)
    load_s = time.process_time() - start
    if counter.backend != backend:
        return None
    speeds, counts = [], []
    for texts in (texts[: TEXTS[backend]] for texts in rounds):
        start = time.process_time()
        counts += counter.count(texts)
        speeds.append(len("".join(texts).encode()) / 1e6 / (time.process_time() - start))
    return statistics.median(speeds), load_s, counts[: min(TEXTS.values())]


def main():
    parser = argparse.ArgumentParser(description="Measure each backend on each model family.")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: {' '.join(FAMILIES)}")
    parser.add_argument("--multilingual", action="store_true", help="Chinese, Russian and accented text, not English")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - FAMILIES.keys():
        parser.error(f"unknown model {unknown.pop()}")
    os.environ |= {"RAYON_NUM_THREADS": "1", "FASTOKENS_BPE_THREADS": "1"}
    cores.pin(cores.allowed()[:1])
    logging.getLogger("tokenlane").setLevel(logging.ERROR)
    make = corpus.multilingual if arguments.multilingual else corpus.prose
    size = max(TEXTS.values())
    rounds = [[make(CHARS, round * size + n) for n in range(size)] for round in range(ROUNDS)]
    print(f"| Model | {' | '.join(TEXTS)} | Loading by default, s |\n|---|{'--:|' * (len(TEXTS) + 1)}")
    for name in arguments.models or FAMILIES:
        results = [measure(name, backend, rounds) for backend in TEXTS]
        default, reference = results[0] or results[1] or results[-1], results[-1]
        if any(result and result[2] != reference[2] for result in results):
            raise SystemExit(f"{name}: the backends' counts differ")
        cells = [f"{result[0]:.{result[0] < 10:d}f}" if result else "–" for result in results]
        print(f"| {FAMILIES[name]} | {' | '.join(cells)} | {default[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
