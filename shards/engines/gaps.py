"""Fill the gaps in a vocabulary's ids, since the fast engines load only ids that run from 0 without one.

GPT-4o's tokenizer.json skips some before its special tokens, and Mistral's tekken keeps the first thousand for them.
Each filler starts with a byte that UTF-8 never has, so no text is encoded to it.
"""

from collections.abc import Collection

from shards.tokenizers.vocabulary import Pipeline, Ranks


def _missing(ids: Collection[int]) -> list[int]:
    end = max(ids, default=-1) + 1
    # One huge id must not take all the memory. The engine then refuses the vocabulary, and the reference counts.
    return sorted(set(range(end)).difference(ids)) if len(ids) < end <= len(ids) + 100_000 else []


def filled_ranks(vocabulary: Ranks) -> Ranks:
    """fastokens needs each token to be two others joined, so these fillers are pairs of bytes."""
    pairs = (bytes((first, second)) for first in range(0xF5, 0x100) for second in range(0x100))
    unused = (pair for pair in pairs if pair not in vocabulary.ranks)
    fillers = dict(zip(unused, _missing(vocabulary.ranks.values()), strict=False))
    return Ranks(vocabulary.ranks | fillers, vocabulary.pattern, vocabulary.controls)


def filled_json(vocabulary: Pipeline) -> str:
    """Only in a byte-level vocabulary does "ÿ" stand for the byte 0xFF, so any other is left as it is."""
    vocab = vocabulary.model["vocab"]
    if isinstance(vocab, dict) and vocabulary.splits_by("ByteLevel"):
        vocab = vocab | {f"ÿ<{index}>": index for index in _missing(vocab.values())}
    return vocabulary.json(vocab=vocab)
