"""Write the tables and the first inputs of the fuzzers: `python -m tests.fuzz.seeds FOLDER`."""

import sys
from pathlib import Path

from shards.engines import probes
from shards.engines.native import compiler, grammars
from tests.models import SHARED, model
from tests.support import frame
from tokenlane import TokenCounter


def main(folder):
    for name in ("models", "kernel", "loader", "scanner"):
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
    (folder / "scanner/0").write_bytes(b"".join(it[:-1] for it in frames))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
