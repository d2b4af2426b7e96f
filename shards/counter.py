"""`TokenCounter`: one bound tokenizer, which counts batches of texts and chats."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Unpack

import msgspec

from shards.engines import backends, seams
from shards.engines.prefix_cache import Cache
from shards.errors import BadTokenizer, TokenError
from shards.inputs import (
    IDS,
    MAX_CHARS,
    Control,
    Note,
    Noted,
    Prompt,
    Request,
    Segment,
    Turn,
    Verbatim,
    field,
    join_runs,
    too_large,
)
from shards.options import CountOptions, StrPath, chosen, filled, parse, today
from shards.text import mend
from shards.tokenizers import kimi_cuts
from shards.tokenizers.binding import bind

if TYPE_CHECKING:
    from shards.chat.renderer import Renderer

Input = str | Mapping[str, Any] | Request | Turn | Prompt | Verbatim

log = logging.getLogger("tokenlane")
_KINDS = frozenset({"text", "token_ids", "segments", "messages"})
_REQUESTS = frozenset({"prompt", "input", "instructions"})


class TokenCounter:
    """Counts with a model's own tokenizer. Safe to share between threads.

    `tokenizer` is a Hub id, a folder, a tokenizer's file, a GGUF file or a tiktoken encoding's name.
    Raises `SetupError` if the tokenizer or an option cannot be used.

    Attributes: `digest` changes when anything that decides a count does; `backend` names the engine that counts.
    """

    def __init__(self, tokenizer: StrPath, **options: Unpack[CountOptions]) -> None:
        self._load(os.fspath(tokenizer), filled(CountOptions, chosen(CountOptions, options)))
        if self.warning:
            log.warning("%s", self.warning)

    def _load(self, name: str, options: CountOptions) -> None:
        from shards.chat.model import Model
        from shards.chat.renderer import Renderer
        from shards.chat.servers.table import SERVERS

        self.server = options["server"] or "none"
        self._binding = binding = bind(name, options, SERVERS[self.server].loading)
        self._backend = backends.Backend(options["backend"], name, binding.vocabulary)
        self._recognize = options["special_tokens"] == "recognize"
        self._model = model = Model(binding, date := today(options), bool(options["chat_template"]))
        self._renderers: dict[str, Renderer] = {server: Renderer(model, server, self._recognize) for server in SERVERS}
        if path := options["chat_template"]:  # refused now, before a load test is spent on it
            try:
                model.template(None, False)
            except TokenError as error:
                raise BadTokenizer(f"the chat template {path} is not valid Jinja ({error})") from None
        self._cache = None if options["no_cache"] else Cache(self._backend.count, seams.find(binding.vocabulary))
        self._cuts = binding.cuts
        self._lock = threading.Lock()
        _counters.add(self)
        self.digest = binding.digest()
        self.name = binding.name
        self.backend = self._backend.name
        self.warning = self._backend.warning  # why the backend that was asked for gave way
        self.runs_model_code = bool(binding.sources)
        self.recipe = Recipe(binding.location, {**options, "revision": binding.revision, "date": date}, self.digest)

    @property
    def cache_hit_rate(self) -> float | None:
        """The share of all characters so far that the prefix cache spared the engine. None with `no_cache`."""
        return self._cache.spared / (self._cache.asked or 1) if self._cache else None

    def cache_use(self) -> tuple[int, int]:
        """Return how many characters have been counted, and how many of them the prefix cache spared the engine."""
        return (self._cache.asked, self._cache.spared) if self._cache else (0, 0)

    def count(self, inputs: Iterable[Input]) -> list[int | TokenError]:
        """Return a count or an error for each input, in order. One bad input costs only itself.

        An input is a text, `{"text"}`, `{"token_ids"}`, `{"segments": [[text, allow_special], ...]}`, or the body of a
        chat, completions, Responses or Messages request. A count that needs a warning is a `Noted`.
        """
        if isinstance(inputs, str | bytes | Mapping):
            raise TypeError("count takes a list of inputs")
        inputs = list(inputs)  # before the lock, since a generator may use this counter too
        # A sum for each input, and then one for each prompt that has a limit of its own.
        sums: list[int | TokenError] = [0] * len(inputs)
        texts: tuple[list[str], list[str]] = ([], [])
        places: tuple[list[int], list[int]] = ([], [])
        limits: list[tuple[int, int, int]] = []
        notes: dict[int, tuple[Note, ...]] = {}

        def add(place: int, count: int | TokenError) -> None:
            if type(total := sums[place]) is int:
                sums[place] = total + count if type(count) is int else count

        with self._lock:
            for owner, item in enumerate(inputs):
                if type(item) is str and len(item) <= kimi_cuts.RUN:
                    texts[self._recognize].append(item)
                    places[self._recognize].append(owner)
                    continue
                try:
                    prompts = self._prompts(item)
                except TokenError as error:
                    sums[owner] = error.with_traceback(None)
                    continue
                for prompt in prompts:
                    place = owner
                    if prompt.limit is not None:
                        limits.append((owner, place := len(sums), prompt.limit))
                        sums.append(0)
                    if prompt.tokens:
                        add(place, prompt.tokens)
                    if prompt.notes:
                        notes[owner] = prompt.notes
                    for text, special in prompt.segments:
                        texts[special].append(text)
                        places[special].append(place)
            for special in (False, True):
                counts = (self._cache or self._backend).count(texts[special], special) if texts[special] else []
                for place, count in zip(places[special], counts, strict=True):
                    add(place, count)
        for owner, place, limit in limits:
            add(owner, min(whole, limit) if isinstance(whole := sums[place], int) else whole)
        for owner, said in notes.items():
            if isinstance(count := sums[owner], int):
                sums[owner] = noted = Noted(count)
                noted.notes = said
        return sums[: len(inputs)]

    def count_as(self, request: Request, count: int, servers: list[str]) -> list[int | TokenError]:
        """Count a request again as other servers would. `count` is ours, which spares encoding the same text again."""
        with self._lock:
            ours = self._prompts(request)
        found: list[int | TokenError] = []
        for server in servers:
            try:
                with self._lock:
                    theirs = self._prompts(Request(request.body, server))
            except TokenError as error:
                found.append(error.with_traceback(None))
                continue
            is_cut = any(prompt.limit is not None for prompt in (*ours, *theirs))
            if is_cut or [it.segments for it in ours] != [it.segments for it in theirs]:
                found += self.count([Request(request.body, server)])
            else:
                found.append(count + sum(it.tokens for it in theirs) - sum(it.tokens for it in ours))
        return found

    def _prompts(self, item: Any) -> list[Prompt]:
        prompts = self._read(item)
        for prompt in prompts:
            segments = prompt.segments
            size = len(segments[0][0]) if len(segments) == 1 else sum(len(text) for text, _ in segments)
            if size > MAX_CHARS:
                raise too_large(size, MAX_CHARS, "characters")
            if self._cuts and size > kimi_cuts.RUN:
                prompt.segments = [(piece, special) for text, special in segments for piece in self._cut(text)]
        return prompts

    def _cut(self, text: str) -> list[str]:
        # Cuts go by code points, and mending may turn two into one.
        return kimi_cuts.cut(mend(text)) if self._cuts and len(text) > kimi_cuts.RUN else [text]

    def _read(self, item: Any) -> list[Prompt]:
        if type(item) is Request:
            return self._renderers[item.server or self.server].request(item.body)
        if type(item) is Turn:
            return [self._renderers["none"].turn(item.body)]
        if type(item) is Prompt:
            return [item]
        if type(item) is Verbatim:
            return [self._model.verbatim(item.messages, item.arguments)]
        if isinstance(item, str):
            return [Prompt([(item, self._recognize)])]
        keys = item.keys() if isinstance(item, dict | Mapping) else set()
        # In a Responses body, `text` holds settings.
        kinds = set() if "input" in keys and isinstance(item.get("text"), dict) else keys & _KINDS
        if kinds == {"messages"} or (not kinds and keys & _REQUESTS):
            try:
                return self._renderers[self.server].request(item)
            except TokenError as error:
                raise TokenError("invalid_input", error.message) if error.code == "not_kept" else error from None
        if len(kinds) != 1:
            raise TokenError("invalid_input", "expected one of text, token_ids, segments, messages, prompt and input")
        if "token_ids" in kinds:
            return [Prompt([], len(field(item, "token_ids", IDS)))]
        if "text" in kinds:
            return [Prompt([(field(item, "text", str), self._recognize)])]
        return [Prompt(field(item, "segments", list[Segment]))]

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

    def added_tokens(self) -> list[str]:
        """Name the tokens at which transformers cuts a text before a wrapper such as Kimi's sees it."""
        binding = self._binding
        if binding.named and binding.code is not None:
            return list(binding.code.added_tokens_encoder)
        return list(binding.named)

    def describe(self) -> dict[str, Any]:
        """Return what `tokenlane inspect --json` prints, but for the name."""
        binding = self._binding
        verdicts = {"reference": "usable: it defines the right count"}
        for name in backends.FAST:
            fast = name == self.backend or backends.load_fast(name, binding.vocabulary, lambda: self._backend.reference)
            verdicts[name] = f"not usable: it {fast}" if isinstance(fast, str) else "usable: it passes the probes"
        [chat] = self.count([{"messages": [{"role": "user", "content": "Hi"}]}])
        source = "the model's code" if binding.code else f"Jinja ({', '.join(binding.templates)})"
        if encoder := self._renderers[self.server].rules.encoder:
            source = f"the {encoder} encoder"
        return {
            "family": binding.family,
            "revision": binding.revision,
            "digest": self.digest,
            "vocabulary": {"tokens": len(self.inventory()), "special": len(binding.vocabulary.controls)},
            "template": chat.message if isinstance(chat, TokenError) else f'{source}; a chat of "Hi" is {chat} tokens',
            "backend": self.backend,
            "backends": verdicts,
        }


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
        for name in ("server", "loader", "special_tokens"):  # a run of a later release may name one that this one lacks
            parse(CountOptions, name, self.options.get(name) or "none")
        counter = TokenCounter.__new__(TokenCounter)
        counter._load(self.location, self.options)
        if self.digest not in (None, counter.digest):
            raise BadTokenizer(
                f"{self.location} has changed: its digest is {counter.digest[:12]}, and counting began with "
                f"{self.digest:.12}; name the original with -t, or count a run again with drain --recount"
            )
        return counter
