"""Write the tables and the first inputs of the fuzzers: `python -m tests.fuzz.seeds FOLDER`."""

import sys
from pathlib import Path

from aggregator.model import wire
from shards.engines import probes
from shards.engines.native import compiler, grammars
from tests.models import SHARED, model
from tests.support import frame
from tokenlane import TokenCounter


def main(folder):
    for name in ("models", "kernel", "loader", "fold", "unfold"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    names = ["small-nfc", "small-fallback", "small-kimi-k2", "smollm2", *["deepseek-v3"] * SHARED.exists()]
    for number, name in enumerate(names):
        vocabulary = TokenCounter(model(name))._binding.vocabulary
        library = "tiktoken" if "kimi" in name else "tokenizers"
        (folder / f"models/{number}").write_bytes(compiler.compile(vocabulary, grammars.recognize(vocabulary), library))
        for place, text in enumerate(probes.texts(vocabulary)[::3]):
            (folder / f"kernel/{number}-{place}").write_bytes(bytes([2 * number + place % 2]) + text.encode())
            (folder / f"loader/{number}-{place}").write_bytes(bytes([16 + number]) + bytes(5) + text.encode())
    frames = [frame(content=text, usage={"completion_tokens": n}) for n, text in enumerate(["a", "é😀", '"\n', "b"], 1)]
    numbers = [
        b'data: {"p": -0.%de-5, "bytes": [%d, 7], "text": "%b"}\r\n\r\n' % (n, n, b"word " * n) for n in (1, 2, 20, 21)
    ]
    for number, stream in enumerate([frames, numbers, [it[6:-1] for it in frames]]):
        (folder / f"fold/{number}").write_bytes(bytes([50 * number]) + b"".join(stream))
        (folder / f"unfold/{number}").write_bytes(bytes([number]) + wire.fold([0] * len(stream), stream).frames)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
