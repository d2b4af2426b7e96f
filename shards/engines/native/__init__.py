"""Tokenlane's own kernel, in C, which counts and makes no ids. This package compiles a tokenizer for it."""

from collections.abc import Callable
from importlib.metadata import version

from shards import disk_cache
from shards.engines import Engine
from shards.engines.native import grammars
from shards.engines.prints import Table
from shards.tokenizers.vocabulary import Pipeline, Ranks

try:
    from shards import _native
except ImportError:
    raise ImportError("its C extension was not built; install a C compiler, then Tokenlane again") from None


class Native(Engine):
    makes_ids = False

    def __init__(self, compiled: bytes | memoryview) -> None:
        self._kernel = _native.open(compiled)
        self.vectors = True

    def count(self, texts: list[str], special: bool) -> list[int]:
        return _native.count(self._kernel, texts, special, self.vectors, False)

    def prints(self, texts: list[str], special: bool, table: Table) -> list[bytes]:
        return _native.count(self._kernel, texts, special, self.vectors, True)


def load(vocabulary: Pipeline | Ranks, check: Callable[[Engine], Engine]) -> Native:
    """Only tables that have passed `check` are cached, so a later process needs no reference."""
    grammar = grammars.recognize(vocabulary)
    library = "tokenizers" if isinstance(vocabulary, Pipeline) else "tiktoken"

    def make() -> bytes:
        from shards.engines.native import compiler

        compiled = compiler.compile(vocabulary, grammar, library)
        check(Native(compiled))
        return compiled

    return Native(disk_cache.remembered("tables", f"{vocabulary.fingerprint} {version(library)}", make))
