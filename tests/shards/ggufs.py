"""GGUF files with no weights, written by llama.cpp's own package."""

import json
from pathlib import Path

import gguf

from tests.models import model


def write(path, tokenizer, endianess=gguf.GGUFEndian.LITTLE, **values):
    """`tokenizer` has the keys under `tokenizer.ggml`, and `values` any others. None leaves a key out."""
    writer = gguf.GGUFWriter(path, "llama", endianess=endianess)
    adders = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32, list: writer.add_array}
    for key, value in ({f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()} | values).items():
        if value is not None:
            adders[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def converted(spec, pre):
    """Return a byte-level tokenizer.json's keys, as llama.cpp's converter writes them."""
    kinds = {token["content"]: 3 if token["special"] else 4 for token in spec["added_tokens"]}
    ids = spec["model"]["vocab"] | {token["content"]: token["id"] for token in spec["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in spec["model"]["merges"]]
    types = [kinds.get(token, 1) for token in tokens]
    return {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": types, "merges": merges}


def tiny(path, changes=None, **values):
    """Write the tiny tokenizer, whose ids 0 and 1 are <|im_start|> and <|im_end|>."""
    spec = json.loads(Path(model("tiny"), "tokenizer.json").read_text())
    return write(path, converted(spec, "qwen2") | {"bos_token_id": 0, "eos_token_id": 1} | (changes or {}), **values)


def scored(pieces):
    """Return the keys of a vocabulary like Llama 2's, with a score for each of `pieces`."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    types = [2, 3, 3, *[6] * 256, *[1] * len(pieces)]
    return {"model": "llama", "tokens": tokens, "token_type": types, "scores": [*[0.0] * 259, *pieces.values()]}
