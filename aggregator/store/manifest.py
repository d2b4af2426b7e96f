"""`run.json`: the format's version, and the tokenizer and settings that a run's rows are counted with."""

from __future__ import annotations

import datetime
from pathlib import Path

import msgspec

from aggregator.store import files, seal
from shards.errors import BadRun
from shards.options import read_object

FORMAT = 3
# The settings that decide a count, beside the tokenizer. Runs of different servers can be reported together.
SHARED_RULES = ("loader", "special_tokens")
RULES = ("server", *SHARED_RULES)


class Tokenizer(msgspec.Struct, frozen=True):
    name: str
    location: str
    revision: str | None
    digest: str
    backend: str
    warning: str | None  # why the backend that was asked for gave way
    model_code: bool


class CountedWith(msgspec.Struct, frozen=True):
    """A report's `tokenizer`."""

    name: str | None = None
    digest: str | None = None
    backend: str | None = None
    revision: str | None = None
    server: str | None = None
    loader: str | None = None
    special_tokens: str | None = None

    def is_same_tokenizer(self, other: CountedWith) -> bool:
        """Each server loads a tokenizer in its own way, which may change the digest. Then its name must tell."""
        if self.digest == other.digest:
            return True
        return self.server != other.server and (self.name, self.revision) == (other.name, other.revision)

    def other_rules(self, other: CountedWith) -> list[str]:
        return [name for name in SHARED_RULES if getattr(self, name) != getattr(other, name)]

    def recount_flags(self, other: CountedWith) -> str:
        """Return the flags that count two runs alike. A recount keeps each run's own value of a setting not given."""
        flags = [f"--{name.replace('_', '-')} {getattr(self, name)}" for name in self.other_rules(other) if self.loader]
        if not flags and self.name == other.name:
            flags = ["--chat-template FILE" if self.revision == other.revision else "--revision REVISION"]
        return " ".join(["-t TOKENIZER", *flags, "--recount"])


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    generation: int = 0
    tokenizer: Tokenizer | None
    # Not Literals: a later release may add values, and its rows can still be read.
    server: str = "none"
    loader: str
    special_tokens: str
    backend: str
    chat_template: str | None  # a file in the run
    date: datetime.date
    keep_text: bool
    definitions: tuple[str, ...] = ()  # those whose own counts the rows have too
    own_figures: bool = False  # it has no tokenizer, since its files' own figures stand in
    of_requests: bool = False  # the user named no tokenizer, and this one is of the requests' model

    def differences(self, other: Manifest, rules: tuple[str, ...] = RULES) -> list[str]:
        """Name what would make the two count differently."""
        mine = self.counted_with()
        theirs = other.counted_with()
        found = []
        if not (mine.digest == theirs.digest if "server" in rules else mine.is_same_tokenizer(theirs)):
            names = [f"{it.name} ({it.digest[:12]})" if it.digest else "none" for it in (mine, theirs)]
            found.append(f"tokenizer digest {', not '.join(names)}")
        for name in rules:
            if getattr(self, name) != getattr(other, name):
                found.append(f"{name} {getattr(self, name)}, not {getattr(other, name)}")
        return found

    def counted_with(self) -> CountedWith:
        facts = {name: getattr(self.tokenizer, name, None) for name in ("name", "digest", "backend", "revision")}
        return CountedWith(**facts, server=self.server, loader=self.loader, special_tokens=self.special_tokens)


def exists(run: Path) -> bool:
    return (run / "run.json").exists()


def read(run: Path) -> Manifest:
    if not exists(run):
        raise BadRun(f"{run} is not a run directory: it has no run.json; give an Aggregator's run_dir or an --out")
    fields = read_object(run / "run.json", "the run's manifest")
    if seal.is_intact((run / "run.json").read_bytes()) is False:
        raise BadRun(f"{run / 'run.json'} fails its checksum; restore it or, if you edited it, delete its check field")
    version = fields.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise BadRun(f"{run} has run format {version}, newer than this Tokenlane's {FORMAT}; upgrade Tokenlane")
    try:
        return msgspec.convert(fields, Manifest)
    except msgspec.ValidationError as error:
        raise BadRun(f"{run / 'run.json'} is damaged ({error}); restore it") from None


def write(run: Path, manifest: Manifest, durable: bool) -> None:
    with files.replacing(run / "run.json", durable) as scratch:
        scratch.write_bytes(seal.sealed_json(manifest))
