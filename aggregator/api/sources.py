"""Turn a command's inputs, runs and files alike, into runs that are counted the same way."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from aggregator.counting.units import CacheUse
from aggregator.drain import run_folder
from aggregator.drain.backlog import Drain
from aggregator.drain.run_folder import RunFolder
from aggregator.figures.given_up import open_members
from aggregator.model.options import Chosen, Settings, with_defaults
from aggregator.model.record import as_text
from aggregator.readers import records
from aggregator.readers.inputs import Found, find
from aggregator.report import build
from aggregator.store import imports, manifest
from aggregator.store.about import About
from aggregator.store.files import Scratch
from aggregator.store.ledger import Ledger, Part
from aggregator.store.roster import Origin
from aggregator.store.union import Member
from shards.counter import TokenCounter
from shards.errors import BadFile, BadOption, BadRun, CannotWrite, describe
from shards.options import CountOptions, StrPath, filled
from shards.pool import cores


class Source(msgspec.Struct):
    folder: RunFolder
    only: list[str] | None = None
    name: str | None = None
    by_definition: dict[str, RunFolder] = {}  # temporary rows, by the definition whose counts the run's own lack

    def folder_for(self, settings: Settings) -> RunFolder:
        if not self.folder.lacks(settings):
            return self.folder
        if settings["definition"] not in self.by_definition:
            self.by_definition[settings["definition"]] = run_folder.for_definition(self.folder, settings["definition"])
        return self.by_definition[settings["definition"]]


def reusable(folder: RunFolder, run: Path, chosen: Chosen) -> TokenCounter | None:
    """Return the tokenizer that `folder` has loaded, if it can count `run` too. It holds its run's `--server`."""
    if "tokenizer" not in chosen:
        return None
    settings = with_defaults(run_folder.remembered(run, manifest.read(run), chosen))
    return folder.loaded if filled(CountOptions, settings) == filled(CountOptions, folder.settings) else None


class Sources:
    """Files become writers of `out`, or of a temporary run. `recount` counts runs again and leaves them unchanged."""

    def __init__(
        self,
        inputs: Sequence[StrPath],
        chosen: Chosen,
        out: Path | None = None,
        recount: bool = False,
        loaded: TokenCounter | None = None,
    ) -> None:
        """`loaded` is the tokenizer of `chosen`, where the caller has it already."""
        build.checked(chosen)
        if not inputs:
            raise BadOption("there is no input; give a run directory or a file")
        self.chosen = chosen
        self.trouble: str | None = None  # why rows cannot be stored
        self.cache = CacheUse()
        self.shards = 0  # the most that have counted at once
        self._spool: Scratch | None = None
        paths = {as_text(str(Path(given))): Path(given).expanduser() for given in inputs}
        self.names = list(paths)
        runs = {name: path for name, path in paths.items() if manifest.exists(path)}
        files = {name: self._seekable(path) for name, path in paths.items() if name not in runs}
        counting = bool(runs or chosen.get("tokenizer") or chosen.get("counts") == "server")
        found = find(files, counting, [*runs.values(), *filter(None, [out])])
        self.sources: list[Source] = []
        for name, path in runs.items():
            if self.sources:
                loaded = reusable(self.sources[-1].folder, path, chosen)
            joined = (run_folder.recount_temporarily if recount else run_folder.join)(path, chosen, loaded)
            self.sources.append(Source(joined, name=name if len(paths) > 1 else None))
        self._agree()
        if found or out:
            try:
                self._import(found, out, loaded)
            except OSError as error:
                where = out or "the temporary folder"
                raise CannotWrite(
                    f"cannot copy the input into {where} ({describe(error)}); use another --out"
                ) from None
        self.order()

    def _seekable(self, path: Path) -> Path:
        """A pipe can be read only once, and a file is read several times."""
        if str(path) != "-" and (path.is_file() or path.is_dir()):
            return path
        self._spool = self._spool or Scratch()
        copy = self._spool.path / str(len(os.listdir(self._spool.path)))
        try:
            with sys.stdin.buffer if str(path) == "-" else path.open("rb") as pipe, copy.open("wb") as file:
                shutil.copyfileobj(pipe, file)
        except OSError as error:
            raise BadFile(f"cannot read {path}: {error.strerror}") from None
        return copy

    def _agree(self) -> None:
        for source in self.sources[1:]:
            first = self.sources[0].folder.manifest
            other = source.folder.manifest
            if differences := other.differences(first, manifest.SHARED_RULES):
                flags = first.counted_with().recount_flags(other.counted_with())
                raise BadRun(
                    f"{source.name} is counted with {'; '.join(differences)} as {self.sources[0].name} is. "
                    f"To count all alike, pass {flags}"
                )

    def _import(self, found: list[Found], out: Path | None, loaded: TokenCounter | None) -> None:
        chosen = self.chosen
        if self.sources:
            first = self.sources[0].folder
            loaded = first.loaded
            chosen = run_folder.remembered(first.run, first.manifest, chosen)
            chosen["keep_text"] = all(source.folder.manifest.keep_text for source in self.sources)
        servers = sorted({source.folder.manifest.server for source in self.sources})
        if len(servers) > 1:
            if out:
                raise BadRun(
                    f"the runs are counted with --server {' and '.join(servers)}, and a run has only one; "
                    "leave out --out, or pass --server SERVER --recount"
                )
            chosen["server"], loaded = "none", None  # nothing says which of them a file's requests went to
        own_figures = not any(file.format.has_prompts for file in found)
        target = run_folder.ensure(out, chosen, loaded, own_figures)
        given = target.settings
        names: list[str] = []

        def is_new(name: str) -> bool:
            if name not in names:
                names.append(name)
            return not (target.run / "writers" / name).exists()

        if out:
            for member in open_members(self.parts()):
                if is_new(member.writer.name):
                    imports.copy_writer(target.part(), member, given)
            self.sources = []
        for file in found:
            alone = not (out or self.sources or len(found) > 1)
            name = "file" if alone else file.identity()
            if not is_new(name):
                continue
            origin = Origin(file.name, about=About().under(given))
            if file.in_place and not out:
                workers = len(cores.usable(given["cpus"])) if given["shards"] is None else max(given["shards"], 1)
                origin.units = list(records.units(file.path.absolute(), name, workers, target.slow))
                imports.in_place(target.run, name, origin)
            else:
                imports.copy_records(target.run, name, origin, file.read(), durable=bool(out))
        self.sources.append(Source(target, names))

    @property
    def settings(self) -> Settings:
        return self.sources[0].folder.settings

    def parts(self) -> list[Part]:
        return [source.folder.part(source.only, source.name) for source in self.sources]

    def tokenizer_of(self, member: Member) -> TokenCounter:
        """Load the tokenizer that a writer's rows were counted with. Raises SetupError."""
        [folder, *_] = (source.folder for source in self.sources if source.folder.run == member.part.run)
        tokenizer = folder.counter().tokenizer
        if not tokenizer:
            raise BadRun("the run has no tokenizer")
        return tokenizer

    def count(
        self,
        stop: Callable[[], bool] = lambda: False,
        watch: Callable[[Ledger], None] | None = None,
        follow: bool = False,
        temporary: bool = False,
    ) -> None:
        """Count the backlog of each or, with `temporary`, only where that changes no stored run."""
        self.trouble = None
        for source in self.sources:
            own = [source.folder] if source.folder.scratch or not temporary else []
            for each in own + ([] if temporary else list(source.by_definition.values())):
                drain = Drain(each, source.only, cache=self.cache)
                drain.run(stop, follow, watch)
                self.trouble = self.trouble or drain.trouble
                self.shards = max(self.shards, drain.shards)

    def order(self, options: Mapping[str, Any] | None = None) -> build.Order:
        """Where the options need counts that a run lacks, those are a backlog until the next `count`."""
        settings = build.checked({**self.settings, **(options or {})})
        parts = [source.folder_for(settings).part(source.only, source.name) for source in self.sources]
        return build.Order(parts, settings, self.trouble)
