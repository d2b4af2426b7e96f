"""Create a run or join one: settle its tokenizer and settings, and refuse those that would count differently."""

from __future__ import annotations

import datetime
import hashlib
import logging
import shutil
import tempfile
import weakref
from collections.abc import Collection
from os import getpid
from pathlib import Path
from typing import Any

import msgspec

from aggregator.counting.units import Job, UnitCounter
from aggregator.model.definitions import DEFINITIONS, recounted
from aggregator.model.options import Settings
from aggregator.store import files, manifest
from aggregator.store.ledger import Part
from aggregator.store.manifest import Manifest
from shards import counter
from shards.counter import TokenCounter
from shards.errors import SetupError, describe
from shards.options import CountOptions, narrow, read_text

log = logging.getLogger("tokenlane")
_COUNTING = frozenset({"tokenizer", "revision", "chat_template", "loader", "special_tokens"})


class Scratch:
    """A temporary run directory, which lasts as long as this object, and which a forked child leaves alone."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="tokenlane-"))
        self.remove = weakref.finalize(self, _remove, self.path, getpid())


def _remove(path: Path, owner: int) -> None:
    if getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


class Setup:
    """A run directory with its settings. The tokenizer loads at most once, and only if something must be counted."""

    def __init__(self, run: Path, stored: Manifest, settings: Settings, loaded: TokenCounter | None) -> None:
        self.run, self.manifest, self.settings, self.loaded = run, stored, settings, loaded
        self.rows = run / "rows" / str(stored.generation)
        self.embedded = False  # in a runner's process
        self.scratch: Scratch | None = None  # held, so that it lasts
        self._counter: UnitCounter | None = None

    def part(self, only: Collection[str] | None = None, source: str | None = None) -> Part:
        return Part(self.run, self.rows, self.manifest, only, source)

    @property
    def slow(self) -> bool:
        """Tell whether the reference counts."""
        return "reference" in (self.settings.backend, self.manifest.tokenizer and self.manifest.tokenizer.backend)

    @property
    def job(self) -> Job:
        tokenizer, options = self.manifest.tokenizer, narrow(self.settings, CountOptions)
        if tokenizer and tokenizer.model_code and not options.trust_remote_code:
            # A run may come from anyone, so it cannot grant this itself.
            raise SetupError(f"{self.run} is counted with the model's own code; pass --trust-remote-code to go on")
        location = self.settings.tokenizer
        if self.loaded:
            location = self.loaded._binding.location
            options = msgspec.structs.replace(options, revision=self.loaded._binding.revision)
        digest, stored = tokenizer.digest if tokenizer else None, self.manifest
        return Job(location, options, digest, str(self.rows), stored.keep_text, stored.definitions)

    def lacks(self, settings: Settings) -> bool:
        """Tell whether a report with these settings needs counts that the rows do not have."""
        counted_here = self.manifest.tokenizer and settings.counts == "client"
        return bool(counted_here and set(recounted(settings.definition)).difference(self.manifest.definitions))

    def counter(self) -> UnitCounter:
        self._counter = self._counter or UnitCounter(self.job, self.loaded)
        return self._counter


def remembered(run: Path, stored: Manifest, chosen: dict[str, Any]) -> dict[str, Any]:
    """Return the user's choices, with the run's own settings where the user made none."""
    values: dict[str, Any] = {name: getattr(stored, name) for name in ("loader", "special_tokens", "backend", "date")}
    values["keep_text"] = stored.keep_text
    values["chat_template"] = stored.chat_template and str(run / Path(stored.chat_template).name)
    if stored.tokenizer is None:
        values["counts"] = "client" if "tokenizer" in chosen or stored.own_figures else "server"
    elif chosen.get("tokenizer", stored.tokenizer.location) == stored.tokenizer.location:
        values |= {"tokenizer": stored.tokenizer.location, "revision": stored.tokenizer.revision}
    return values | chosen


def load(settings: Settings, own_figures: bool = False) -> TokenCounter | None:
    if settings.tokenizer is None:
        if settings.counts == "server" or own_figures:
            return None
        raise SetupError("a tokenizer is needed: name the model's with -t, or use the server's with --counts server")
    loaded = counter.load(settings.tokenizer, narrow(settings, CountOptions))
    if loaded._backend.warning:
        log.warning("%s", loaded._backend.warning)
    return loaded


def _manifest(settings: Settings, loaded: TokenCounter | None) -> Manifest:
    tokenizer = template = None
    if loaded:
        binding = loaded._binding
        facts = loaded.digest, loaded.backend, loaded._backend.warning, bool(binding.sources)
        tokenizer = manifest.Tokenizer(binding.name, binding.location, binding.revision, *facts)
        if settings.chat_template:
            template = hashlib.sha256(binding.templates["default"].encode()).hexdigest()[:16] + ".jinja"
    return Manifest(
        tokenizer=tokenizer,
        loader=settings.loader,
        special_tokens=settings.special_tokens,
        backend=settings.backend,
        chat_template=template,
        date=settings.date or datetime.date.today(),
        keep_text=settings.keep_text,
        definitions=recounted(settings.definition) if loaded else (),
        own_figures=not loaded and settings.counts == "client",
    )


def _store(run: Path, new: Manifest, settings: Settings, durable: bool) -> None:
    if new.chat_template and settings.chat_template:
        (run / new.chat_template).write_text(read_text(settings.chat_template, "the chat template"), "utf-8")
    manifest.write(run, new, durable)


def _joined(run: Path, stored: Manifest, chosen: dict[str, Any], loaded: TokenCounter | None) -> Setup:
    """`loaded` is the tokenizer of `chosen`, where the caller has it already."""
    settings = Settings(**remembered(run, stored, chosen))
    differences = [
        f"{name} {getattr(stored, name)}, not {chosen[name]}"
        for name in ("date", "keep_text")
        if chosen.get(name, getattr(stored, name)) != getattr(stored, name)
    ]
    if loaded or not _COUNTING.isdisjoint(chosen):
        loaded = loaded or load(settings, stored.own_figures)
        differences += stored.differences(_manifest(settings, loaded))
    if differences:
        raise SetupError(
            f"{run} is counted with {'; '.join(differences)}. "
            "Use the run's settings or another directory, or pass --recount to count it again"
        )
    return Setup(run, stored, settings, loaded)


def join(run: Path, chosen: dict[str, Any], loaded: TokenCounter | None = None) -> Setup:
    run = run.absolute()
    return _joined(run, manifest.read(run), chosen, loaded)


def create(run: Path, chosen: dict[str, Any], loaded: TokenCounter | None = None, durable: bool = True) -> Setup:
    """Make or join a run for a writer, which reports from the run's rows as they are."""
    setup = ensure(run, chosen, loaded, durable)
    if setup.lacks(setup.settings):
        name = setup.settings.definition
        raise SetupError(
            f"{setup.run} was started without the definition {name}; give all its writers the same one, or leave it "
            f"out here and later run: tokenlane report RUN --definition {name}"
        )
    return setup


def ensure(
    run: Path, chosen: dict[str, Any], loaded: TokenCounter | None, durable: bool, own_figures: bool = False
) -> Setup:
    """Make a run, or join the one that is there. Several processes may do so at once."""
    run = run.absolute()
    if manifest.exists(run):
        return join(run, chosen, loaded)
    settings = Settings(**chosen)
    loaded = loaded or load(settings, own_figures)
    try:
        run.mkdir(parents=True, exist_ok=True)
        held = files.lock(run / "lock", wait=True)
        assert held
        try:
            if not manifest.exists(run):
                stored = _manifest(settings, loaded)
                _store(run, stored, settings, durable)
                return Setup(run, stored, Settings(**remembered(run, stored, chosen)), loaded)
        finally:
            held.release()
    except OSError as error:
        raise SetupError(f"cannot create the run directory {run} ({describe(error)}); choose another") from None
    return join(run, chosen, loaded)


def _again(run: Path, chosen: dict[str, Any], loaded: TokenCounter | None) -> Setup:
    stored = manifest.read(run)
    if not stored.keep_text:
        raise SetupError(f"{run} cannot be counted again: it was recorded with keep_text=False, so its text is gone")
    settings = Settings(**remembered(run, stored, chosen | {"keep_text": True}))
    loaded = loaded or load(settings, stored.own_figures)
    new = msgspec.structs.replace(_manifest(settings, loaded), generation=stored.generation + 1)
    return Setup(run, new, settings, loaded)


def recount(run: Path, chosen: dict[str, Any]) -> Setup:
    """Start a new generation of rows. The old ones stay on disk, unread."""
    setup = _again(run.absolute(), chosen, None)
    _store(setup.run, setup.manifest, setup.settings, True)
    return setup


def aside(run: Path, chosen: dict[str, Any], loaded: TokenCounter | None = None) -> Setup:
    """Count a run's journal again into temporary rows, and leave the run as it is."""
    setup = _again(run.absolute(), chosen, loaded)
    setup.scratch = Scratch()
    setup.rows = setup.scratch.path
    return setup


def for_definition(base: Setup, definition: str) -> Setup:
    """Return temporary rows, counted as `base` is, that have a definition's own counts too."""
    stored = base.manifest
    if not stored.keep_text:
        allowed = ", ".join(name for name in DEFINITIONS if set(recounted(name)) <= set(stored.definitions))
        raise SetupError(
            f"--definition {definition} counts the text again, but {base.run} was recorded with keep_text=False. "
            f"Name it when a run starts; this one allows {allowed}"
        )
    setup = Setup(
        base.run, msgspec.structs.replace(stored, definitions=recounted(definition)), base.settings, base.loaded
    )
    setup.scratch = Scratch()
    setup.rows = setup.scratch.path
    return setup
