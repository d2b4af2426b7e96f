"""Engines turn texts into counts, and most into ids too. `shards.engines.backends` chooses among them."""

from collections.abc import Iterable
from typing import Any

from shards.engines.prints import Table


class Engine:
    """`special` says whether the text of a special token is that token. Nothing is ever added to a text.

    An engine defines `encoding`, or `encodings` if it gains by batches, or `count` and `prints` if it makes no ids.
    """

    makes_ids = True

    def encoding(self, text: str, special: bool) -> Any:
        """Return the text's ids, or a library's object that has their length and holds them as `ids`."""
        raise NotImplementedError

    def encodings(self, texts: list[str], special: bool) -> Iterable[Any]:
        return (self.encoding(text, special) for text in texts)

    def count(self, texts: list[str], special: bool) -> list[int]:
        return list(map(len, self.encodings(texts, special)))

    def encode(self, texts: list[str], special: bool) -> list[list[int]]:
        return [list(getattr(encoding, "ids", encoding)) for encoding in self.encodings(texts, special)]

    def prints(self, texts: list[str], special: bool, table: Table) -> list[bytes]:
        return [table.of(getattr(encoding, "ids", encoding)) for encoding in self.encodings(texts, special)]

    def doubts(self, text: str) -> bool:
        """Tell whether the text is of a class on which this engine is known to differ from the reference."""
        return False
