"""`run.json`: the format's version, and the tokenizer and settings that a run's rows are counted with."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from pathlib import Path

import msgspec

from aggregator.store import files, seal
from shards.errors import BadRun
from shards.options import read_object

FORMAT = 2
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

    def differences(self, other: Manifest, rules: tuple[str, ...] = RULES) -> list[str]:
        """Name what would make the two count differently."""

        def digest(manifest: Manifest) -> str:
            return f"{manifest.tokenizer.name} ({manifest.tokenizer.digest[:12]})" if manifest.tokenizer else "none"

        found = []
        by_digest = (self.tokenizer and self.tokenizer.digest) == (other.tokenizer and other.tokenizer.digest)
        if not (by_digest if "server" in rules else is_same_tokenizer(self.counted_with(), other.counted_with())):
            found.append(f"tokenizer digest {digest(self)}, not {digest(other)}")
        for name in rules:
            if getattr(self, name) != getattr(other, name):
                found.append(f"{name} {getattr(self, name)}, not {getattr(other, name)}")
        return found

    def counted_with(self) -> dict[str, str | None]:
        """As a report's `tokenizer` has it."""
        facts = {name: getattr(self.tokenizer, name, None) for name in ("name", "digest", "revision")}
        return facts | {name: getattr(self, name) for name in RULES}


def is_same_tokenizer(a: Mapping[str, str | None], b: Mapping[str, str | None]) -> bool:
    """Each server loads a tokenizer in its own way, which may change the digest. Then its name must tell."""
    if a["digest"] == b["digest"]:
        return True
    return a["server"] != b["server"] and (a["name"], a["revision"]) == (b["name"], b["revision"])


def recount_flags(a: Mapping[str, str | None], b: Mapping[str, str | None]) -> str:
    """Return the flags that count two runs alike. A recount keeps each run's own value of any setting not given."""
    rules = [f"--{name.replace('_', '-')} {a[name]}" for name in SHARED_RULES if a[name] and a[name] != b[name]]
    if not rules and a["name"] == b["name"]:
        rules = ["--chat-template FILE" if a["revision"] == b["revision"] else "--revision REVISION"]
    return " ".join(["-t TOKENIZER", *rules, "--recount"])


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
        scratch.write_bytes(seal.sealed_json(msgspec.json.format(msgspec.json.encode(manifest))))
