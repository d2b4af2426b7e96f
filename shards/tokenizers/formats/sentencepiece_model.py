"""SentencePiece's `tokenizer.model`, and Mistral's `tokenizer.model.v3` and the like, which are the same format."""

import codecs
import re
from pathlib import Path
from typing import Any

from shards.errors import BadTokenizer
from shards.options import read_object
from shards.tokenizers.contents import Contents
from shards.tokenizers.folder import Folder
from shards.tokenizers.formats import scored
from shards.tokenizers.pieces import CONTROL, UNKNOWN


def load(file: Path, folder: Folder) -> Contents:
    model = _read(file)
    trainer = model.trainer_spec
    pieces = {piece.piece: index for index, piece in enumerate(model.pieces)}
    added = {
        index: scored.added(index, piece.piece, True)
        for index, piece in enumerate(model.pieces)
        if piece.type in (CONTROL, UNKNOWN)
    }
    version = re.search(r"\.model\.(v\d\w*)$", file.name)
    if not version:  # mistral-common reads no config
        added |= _declared(folder, pieces, added)
    roles = {"bos_token": trainer.bos_piece, "eos_token": trainer.eos_piece, "unk_token": trainer.unk_piece}
    variables = {role: name for role, name in roles.items() if name in pieces} | folder.variables
    return Contents(
        family="sentencepiece",
        vocabulary=scored.vocabulary(model, list(added.values())),
        variables=variables,
        leading=int(bool(version) or ("bos_token" in variables and folder.config.get("add_bos_token") is not False)),
        trailing=int(not version and bool(folder.config.get("add_eos_token"))),
        mistral_file=str(file) if version else None,
        settings={"version": version[1]} if version else {},
    )


def _read(file: Path) -> Any:
    from google.protobuf.message import DecodeError

    model = scored.new_model()
    try:
        model.ParseFromString(file.read_bytes().removeprefix(codecs.BOM_UTF8))
        whole = model.HasField("normalizer_spec")  # it follows the pieces
    except DecodeError:
        whole = False
    if not whole:
        raise BadTokenizer(f"{file} is cut short or is not a SentencePiece model; download it again")
    return model


def _declared(folder: Folder, pieces: dict[str, int], controls: dict[int, Any]) -> dict[int, dict[str, Any]]:
    """Return the tokens that the config adds or calls special. The library matches its own ordinary pieces."""
    declared = folder.declared
    special = folder.special
    if not declared and (older := folder.path / "added_tokens.json").exists():
        declared = {index: {"content": name} for name, index in read_object(older, "the added tokens").items()}
    declared = {pieces[name]: {"content": name} for name in special if name in pieces} | declared
    found = {}
    for index, token in declared.items():
        is_special = bool(token.get("special")) or token["content"] in special
        if is_special or index in controls or token["content"] not in pieces:
            strips = {flag: bool(token.get(flag)) for flag in ("lstrip", "rstrip")}
            found[index] = scored.added(index, token["content"], is_special) | strips
    return found
