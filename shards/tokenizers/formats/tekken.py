"""Mistral's `tekken.json`: tiktoken ranks, whose ids come after those of the special tokens."""

import codecs
from pathlib import Path
from typing import Any

import msgspec

from shards.errors import BadTokenizer
from shards.tokenizers.contents import Contents
from shards.tokenizers.folder import Folder
from shards.tokenizers.vocabulary import Ranks

# Files up to v7 may list no special tokens, and then have these.
_FIRST_CONTROLS = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS]
    [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]
"""


class _Token(msgspec.Struct, gc=False):
    rank: int
    token_bytes: bytes


class _Control(msgspec.Struct):
    rank: int
    token_str: str


class _Config(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int
    version: str


class _TekkenFile(msgspec.Struct):
    config: _Config
    vocab: list[_Token]
    special_tokens: list[_Control] | None = None
    model_settings_builder: Any = None


def load(file: Path, folder: Folder) -> Contents:
    try:
        data = msgspec.json.decode(file.read_bytes().removeprefix(codecs.BOM_UTF8), type=_TekkenFile)
    except msgspec.DecodeError as error:
        raise BadTokenizer(f"{file} is cut short or is not a tekken.json ({error}); download it again") from None
    config = data.config
    first = config.default_num_special_tokens
    # The file lists more tokens than the model has.
    ranks = {token.token_bytes: first + token.rank for token in data.vocab[: config.default_vocab_size - first]}
    if list(ranks.values()) != list(range(first, config.default_vocab_size)):
        raise BadTokenizer(f"{file} lacks some of its {config.default_vocab_size:,} tokens; download it again")
    if data.special_tokens is not None:
        controls = {token.token_str: token.rank for token in data.special_tokens}
    elif int(config.version.removeprefix("v")) <= 7:
        controls = {name: index for index, name in enumerate(_FIRST_CONTROLS.split())}
    else:
        raise BadTokenizer(f"{file} lists no special tokens, which version {config.version} must; download it again")
    controls |= {f"<SPECIAL_{index}>": index for index in range(len(controls), first)}
    return Contents(
        family="tekken",
        vocabulary=Ranks(ranks, config.pattern, controls),
        variables={"bos_token": "<s>", "eos_token": "</s>"} | folder.variables,
        leading=1,
        mistral_file=str(file),
        settings={"version": config.version, "model_settings": data.model_settings_builder},
    )
