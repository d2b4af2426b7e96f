"""Engines turn texts into counts, and most into ids too. `shards.engines.backends` chooses among them."""

from typing import Protocol, runtime_checkable


@runtime_checkable
class Engine(Protocol):
    """`special` says whether the text of a special token is that token. Nothing is ever added to a text."""

    def count(self, texts: list[str], special: bool) -> list[int]: ...

    def encode(self, texts: list[str], special: bool) -> list[list[int]]: ...


class Counter(Protocol):
    """A fast engine. It may be an Engine too."""

    def count(self, texts: list[str], special: bool) -> list[int]: ...

    def doubts(self, text: str, special: bool) -> bool:
        """Tell whether the text is of a class on which this engine is known to differ from the reference."""
