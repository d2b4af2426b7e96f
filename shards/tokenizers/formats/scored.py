"""A vocabulary of scored pieces, as SentencePiece has it, into a pipeline where that gives the same ids for any text.

SentencePiece joins the two neighbours that spell the piece with the best score, and the leftmost among equals. A
list of merges does the same if it has every way to spell each piece, in order of score, and no two scores are equal.
Any other model is counted by the sentencepiece library.
"""

from collections import defaultdict
from typing import Any

from shards.text import Json
from shards.tokenizers.pieces import BYTE, NORMAL, UNUSED, USER_DEFINED, SentencePieces
from shards.tokenizers.vocabulary import MARKS_SPACES, Pipeline, Stage

BPE = 2  # of the trainer's model types


def new_model() -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return vars(sentencepiece_model_pb2)["ModelProto"]()


def vocabulary(model: Any, tokens: list[Json]) -> Pipeline | SentencePieces:
    """`tokens` are found in a text first, and each text between them is encoded alone."""
    merges = _merges(model) if _is_plain(model) else None
    names = [piece.piece for piece in model.pieces]
    # tokenizers numbers added tokens itself, so each must be a piece already, or follow the last without a gap.
    beyond = sorted(token["id"] for token in tokens if token["id"] >= len(names))
    renamed = any(token["id"] < len(names) and names[token["id"]] != token["content"] for token in tokens)
    if merges is None or renamed or beyond != list(range(len(names), len(names) + len(beyond))):
        return SentencePieces(model, tokens)
    prefix = [{"type": "Prepend", "prepend": "▁"}] if model.normalizer_spec.add_dummy_prefix else []
    return pipeline(names, tokens, [*prefix, MARKS_SPACES], [], merges=merges, byte_fallback=True)


def pipeline(
    names: list[str], tokens: list[Json], normalizers: list[Stage], splitters: list[Stage], **model: Any
) -> Pipeline:
    """Return a BPE of these pieces and added tokens. `model` has its merges and settings."""
    ids = {name: index for index, name in enumerate(names)}
    spec = {
        "version": "1.0",
        "added_tokens": tokens,
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters} if splitters else None,
        "decoder": splitters[-1] if splitters else None,
        "model": {"type": "BPE", "vocab": ids, **model},
    }
    return Pipeline(spec)


def _is_plain(model: Any) -> bool:
    """Tell whether the model only marks spaces, merges, and falls back to bytes."""
    trainer = model.trainer_spec
    normalizer = model.normalizer_spec
    kinds = [piece.type for piece in model.pieces]
    return (
        trainer.model_type == BPE
        and kinds.count(BYTE) == 256
        and USER_DEFINED not in kinds
        and UNUSED not in kinds
        and normalizer.escape_whitespaces
        and not (normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces)
        and not trainer.treat_whitespace_as_suffix
    )


def _merges(model: Any) -> list[list[str]] | None:
    scores: dict[str, float] = {piece.piece: piece.score for piece in model.pieces if piece.type == NORMAL}
    # The library also joins characters that are not pieces, which a list of merges cannot say.
    parts = scores.keys() | set("".join(scores))
    by_score = defaultdict(list)
    ways = {}
    for piece, score in scores.items():
        halves = ([piece[:cut], piece[cut:]] for cut in range(1, len(piece)))
        if pairs := list(filter(parts.issuperset, halves)):
            if not all(left in scores and right in scores for left, right in pairs):
                return None
            ways[piece] = pairs
            by_score[score].append(piece)
    if not all(len(equals) == 1 or _are_runs(equals, ways) for equals in by_score.values()):
        return None
    # Within a run, the leftmost pair is always the longest.
    return [pair for piece in sorted(ways, key=lambda piece: (-scores[piece], -len(piece))) for pair in ways[piece]]


def _are_runs(equals: list[str], pieces: Json) -> bool:
    """Llama 2 and Mistral give one score to all runs of spaces. No other piece may hold such a run."""
    pair = equals[0][0] * 2
    return len(set("".join(equals))) == 1 and sum(pair in piece for piece in pieces) == len(equals)
