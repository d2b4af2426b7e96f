"""A SentencePiece model that no pipeline reproduces for every text, so its own library counts."""

import re
from collections.abc import Iterator
from typing import Any

from shards.errors import BadTokenizer, describe
from shards.tokenizers.vocabulary import Wrapper

# The types of a piece. GGUF numbers its tokens' types in the same way.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


class Pieces(Wrapper):
    """The library never finds a control in a text, so added tokens are found here, and it encodes what is between."""

    def __init__(self, model: Any, added: list[dict[str, Any]]) -> None:
        import sentencepiece

        self.tokenizer = self
        self._model = model
        self._added = {token["content"]: token for token in added}
        self.controls = {token["content"]: token["id"] for token in added if token["special"]}
        self._finders = {False: _finder(self._added), True: _finder(self._added.keys() - self.controls.keys())}
        try:
            self._processor: Any = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
        except (RuntimeError, ValueError) as error:
            raise BadTokenizer(f"the SentencePiece model is damaged ({describe(error)}); download it again") from None

    def encode(self, text: str, split_special_tokens: bool = False) -> list[int]:
        parts = self._finders[split_special_tokens].split(text)
        ids: list[int] = []
        for index in range(0, len(parts), 2):
            part = parts[index].lstrip() if index and self._added[parts[index - 1]]["rstrip"] else parts[index]
            if index + 1 == len(parts):
                ids += self._processor.encode(part)
            else:
                token = self._added[parts[index + 1]]
                ids += [*self._processor.encode(part.rstrip() if token["lstrip"] else part), token["id"]]
        return ids

    def identity(self) -> Any:
        return [self._model.SerializeToString(deterministic=True), self._added]

    def tokens(self) -> Iterator[tuple[int, bytes]]:
        for index, piece in enumerate(self._model.pieces):
            text = piece.piece
            yield index, bytes.fromhex(text[3:5]) if piece.type == BYTE else text.replace("▁", " ").encode()
        for name, token in self._added.items():
            yield token["id"], name.replace("▁", " ").encode()


def _finder(names: Any) -> re.Pattern[str]:
    """Return a pattern that captures the longest of the names."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True))) or '(?!)'})")
