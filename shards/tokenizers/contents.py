"""What a loader finds in a tokenizer's files."""

from typing import Any

import msgspec

from shards.text import Json
from shards.tokenizers import kimi_cuts
from shards.tokenizers.vocabulary import Vocabulary


class Contents(msgspec.Struct, kw_only=True):
    family: str  # tokenizer.json, kimi, tiktoken, wrapper, tekken, sentencepiece, llama or gguf
    vocabulary: Vocabulary
    templates: dict[str, str] = {}
    variables: dict[str, str] = {}  # bos_token and the like, for templates
    named: list[str] = []  # Kimi's named special tokens, at which a rendered chat is split
    renders_in_python: bool = False
    code: Any = None  # the model's own tokenizer object, where it renders chats and is trusted
    sources: dict[str, str] = {}  # the model's code, where it runs
    code_error: str | None = None  # why trusted code did not load; only a chat that needs it fails
    architecture: str = ""  # the first of `architectures` in config.json, or a GGUF's `general.architecture`
    model_type: str = ""  # from config.json
    leading: int = 0  # how many tokens `add_special_tokens` puts before a text, such as a BOS
    trailing: int = 0  # and after it
    mistral_file: str | None = None  # the file that mistral-common renders chats with, where it does
    doubt: str | None = None  # why the server may have loaded another tokenizer than this
    settings: Json = {}  # whatever else in the file decides a count, for the digest

    @property
    def framing(self) -> int:
        """How many tokens `add_special_tokens` adds to a text."""
        return self.leading + self.trailing

    def cut(self, text: str) -> list[str]:
        """Cut a long text where the maker's code does before it encodes. Meta's makes the same cuts as Kimi's."""
        return kimi_cuts.cut(text) if self.family in ("kimi", "llama") else [text]
