"""`TokenCounter`: one bound tokenizer, which counts batches of texts and chats."""

import logging
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeGuard, Unpack

import msgspec

from shards.engines import backends, seams
from shards.engines.prefix_cache import Piece, PrefixCache
from shards.engines.prints import PRINT_BYTES
from shards.errors import BadTokenizer, TokenError
from shards.inputs import (
    MAX_CHARS,
    Control,
    Marked,
    Note,
    Noted,
    Printed,
    Prompt,
    Request,
    Segment,
    Turn,
    Verbatim,
    converted,
    join_runs,
    of_ids,
    too_large,
)
from shards.options import CountOptions, StrPath, chosen, filled, parse, today
from shards.text import Json
from shards.tokenizers import kimi_cuts
from shards.tokenizers.binding import bind

Input = str | Mapping[str, Any] | Request | Turn | Prompt | Verbatim | Marked | Printed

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
        binding = bind(name, options, SERVERS[self.server].loading)
        date = today(options)
        self._binding = binding
        self._backend = backends.Backend(options["backend"], name, binding.vocabulary)
        self._recognize = options["special_tokens"] == "recognize"
        self._model = Model(binding, date, bool(options["chat_template"]))
        self._renderers = {server: Renderer(rules(self._model, self._recognize)) for server, rules in SERVERS.items()}
        if path := options["chat_template"]:  # refused now, before a load test is spent on it
            try:
                self._model.template(None, False)
            except TokenError as error:
                raise BadTokenizer(f"the chat template {path} is not valid Jinja ({error})") from None
        is_cached = not options["no_cache"]
        cuts = seams.find(binding.vocabulary) if is_cached else None
        self._cache = PrefixCache(self._backend.count, self._backend.prints, cuts, is_cached)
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
        return self._cache.spared / (self._cache.asked or 1) if self._cache.is_on else None

    def cache_use(self) -> tuple[int, int]:
        """Return how many characters have been counted, and how many of them the prefix cache spared the engine."""
        return (self._cache.asked, self._cache.spared) if self._cache.is_on else (0, 0)

    def count(self, inputs: Iterable[Input]) -> list[int | TokenError]:
        """Return a count or an error for each input, in order. One bad input costs only itself.

        An input is a text, `{"text"}`, `{"token_ids"}`, `{"segments": [[text, allow_special], ...]}`, or the body of a
        chat, completions, Responses or Messages request. A count that needs a warning is a `Noted`.
        """
        if isinstance(inputs, str | bytes | Mapping):
            raise TypeError("count takes a list of inputs")
        inputs = list(inputs)  # before the lock, since a generator may use this counter too
        with self._lock:
            # Each kind is finished before the next begins, which keeps its code in the CPU's cache.
            marked = iter([*self._marked([item for item in inputs if type(item) is Marked])])
            printed = iter([*self._printed([item for item in inputs if type(item) is Printed])])
            others = [item for item in inputs if type(item) not in (Marked, Printed)]
            counted = iter(self._counted([item if _is_short_text(item) else self._prompts(item) for item in others]))
            by_kind: dict[type, Iterator[int | TokenError]] = {Marked: marked, Printed: printed}
            return [next(by_kind.get(type(item), counted)) for item in inputs]

    def _marked(self, items: list[Marked]) -> Iterator[int | TokenError]:
        each = [self._prompts(item.item) for item in items]
        pieces = [self._pieces(prompts) for prompts in each]
        links = iter(self._cache.links([it for it in pieces if it is not None]))
        for item, prompts, own in zip(items, each, pieces, strict=True):
            link = None if own is None else next(links)
            if link is None or isinstance(link, TokenError) or isinstance(prompts, TokenError):
                yield self._counted([prompts])[0]
                continue
            [prompt] = prompts
            if prompt.limit is not None and prompt.limit < link[0]:
                yield _noted(prompt.limit, prompt.notes)
                continue
            item.link = link
            yield _noted(link[0], prompt.notes)

    def _printed(self, items: list[Printed]) -> Iterator[int | TokenError]:
        special = self._recognize
        each = [item.item if _is_short_text(item.item) else None for item in items]
        texts = [text for text in each if text is not None]
        self._cache.asked += sum(map(len, texts))
        short = iter(self._backend.prints(texts, special))
        for item, text in zip(items, each, strict=True):
            found = self._prints(self._prompts(item.item)) if text is None else next(short)
            if isinstance(found, TokenError):
                yield found
            else:
                item.prints = found
                yield len(found) // PRINT_BYTES

    def _prints(self, prompts: list[Prompt] | TokenError) -> bytes | TokenError:
        if isinstance(prompts, TokenError):
            return prompts
        found = []
        for piece in self._pieces(prompts) or ():
            prints = piece if isinstance(piece, bytes) else self._backend.prints([piece[0]], piece[1])[0]
            if isinstance(prints, TokenError):
                return prints
            found.append(prints)
        return b"".join(found)

    def _pieces(self, prompts: list[Prompt] | TokenError) -> list[Piece] | None:
        """Return the texts and the other tokens of one prompt, in order."""
        if isinstance(prompts, TokenError) or len(prompts) != 1:
            return None
        [prompt] = prompts
        if not prompt.tokens:
            return [*prompt.segments]
        ids = prompt.ids or {}
        pieces: list[Piece] = [bytes(PRINT_BYTES * (prompt.tokens - sum(map(len, ids.values()))))]
        for place, segment in enumerate([*prompt.segments, None]):
            if place in ids:
                pieces.append(self._backend.table.of(ids[place]))
            if segment:
                pieces.append(segment)
        return pieces

    def count_as(self, request: Request, count: int, servers: list[str]) -> list[int | TokenError]:
        """Count a request again as other servers would. `count` is ours, which spares encoding the same text again."""
        found: list[int | TokenError] = []
        with self._lock:
            ours, *others = [self._prompts(Request(request.body, server)) for server in (request.server, *servers)]
            for theirs in others:
                match ours, theirs:
                    case [Prompt(limit=None) as one], [Prompt(limit=None) as other] if one.segments == other.segments:
                        found.append(count - one.tokens + other.tokens)
                    case _:
                        found += self._counted([theirs])
        return found

    def _counted(self, inputs: list[Any]) -> list[int | TokenError]:
        """Give the engine all the texts at once. An input is a short text, a list of prompts or an error."""
        texts: tuple[list[str], list[str]] = ([], [])  # where special tokens are literal, and where they are recognized
        for item in inputs:
            if type(item) is str:
                texts[self._recognize].append(item)
            elif type(item) is list:
                for prompt in item:
                    for text, special in prompt.segments:
                        texts[special].append(text)
        counts = [iter(self._cache.count(texts[special], special)) for special in (False, True)]
        return [next(counts[self._recognize]) if type(item) is str else _length(item, counts) for item in inputs]

    def _prompts(self, item: Any) -> list[Prompt] | TokenError:
        try:
            prompts = self._read(item)
        except TokenError as error:
            return error.with_traceback(None)
        for prompt in prompts:
            size = sum(len(text) for text, _ in prompt.segments)
            if size > MAX_CHARS:
                return too_large(size, MAX_CHARS, "characters")
            if size > kimi_cuts.RUN:
                cut = self._binding.cut
                prompt.segments = [(piece, special) for text, special in prompt.segments for piece in cut(text)]
        return prompts

    def _read(self, item: Any) -> list[Prompt]:
        match item:
            case str():
                return [Prompt([(item, self._recognize)])]
            case Request():
                return self._renderers[item.server or self.server].request(item.body)
            case Turn():
                return [self._renderers["none"].rules.by_template(item.body)]
            case Prompt():
                return [item]
            case Verbatim():
                return [self._model.verbatim(item.messages, item.arguments)]
        keys = item.keys() if isinstance(item, Mapping) else set()
        # In a Responses body, `text` holds settings.
        kinds = set() if "input" in keys and isinstance(item.get("text"), dict) else keys & _KINDS
        if kinds == {"text"}:
            return self._read(converted(item["text"], str, "text"))
        if kinds == {"token_ids"}:
            return [of_ids(item["token_ids"])]
        if kinds == {"segments"}:
            return [Prompt(converted(item["segments"], list[Segment], "segments"))]
        if kinds == {"messages"} or (not kinds and keys & _REQUESTS):
            try:
                return self._read(Request(item))
            except TokenError as error:
                raise TokenError("invalid_input", error.message) if error.code == "not_kept" else error from None
        raise TokenError("invalid_input", "expected one of text, token_ids, segments, messages, prompt and input")

    def text_of(self, item: Request | Turn) -> str:
        """Return a prompt as the model reads it. Raises TokenError."""
        with self._lock:
            [prompt, *_] = self._read(item)
        names = dict(self._binding.vocabulary.tokens()) if prompt.ids else {}
        found: list[str] = []
        for place, (text, _) in enumerate([*prompt.segments, ("", False)]):
            ids = (prompt.ids or {}).get(place, [])
            found += b"".join([names.get(id, b"<%d>" % id) for id in ids]).decode(errors="replace"), text
        return "".join(found)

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
                    for text in self._binding.cut(piece):
                        ids += self._backend.encode(text)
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
        return sorted(entries.items())

    def added_tokens(self) -> list[str]:
        """Name the tokens at which transformers cuts a text before a wrapper such as Kimi's sees it."""
        binding = self._binding
        if binding.named and binding.code is not None:
            return list(binding.code.added_tokens_encoder)
        return list(binding.named)

    def describe(self) -> Json:
        """Return what `tokenlane inspect --json` prints, but for the name."""
        binding = self._binding
        verdicts = {"reference": "usable: it defines the right count"}
        for name in backends.FAST:
            fast = self._backend.load(name)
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


def _is_short_text(item: Input) -> TypeGuard[str]:
    """It needs no cut, and is the commonest input."""
    return type(item) is str and len(item) <= kimi_cuts.RUN


def _length(prompts: list[Prompt] | TokenError, counts: list[Iterator[int | TokenError]]) -> int | TokenError:
    """Add up one input's prompts. `counts` has those of their segments next, for each value of `special`."""
    if isinstance(prompts, TokenError):
        return prompts
    length = 0
    notes: tuple[Note, ...] = ()
    error = None
    for prompt in prompts:
        tokens = prompt.tokens
        for _, special in prompt.segments:
            count = next(counts[special])
            if isinstance(count, int):
                tokens += count
            else:
                error = count
        length += tokens if prompt.limit is None else min(tokens, prompt.limit)
        notes = prompt.notes or notes
    return error or _noted(length, notes)


def _noted(length: int, notes: tuple[Note, ...]) -> int:
    if not notes:
        return length
    noted = Noted(length)
    noted.notes = notes
    return noted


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
