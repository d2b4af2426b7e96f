"""Kimi's vocabulary (K2 to K3), read without the model's code."""

from shards.errors import BadTokenizer
from shards.tokenizers import patterns
from shards.tokenizers.contents import Contents
from shards.tokenizers.folder import Folder
from shards.tokenizers.formats import ranks
from shards.tokenizers.vocabulary import Ranks

FILE = "tiktoken.model"
_RANKS = 163_584
_CONTROLS = 256


def is_kimi(folder: Folder) -> bool:
    """Other models ship a `tiktoken.model` too, with another pattern and no cuts."""
    if not (folder.path / FILE).exists():
        return False
    if folder.has_code:
        return any(name in str(folder.config["auto_map"]) for name in ("tokenization_kimi.", "tokenization_moonshot."))
    return folder.tokenizer_class == "TikTokenTokenizer" or not (folder.path / "tokenizer.json").exists()


def load(folder: Folder) -> Contents:
    path = folder.path / FILE
    named = {index: token["content"] for index, token in folder.declared.items()}
    tokens = ranks.read(path)
    ids = range(len(tokens), len(tokens) + _CONTROLS)
    if len(tokens) != _RANKS and (min(named, default=-1) != ids[0] or max(named) not in ids):
        raise BadTokenizer(
            f"{path} has {len(tokens):,} tokens, not Kimi's {_RANKS:,}: it is cut short; download it again"
        )
    if not named:
        raise BadTokenizer(
            f"{folder.path} has no tokenizer_config.json that names Kimi's special tokens; add the model's"
        )
    vocabulary = Ranks(tokens, patterns.KIMI, {named.get(index, f"<|reserved_token_{index}|>"): index for index in ids})
    return Contents(family="kimi", vocabulary=vocabulary, variables=folder.variables, named=list(named.values()))
