"""`TokenCounter`: one bound tokenizer, which counts batches of texts and chats."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import msgspec

from shards.engines import backends, seams
from shards.engines.prefix_cache import Cache
from shards.errors import BadTokenizer, TokenError
from shards.inputs import MAX_CHARS, Control, Segment, field, join_runs, too_large
from shards.options import CountOptions, StrPath, chosen, filled, parse, today
from shards.text import mend
from shards.tokenizers import kimi_cuts
from shards.tokenizers.binding import bind

if TYPE_CHECKING:
    from shards.chat.renderer import Renderer

log = logging.getLogger("tokenlane")
_KINDS = frozenset({"text", "token_ids", "segments", "messages"})
_IDS = list[Annotated[int, msgspec.Meta(ge=0)]]


class TokenCounter:
    """Counts with a model's own tokenizer. Safe to share between threads.

    `tokenizer` is a Hub id, a folder, a `tokenizer.json` or a tiktoken encoding's name.
    Raises `SetupError` if the tokenizer or an option cannot be used.

    Attributes: `digest` changes when anything that decides a count does; `backend` names the engine that counts.
    """

    def __init__(self, tokenizer: StrPath, **options: Unpack[CountOptions]) -> None:
        self._load(os.fspath(tokenizer), filled(CountOptions, chosen(CountOptions, options)))
        if self._backend.warning:
            log.warning("%s", self._backend.warning)

    def _load(self, name: str, options: CountOptions) -> None:
        from shards.chat.renderer import Renderer

        self._binding = binding = bind(name, options)
        truth = backends.load_reference(name, binding.vocabulary)
        self._backend = backends.Backend(options["backend"], binding.vocabulary, truth)
        self._renderer: Renderer = Renderer(binding, date := today(options))
        if options["chat_template"]:
            self._renderer.check(os.fspath(options["chat_template"]))
        self._cache = None if options["no_cache"] else Cache(self._backend.count, seams.find(binding.vocabulary))
        self._recognize = options["special_tokens"] == "recognize"
        self._cuts = binding.family == "kimi"
        self._lock = threading.Lock()
        _counters.add(self)
        self.digest = binding.digest()
        self.backend = self._backend.name
        self._recipe = Recipe(binding.location, {**options, "revision": binding.revision, "date": date}, self.digest)

    @property
    def cache_hit_rate(self) -> float | None:
        """The share of all characters so far that the prefix cache spared the engine. None with `no_cache`."""
        return self._cache.spared / (self._cache.asked or 1) if self._cache else None

    def count(self, inputs: Iterable[str | Mapping[str, Any]]) -> list[int | TokenError]:
        """Return a count or an error for each input, in order. One bad input costs only itself.

        An input is a text, `{"text"}`, `{"token_ids"}`, `{"segments": [[text, allow_special], ...]}` or a chat body.
        """
        if isinstance(inputs, str | bytes | Mapping):
            raise TypeError("count takes a list of inputs")
        results: list[int | TokenError] = []
        texts: tuple[list[str], list[str]] = ([], [])
        owners: tuple[list[int], list[int]] = ([], [])
        inputs = list(inputs)  # before the lock, since a generator may use this counter too
        with self._lock:
            for owner, item in enumerate(inputs):
                try:
                    segments = self._segments(item)
                except TokenError as error:
                    results.append(error.with_traceback(None))
                    continue
                if isinstance(segments, int):
                    results.append(segments)
                    continue
                results.append(0)
                for text, special in segments:
                    texts[special].append(text)
                    owners[special].append(owner)
            for special in (False, True):
                counts = (self._cache or self._backend).count(texts[special], special) if texts[special] else []
                for owner, count in zip(owners[special], counts, strict=True):
                    if type(total := results[owner]) is int:
                        results[owner] = total + count if type(count) is int else count
        return results

    def _segments(self, item: Any) -> list[Segment] | int:
        if type(item) is str and len(item) <= kimi_cuts.RUN:
            return [(item, self._recognize)]
        segments = self._read(item)
        if isinstance(segments, int):
            return segments
        size = len(segments[0][0]) if len(segments) == 1 else sum(len(text) for text, _ in segments)
        if size > MAX_CHARS:
            raise too_large(size, MAX_CHARS, "characters")
        if self._cuts and size > kimi_cuts.RUN:
            return [(piece, special) for text, special in segments for piece in self._cut(text)]
        return segments

    def _cut(self, text: str) -> list[str]:
        # Cuts go by code points, and mending may turn two into one.
        return kimi_cuts.cut(mend(text)) if self._cuts and len(text) > kimi_cuts.RUN else [text]

    def _read(self, item: Any) -> list[Segment] | int:
        if isinstance(item, str):
            return [(item, self._recognize)]
        kinds = _KINDS.intersection(item) if isinstance(item, dict | Mapping) else ()
        if len(kinds) != 1:
            raise TokenError("invalid_input", "expected exactly one of text, token_ids, segments and messages")
        if "messages" in kinds:
            return self._renderer.render(item)
        if "token_ids" in kinds:
            return len(field(item, "token_ids", _IDS))
        if "text" in kinds:
            return [(field(item, "text", str), self._recognize)]
        return list(field(item, "segments", list[Segment]))

    def encode(self, pieces: Iterable[bytes | Control], max_tokens: int | None = None) -> list[int]:
        """Return the ids of byte runs and controls. Runs are ordinary text, whatever they spell.

        Never truncates or replaces. Raises a `TokenError` whose code is `invalid_utf8`, `unknown_control`,
        `too_many_pieces` or `too_many_tokens`; the last has the length in `needed`.
        """
        controls = self._binding.vocabulary.controls
        ids: list[int] = []
        runs = join_runs(pieces)
        with self._lock:
            for piece in runs:
                if isinstance(piece, str):
                    for text in self._cut(piece):
                        ids += self._backend.encode(text, False)
                elif piece.name in controls:
                    ids.append(controls[piece.name])
                else:
                    raise TokenError("unknown_control", f"{piece.name!r} is not a special token of this tokenizer")
        if max_tokens is not None and len(ids) > max_tokens:
            raise TokenError("too_many_tokens", f"{len(ids)} tokens are needed; max_tokens is {max_tokens}", len(ids))
        return ids

    def inventory(self) -> list[tuple[int, bytes | Control]]:
        """Return each id in order, with its bytes or its control."""
        vocabulary = self._binding.vocabulary
        entries: dict[int, bytes | Control] = dict(vocabulary.tokens())
        entries |= {index: Control(name) for name, index in vocabulary.controls.items()}
        return [(index, entries[index]) for index in sorted(entries)]


_counters: weakref.WeakSet[TokenCounter] = weakref.WeakSet()


def _unlock_all() -> None:
    """The thread that held a lock does not exist in a forked child. Each step of the cache leaves it sound."""
    for counter in _counters:
        counter._lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_all)


class Recipe(msgspec.Struct, frozen=True):
    """What another process needs to load the same counter."""

    location: str
    options: CountOptions
    digest: str | None = None  # what it must find

    def load(self) -> TokenCounter:
        """Take exactly these options, whatever the environment says, and log nothing."""
        for name in ("loader", "special_tokens"):  # a run of a later release may name one that this one lacks
            parse(CountOptions, name, self.options.get(name))
        counter = TokenCounter.__new__(TokenCounter)
        counter._load(self.location, self.options)
        if self.digest not in (None, counter.digest):
            raise BadTokenizer(
                f"{self.location} has changed: its digest is {counter.digest[:12]}, and counting began with "
                f"{self.digest:.12}; name the original with -t, or count a run again with drain --recount"
            )
        return counter
