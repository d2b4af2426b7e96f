"""A `tokenizer.json`, as the tokenizers library writes it."""

from collections.abc import Container
from pathlib import Path
from typing import Any

import msgspec

from shards.options import read_object
from shards.text import Json
from shards.tokenizers.contents import Contents
from shards.tokenizers.folder import Folder
from shards.tokenizers.vocabulary import LARGE, Pipeline


def load(file: Path, folder: Folder) -> Contents:
    spec = _decoded(read_object(file, "the tokenizer file", msgspec.Raw), ["model"])
    spec["model"] = _decoded(msgspec.json.decode(spec["model"], type=dict[str, msgspec.Raw]), LARGE)
    vocabulary = Pipeline(spec, list(folder.declared.values()), folder.special)
    leading, trailing = framing(spec.get("post_processor"))
    return Contents(
        family="tokenizer.json", vocabulary=vocabulary, variables=folder.variables, leading=leading, trailing=trailing
    )


def _decoded(fields: dict[str, msgspec.Raw], but: Container[str]) -> Json:
    return {key: value if key in but else msgspec.json.decode(value) for key, value in fields.items()}


def framing(processor: Any) -> tuple[int, int]:
    """Return how many tokens a post-processor puts before a text, and how many after it."""
    match processor:
        case {"type": "Sequence", "processors": stages}:
            counts = [framing(stage) for stage in stages]
            return sum(before for before, _ in counts), sum(after for _, after in counts)
        case {"single": list(parts), "special_tokens": tokens}:
            sizes = [0]  # of what is before the text, and then of what is after it
            for part in parts:
                if "Sequence" in part:
                    sizes.append(0)
                elif token := tokens.get(part["SpecialToken"]["id"]):
                    sizes[-1] += len(token["ids"])
            return sizes[0], sum(sizes[1:])
        case {"cls": _, "sep": _}:  # BERT's and RoBERTa's
            return 1, 1
    return 0, 0
