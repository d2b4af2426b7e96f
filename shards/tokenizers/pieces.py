"""A SentencePiece model that no pipeline reproduces for every text, so its own library counts."""

from collections.abc import Iterator
from typing import Any

from shards.errors import BadTokenizer, describe
from shards.text import Json
from shards.tokenizers.vocabulary import Wrapper, finder

# The types of a piece. GGUF numbers its tokens' types in the same way.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


class SentencePieces(Wrapper):
    """The library never finds a control in a text, so added tokens are found here, and it encodes what is between."""

    def __init__(self, model: Any, added: list[Json]) -> None:
        import sentencepiece

        self.tokenizer = self
        self._model = model
        self.added = {token["content"]: token for token in added}
        self._finders = {False: finder(self.added), True: finder(self.added.keys() - self.controls.keys())}
        try:
            self._processor: Any = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
        except (RuntimeError, ValueError) as error:
            raise BadTokenizer(f"the SentencePiece model is damaged ({describe(error)}); download it again") from None

    def encode(self, text: str, split_special_tokens: bool = False) -> list[int]:
        part, *rest = self._finders[split_special_tokens].split(text)
        ids: list[int] = []
        for name, following in zip(rest[::2], rest[1::2], strict=True):
            token = self.added[name]
            ids += self._processor.encode(part.rstrip() if token["lstrip"] else part)
            ids.append(token["id"])
            part = following.lstrip() if token["rstrip"] else following
        ids += self._processor.encode(part)
        return ids

    def identity(self) -> Any:
        return [self._model.SerializeToString(deterministic=True), self.added]

    def tokens(self) -> Iterator[tuple[int, bytes]]:
        for index, piece in enumerate(self._model.pieces):
            text = piece.piece
            yield index, bytes.fromhex(text[3:5]) if piece.type == BYTE else text.replace("▁", " ").encode()
        for name, token in self.added.items():
            yield token["id"], name.replace("▁", " ").encode()
