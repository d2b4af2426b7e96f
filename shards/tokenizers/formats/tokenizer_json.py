"""A `tokenizer.json`, as the tokenizers library writes it."""

from pathlib import Path
from typing import Any

from shards.options import read_object
from shards.tokenizers.contents import Contents
from shards.tokenizers.folder import Folder
from shards.tokenizers.vocabulary import Pipeline


def load(file: Path, folder: Folder) -> Contents:
    spec = read_object(file, "the tokenizer file")
    vocabulary = Pipeline(spec, list(folder.declared.values()), folder.special)
    leading, trailing = framing(spec.get("post_processor"))
    return Contents(
        family="tokenizer.json", vocabulary=vocabulary, variables=folder.variables, leading=leading, trailing=trailing
    )


def framing(processor: Any) -> tuple[int, int]:
    """Return how many tokens a post-processor puts before a text, and how many after it."""
    match processor:
        case {"type": "Sequence", "processors": stages}:
            counts = [framing(stage) for stage in stages]
            return sum(before for before, _ in counts), sum(after for _, after in counts)
        case {"single": list(parts), "special_tokens": tokens}:
            sides, after = [0, 0], False
            for part in parts:
                if "Sequence" in part:
                    after = True
                elif token := tokens.get(part["SpecialToken"]["id"]):
                    sides[after] += len(token["ids"])
            return sides[0], sides[1]
        case {"cls": _, "sep": _}:  # BERT's and RoBERTa's
            return 1, 1
    return 0, 0
