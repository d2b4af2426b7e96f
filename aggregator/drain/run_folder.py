"""Create a run directory or join one: settle its tokenizer and settings, and refuse any that would count otherwise."""

import hashlib
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from aggregator.counting.units import Job, UnitCounter
from aggregator.figures.definitions import DEFINITIONS, recounted
from aggregator.model.options import Chosen, Settings, with_defaults
from aggregator.store import files, manifest
from aggregator.store.files import Scratch
from aggregator.store.ledger import Part
from aggregator.store.manifest import Manifest
from shards.counter import Recipe, TokenCounter
from shards.engines import backends
from shards.errors import BadOption, BadRun, CannotWrite, describe
from shards.options import CountOptions, filled, read_text, today

log = logging.getLogger("tokenlane")
_COUNTING = frozenset({"tokenizer", "revision", "chat_template", "server", "loader", "special_tokens"})


class RunFolder:
    """A run directory with its settings. The tokenizer loads at most once, and only if something must be counted."""

    def __init__(
        self,
        run: Path,
        stored: Manifest,
        settings: Settings,
        loaded: TokenCounter | None,
        scratch: Scratch | None = None,
    ) -> None:
        self.run = run
        self.manifest = stored
        self.settings = settings
        self.loaded = loaded
        self.rows = run / "rows" / str(stored.generation)
        self.embedded = False  # in a runner's process
        self.scratch = scratch  # held, so that it lasts
        self._counter: UnitCounter | None = None

    def part(self, only: Collection[str] | None = None, source: str | None = None) -> Part:
        return Part(self.run, self.rows, self.manifest, only, source)

    @property
    def slow(self) -> bool:
        """Tell whether the reference counts."""
        return "reference" in (self.settings["backend"], self.manifest.tokenizer and self.manifest.tokenizer.backend)

    @property
    def job(self) -> Job:
        stored = self.manifest
        options = filled(CountOptions, self.settings)
        recipe = None
        if stored.tokenizer:
            if stored.tokenizer.model_code and not options["trust_remote_code"]:
                # A run may come from anyone, so it cannot grant this itself.
                raise BadRun(f"{self.run} is counted with the model's own code; pass --trust-remote-code to go on")
            location = str(self.settings["tokenizer"])
            if self.loaded:
                location = self.loaded.recipe.location
                options["revision"] = self.loaded.recipe.options["revision"]
            recipe = Recipe(location, options, stored.tokenizer.digest)
        return Job(recipe, str(self.rows), stored.keep_text, stored.definitions)

    def lacks(self, settings: Settings) -> bool:
        """Tell whether a report with these settings needs counts that the rows do not have."""
        counted_here = self.manifest.tokenizer and settings["counts"] == "client"
        return bool(counted_here and set(recounted(settings["definition"])).difference(self.manifest.definitions))

    def counter(self) -> UnitCounter:
        self._counter = self._counter or UnitCounter(self.job, self.loaded)
        return self._counter


def remembered(run: Path, stored: Manifest, chosen: Chosen) -> dict[str, Any]:
    """Return the user's choices, with the run's own settings where the user made none."""
    values: dict[str, Any] = {name: getattr(stored, name) for name in (*manifest.RULES, "date", "keep_text")}
    # A backend never changes a count, so one that only a later release has can give way.
    values["backend"] = stored.backend if stored.backend in ("reference", *backends.FAST) else "auto"
    values["chat_template"] = stored.chat_template and str(run / Path(stored.chat_template).name)
    if stored.tokenizer is None:
        values["counts"] = "client" if "tokenizer" in chosen or stored.own_figures else "server"
    elif chosen.get("tokenizer", stored.tokenizer.location) == stored.tokenizer.location:
        values |= {"tokenizer": stored.tokenizer.location, "revision": stored.tokenizer.revision}
    return values | chosen


def load(settings: Settings, own_figures: bool = False) -> TokenCounter | None:
    if settings["tokenizer"] is None:
        if settings["counts"] == "server" or own_figures:
            return None
        raise BadOption("a tokenizer is needed: name the model's with -t, or use the server's with --counts server")
    loaded = Recipe(settings["tokenizer"], filled(CountOptions, settings)).load()
    if loaded.warning:
        log.warning("%s", loaded.warning)
    return loaded


def _manifest(settings: Settings, loaded: TokenCounter | None) -> Manifest:
    tokenizer = template = None
    if loaded:
        tokenizer = manifest.Tokenizer(
            name=loaded.name,
            location=loaded.recipe.location,
            revision=loaded.recipe.options["revision"],
            digest=loaded.digest,
            backend=loaded.backend,
            warning=loaded.warning,
            model_code=loaded.runs_model_code,
        )
        if settings["chat_template"]:
            template = (
                hashlib.sha256(read_text(settings["chat_template"], "the chat template").encode()).hexdigest()[:16]
                + ".jinja"
            )
    return Manifest(
        tokenizer=tokenizer,
        server=settings["server"] or "none",
        loader=settings["loader"],
        special_tokens=settings["special_tokens"],
        backend=settings["backend"],
        chat_template=template,
        date=today(settings),
        keep_text=settings["keep_text"],
        definitions=recounted(settings["definition"]) if loaded else (),
        own_figures=not loaded and settings["counts"] == "client",
    )


def _store(run: Path, new: Manifest, settings: Settings, durable: bool) -> None:
    if new.chat_template and settings["chat_template"]:
        (run / new.chat_template).write_text(read_text(settings["chat_template"], "the chat template"), "utf-8")
    manifest.write(run, new, durable)


def join(run: Path, chosen: Chosen, loaded: TokenCounter | None = None) -> RunFolder:
    """`loaded` is the tokenizer of `chosen`, where the caller has it already."""
    run = run.absolute()
    stored = manifest.read(run)
    settings = with_defaults(remembered(run, stored, chosen))
    differences = [
        f"{name} {getattr(stored, name)}, not {chosen[name]}"
        for name in ("date", "keep_text")
        if chosen.get(name, getattr(stored, name)) != getattr(stored, name)
    ]
    if loaded or not _COUNTING.isdisjoint(chosen):
        loaded = loaded or load(settings, stored.own_figures)
        differences += stored.differences(_manifest(settings, loaded))
    if differences:
        raise BadRun(
            f"{run} is counted with {'; '.join(differences)}. "
            "Use the run's settings or another directory, or count it again with: tokenlane drain RUN --recount"
        )
    return RunFolder(run, stored, settings, loaded)


def create(run: Path | None, chosen: Chosen) -> RunFolder:
    """Make or join a run for a writer, which reports from the run's rows as they are."""
    folder = ensure(run, chosen, None)
    if folder.lacks(folder.settings):
        name = folder.settings["definition"]
        raise BadRun(
            f"{folder.run} was started without the definition {name}; give all its writers the same one, or leave it "
            f"out here and later run: tokenlane report RUN --definition {name}"
        )
    return folder


def ensure(run: Path | None, chosen: Chosen, loaded: TokenCounter | None, own_figures: bool = False) -> RunFolder:
    """Make a run, or join the one that is there. Several processes may do so at once. No path means a temporary run."""
    scratch = None
    if run is None:
        scratch = Scratch()
        run = scratch.path
    run = run.absolute()
    if manifest.exists(run):
        return _upgraded(join(run, chosen, loaded))
    settings = with_defaults(chosen)
    loaded = loaded or load(settings, own_figures)
    try:
        # A folder that the user made keeps its mode, so the parts that hold prompts and errors are private too.
        for folder in (run, run / "writers", run / "rows"):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        with files.wait_for(run / "lock"):
            if not manifest.exists(run):
                stored = _manifest(settings, loaded)
                _store(run, stored, settings, durable=not scratch)
                return RunFolder(run, stored, with_defaults(remembered(run, stored, chosen)), loaded, scratch)
    except OSError as error:
        raise CannotWrite(f"cannot create the run directory {run} ({describe(error)}); choose another") from None
    return join(run, chosen, loaded)


def _upgraded(folder: RunFolder) -> RunFolder:
    """A new writer's units are of this format, so an older release must refuse the run from now on."""
    if folder.manifest.format < manifest.FORMAT:
        folder.manifest = msgspec.structs.replace(folder.manifest, format=manifest.FORMAT)
        try:
            manifest.write(folder.run, folder.manifest, durable=True)
        except OSError as error:
            raise CannotWrite(f"cannot write to {folder.run} ({describe(error)}); choose another") from None
    return folder


def _again(run: Path, chosen: Chosen, loaded: TokenCounter | None) -> RunFolder:
    stored = manifest.read(run)
    if not stored.keep_text:
        raise BadRun(f"{run} cannot be counted again: it was recorded with keep_text=False, so its text is gone")
    settings = with_defaults(remembered(run, stored, chosen | {"keep_text": True}))
    loaded = loaded or load(settings, stored.own_figures)
    new = msgspec.structs.replace(_manifest(settings, loaded), generation=stored.generation + 1)
    return RunFolder(run, new, settings, loaded)


def recount(run: Path, chosen: Chosen) -> RunFolder:
    """Start a new generation of rows. The old ones stay on disk, unread."""
    folder = _again(run.absolute(), chosen, None)
    _store(folder.run, folder.manifest, folder.settings, True)
    return folder


def _temporary(folder: RunFolder) -> RunFolder:
    folder.scratch = Scratch()
    folder.rows = folder.scratch.path
    return folder


def recount_temporarily(run: Path, chosen: Chosen, loaded: TokenCounter | None = None) -> RunFolder:
    """Count a run's journal again into temporary rows, and leave the run as it is."""
    return _temporary(_again(run.absolute(), chosen, loaded))


def for_definition(base: RunFolder, definition: str) -> RunFolder:
    """Return temporary rows, counted as `base` is, that have a definition's own counts too."""
    stored = base.manifest
    if not stored.keep_text:
        allowed = ", ".join(name for name in DEFINITIONS if set(recounted(name)) <= set(stored.definitions))
        raise BadRun(
            f"--definition {definition} counts the text again, but {base.run} was recorded with keep_text=False. "
            f"Name it when a run starts; this one allows {allowed}"
        )
    wider = msgspec.structs.replace(stored, definitions=recounted(definition))
    return _temporary(RunFolder(base.run, wider, base.settings, base.loaded))
