"""Spell a tokenizer.json as the fast engines need it, with the same meaning."""

import msgspec

from shards.tokenizers.vocabulary import Pipeline


def json(vocabulary: Pipeline) -> str:
    """Name the model's type where the file leaves it out, as GPT-4o's does. Only a BPE model has merges."""
    if "type" in vocabulary.model or "merges" not in vocabulary.model:
        return vocabulary.json
    parts: dict[str, object] = {**msgspec.json.decode(vocabulary.json, type=dict[str, msgspec.Raw])}
    return msgspec.json.encode(parts | {"model": {"type": "BPE", **vocabulary.model}}).decode()
