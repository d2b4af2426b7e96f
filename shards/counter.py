"""`TokenCounter`: one bound tokenizer, which counts batches of texts and chats."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Any, Unpack

import msgspec

from shards.engines import backends, seams
from shards.engines.prefix_cache import Piece, PrefixCache
from shards.engines.prints import PRINT_BYTES
from shards.errors import BadTokenizer, Counts, TokenError
from shards.inputs import (
    MAX_CHARS,
    MAX_PIECES,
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
    in_groups,
    joined_text,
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
_REQUESTS = frozenset({"messages", "prompt", "input", "instructions"})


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
        date = today(options)
        self._backend = backends.Backend(options["backend"], name, binding.vocabulary)
        self._recognize = options["special_tokens"] == "recognize"
        self._model = Model(binding, date, bool(options["chat_template"]))
        self._renderers = {server: Renderer(rules(self._model, self._recognize)) for server, rules in SERVERS.items()}
        if path := options["chat_template"]:  # refused now, before a load test is spent on it
            try:
                self._model.template(None, False)
            except TokenError as error:
                raise BadTokenizer(f"the chat template {path} is not valid Jinja ({error})") from None
        cuts = None if options["no_cache"] else seams.find(binding.vocabulary)
        self._cache = PrefixCache(self._backend.count, self._backend.prints, cuts, not options["no_cache"])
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
            return list(in_groups(lambda items, way: way(items), list(map(self._routed, inputs))))

    def _routed(self, item: Input) -> tuple[Any, Callable[[list[Any]], Iterable[int | TokenError]]]:
        """Return what is to be counted of an input, and the function that counts all such at once."""
        if type(item) is str and len(item) <= kimi_cuts.RUN:  # it needs no cut, and is the commonest input
            return item, self._texts
        try:
            prompts = self._prompts(item.item if isinstance(item, (Marked, Printed)) else item)
        except TokenError as error:
            return error.with_traceback(None), list  # an error is its own result
        if type(item) is Printed:
            return (item, prompts[0]), self._printed
        # Where a server leaves some tokens out of its count, `tokens` is negative.
        if type(item) is Marked and len(prompts) == 1 and prompts[0].tokens >= 0:
            return (item, prompts[0]), self._marked
        return prompts, self._counted

    def _texts(self, texts: list[str]) -> Counts:
        return self._cache.count(texts, self._recognize)

    def _counted(self, inputs: list[list[Prompt]]) -> Counts:
        segments = [segment for prompts in inputs for prompt in prompts for segment in prompt.segments]
        counts = in_groups(self._cache.count, segments)
        return [_length(prompts, counts) for prompts in inputs]

    def _marked(self, pairs: list[tuple[Marked, Prompt]]) -> Iterator[int | TokenError]:
        links = self._cache.links([self._pieces(prompt) for _, prompt in pairs])
        for (item, prompt), link in zip(pairs, links, strict=True):
            if isinstance(link, TokenError):
                yield from self._counted([[prompt]])
                continue
            length = prompt.truncate(link[0])
            item.link = link if length == link[0] else None
            yield _noted(length, prompt.notes)

    def _printed(self, pairs: list[tuple[Printed, Prompt]]) -> Iterator[int | TokenError]:
        each = self._cache.prints([self._pieces(prompt) for _, prompt in pairs])
        for (item, _), prints in zip(pairs, each, strict=True):
            if isinstance(prints, TokenError):
                yield prints
            else:
                item.prints = prints
                yield len(prints) // PRINT_BYTES

    def _pieces(self, prompt: Prompt) -> Sequence[Piece]:
        """Return the texts and the other tokens of one prompt, in order."""
        if not prompt.tokens:
            return prompt.segments
        unknown = bytes(PRINT_BYTES * (prompt.tokens - sum(map(len, prompt.ids.values()))))
        known = ((self._backend.table.of(part), None) if isinstance(part, list) else part for part in prompt.parts())
        return [(unknown, None), *known]

    def count_as(self, request: Request, count: int, servers: list[str]) -> list[int | TokenError]:
        """Count a request again as other servers would. `count` is ours, which spares encoding the same text again."""
        found: list[int | TokenError] = []
        with self._lock:
            (ours, _), *others = [self._routed(Request(request.body, server)) for server in (request.server, *servers)]
            for theirs, way in others:
                match ours, theirs:
                    case [Prompt(limit=None) as one], [Prompt(limit=None) as other] if one.segments == other.segments:
                        found.append(count - one.tokens + other.tokens)
                    case _:
                        found += way([theirs])
        return found

    def _prompts(self, item: Input) -> list[Prompt]:
        prompts = self._read(item)
        for prompt in prompts:
            size = 0
            for text, _ in prompt.segments:
                size += len(text)
            if size > MAX_CHARS:
                raise too_large(size, MAX_CHARS, "characters")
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
        has_settings = "input" in keys and isinstance(item.get("text"), dict)
        match [] if has_settings else list(keys & _KINDS):
            case ["text"]:
                return self._read(converted(item["text"], str, "text"))
            case ["token_ids"]:
                return [of_ids(item["token_ids"])]
            case ["segments"]:
                return [Prompt(converted(item["segments"], list[Segment], "segments"))]
            case ["messages"] | [] if keys & _REQUESTS:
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

        def spelled(ids: list[int]) -> str:
            return b"".join(names.get(id, b"<%d>" % id) for id in ids).decode(errors="replace")

        return "".join(spelled(part) if isinstance(part, list) else part[0] for part in prompt.parts())

    def encode(self, pieces: Iterable[bytes | Control], max_tokens: int | None = None) -> list[int]:
        """Return the ids of byte runs and controls. Runs are ordinary text, whatever they spell.

        Never truncates or replaces. Raises a `TokenError` whose code is `invalid_utf8`, `unknown_control`,
        `too_many_pieces` or `too_many_tokens`; the last has the length in `needed`.
        """
        pieces = list(pieces)
        if len(pieces) > MAX_PIECES:
            raise TokenError("too_many_pieces", f"{len(pieces):,} pieces; the limit is {MAX_PIECES:,}")
        controls = self._binding.vocabulary.controls
        ids: list[int] = []
        with self._lock:
            for control, run in groupby(pieces, lambda piece: isinstance(piece, Control) and piece):
                if not isinstance(control, Control):
                    for text in self._binding.cut(joined_text(run)):
                        ids += self._backend.encode(text)
                elif control.name in controls:
                    ids += [controls[control.name] for _ in run]
                else:
                    raise TokenError("unknown_control", f"{control.name!r} is not a special token of this tokenizer")
        if max_tokens is not None and len(ids) > max_tokens:
            raise TokenError("too_many_tokens", f"{len(ids)} tokens are needed; max_tokens is {max_tokens}", len(ids))
        return ids

    def inventory(self) -> list[tuple[int, bytes | Control]]:
        """Return each id in order, with its bytes or its control."""
        vocabulary = self._binding.vocabulary
        controls = {index: Control(name) for name, index in vocabulary.controls.items()}
        return sorted((dict(vocabulary.tokens()) | controls).items())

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


def _length(prompts: list[Prompt], counts: Iterator[int | TokenError]) -> int | TokenError:
    """Add up one input's prompts. `counts` has those of their segments next."""
    length = 0
    notes: tuple[Note, ...] = ()
    error = None
    for prompt in prompts:
        tokens = prompt.tokens
        for count in islice(counts, len(prompt.segments)):
            if isinstance(count, int):
                tokens += count
            else:
                error = count
        length += prompt.truncate(tokens)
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
