"""tiktoken's file format: a line for each token, with its bytes in base64 and its rank."""

import base64
from pathlib import Path

from shards.errors import BadTokenizer
from shards.options import read_text


def read(path: Path) -> dict[bytes, int]:
    # Not tiktoken's own reader, which caches by path and so misses a changed file.
    words = read_text(path, "the vocabulary").split()
    try:
        pairs = zip(words[::2], words[1::2], strict=True)
        return {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
    except ValueError:
        cause = "is cut short or is not a tiktoken vocabulary; download it again"
        if "https://git-lfs.github.com/spec/v1" in words[:2]:
            cause = "is a Git LFS pointer, not the tokenizer; run git lfs pull"
        raise BadTokenizer(f"{path} {cause}") from None
