"""Kimi's vocabulary (K2 to K3), read without the model's code."""

import base64
from pathlib import Path
from typing import Any

from shards.errors import BadTokenizer
from shards.options import read_text
from shards.tokenizers.vocabulary import Ranks

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RANKS = 163_584
_CONTROLS = 256


def is_kimi(folder: Path, config: dict[str, Any]) -> bool:
    """Other models ship a `tiktoken.model` too, with another pattern and no cuts."""
    if not (folder / "tiktoken.model").exists():
        return False
    if "auto_map" in config:
        return "tokenization_kimi." in str(config["auto_map"]) or "tokenization_moonshot." in str(config["auto_map"])
    return config.get("tokenizer_class") == "TikTokenTokenizer" or not (folder / "tokenizer.json").exists()


def load(folder: Path, named: dict[int, str]) -> Ranks:
    # Not tiktoken's own reader, which caches by path and so misses a changed file.
    path = folder / "tiktoken.model"
    words = read_text(path, "the vocabulary").split()
    try:
        pairs = zip(words[::2], words[1::2], strict=True)
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
    except ValueError:
        raise BadTokenizer(f"{path} is cut short or is not a tiktoken vocabulary; download it again") from None
    ids = range(len(ranks), len(ranks) + _CONTROLS)
    if len(ranks) != _RANKS and (min(named, default=-1) != ids[0] or max(named) not in ids):
        raise BadTokenizer(
            f"{path} has {len(ranks):,} tokens, not Kimi's {_RANKS:,}: it is cut short; download it again"
        )
    if not named:
        raise BadTokenizer(f"{folder} has no tokenizer_config.json that names Kimi's special tokens; add the model's")
    return Ranks(ranks, PATTERN, {named.get(index, f"<|reserved_token_{index}|>"): index for index in ids})
