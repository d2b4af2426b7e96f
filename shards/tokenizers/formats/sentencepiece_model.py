"""SentencePiece's `tokenizer.model`, and Mistral's `tokenizer.model.v3` and the like, which are the same format."""

import codecs
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from shards.errors import BadTokenizer
from shards.text import Json
from shards.tokenizers.contents import Contents
from shards.tokenizers.folder import Folder
from shards.tokenizers.formats import scored
from shards.tokenizers.pieces import CONTROL, UNKNOWN
from shards.tokenizers.vocabulary import added_token


def load(file: Path, folder: Folder) -> Contents:
    model = _read(file)
    trainer = model.trainer_spec
    pieces = {piece.piece: index for index, piece in enumerate(model.pieces)}
    added = {
        index: added_token(index, piece.piece)
        for index, piece in enumerate(model.pieces)
        if piece.type in (CONTROL, UNKNOWN)
    }
    roles = {"bos_token": trainer.bos_piece, "eos_token": trainer.eos_piece, "unk_token": trainer.unk_piece}
    variables = {role: name for role, name in roles.items() if name in pieces} | folder.variables
    version = re.search(r"\.model\.(v\d\w*)$", file.name)
    if not version:  # mistral-common reads no config
        added |= _declared(folder, pieces, added)
    vocabulary = scored.vocabulary(model, list(added.values()))
    contents = Contents(family="sentencepiece", vocabulary=vocabulary, variables=variables, leading=1)
    if version:
        contents.mistral_file = str(file)
        contents.settings = {"version": version[1]}
    else:
        contents.leading = int("bos_token" in variables and folder.config.get("add_bos_token") is not False)
        contents.trailing = 1 if folder.config.get("add_eos_token") else 0
    return contents


def _read(file: Path) -> Any:
    from google.protobuf.message import DecodeError

    model = scored.new_model()
    with suppress(DecodeError):
        model.ParseFromString(file.read_bytes().removeprefix(codecs.BOM_UTF8))
        if model.HasField("normalizer_spec"):  # it follows the pieces
            return model
    raise BadTokenizer(f"{file} is cut short or is not a SentencePiece model; download it again")


def _declared(folder: Folder, pieces: dict[str, int], controls: dict[int, Any]) -> dict[int, Json]:
    """Return the tokens that the config adds or calls special. The library matches its own ordinary pieces."""
    special = folder.special
    declared = folder.declared or {
        index: {"content": name} for name, index in folder.read("added_tokens.json", "the added tokens").items()
    }
    declared = {pieces[name]: {"content": name} for name in special if name in pieces} | declared
    found = {}
    for index, token in declared.items():
        is_special = bool(token.get("special")) or token["content"] in special
        if is_special or index in controls or token["content"] not in pieces:
            strips = {flag: bool(token.get(flag)) for flag in ("lstrip", "rstrip")}
            found[index] = added_token(index, token["content"], is_special) | strips
    return found
