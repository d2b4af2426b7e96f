"""Fetch a model's tokenizer files from the Hugging Face Hub, or from its local cache."""

import glob
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import cached_assets_path, constants, errors, hf_hub_download, model_info, snapshot_download
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from shards.errors import BadTokenizer, describe
from shards.tokenizers.formats import table

_CONFIG = "tokenizer_config.json"
_FILES = [
    "tokenizer.json",
    _CONFIG,
    "config.json",
    ".gitattributes",  # every repository has it, and the Hub's client warns if no file matches
    "added_tokens.json",
    "special_tokens_map.json",
    "tiktoken.model",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
# What AutoTokenizer may read besides. Code is fetched to be read; it runs only under trust_remote_code.
_MORE_FILES = ["vocab.*", "merges.txt", "*.model", "*.tiktoken", "*.py"]


class _Silent(tqdm):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]


def fetch(name: str, revision: str | None, everything: bool, files: Sequence[str] = ()) -> Path:
    """Return the snapshot's folder, whose name is the commit. It has `files` too."""
    patterns = [*_FILES, *(_MORE_FILES if everything else ()), *map(glob.escape, files)]
    try:
        if known := _known_paths(name, revision):  # a commit never changes, so the cache answers for it
            for path in filter_repo_objects(known, allow_patterns=patterns):
                hf_hub_download(name, path, revision=revision, tqdm_class=_Silent)
        else:
            # snapshot_download's own calls have no time limit, so a network that drops packets would hang it.
            info = model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            with suppress(OSError):
                _listing_file(name, info.sha or "").write_text(json.dumps([it.rfilename for it in info.siblings or ()]))
        only = {"allow_patterns": _CONFIG if known else patterns, "local_files_only": bool(known)}
        snapshot = Path(snapshot_download(name, revision=revision, tqdm_class=_Silent, **only))  # type: ignore[call-overload]
        snapshot.mkdir(parents=True, exist_ok=True)  # only a file makes the folder
        return snapshot
    except Exception as error:
        folder = None if isinstance(error, errors.RevisionNotFoundError) else _cached(name, revision)
        if folder and all((folder / file).exists() for file in files):
            return folder
        raise failure(name, revision, error) from None


def listing(name: str, folder: Path) -> list[str]:
    """Return the paths of a snapshot's repository. A cache that another tool filled knows only those that it holds."""
    return _known_paths(name, folder.name) or [str(path.relative_to(folder)) for path in folder.rglob("*")]


def failure(name: str, revision: str | None, error: BaseException) -> BadTokenizer:
    return BadTokenizer(f"cannot load tokenizer {name!r}: {_cause(error, revision)}")


def _listing_file(name: str, commit: str) -> Path:
    return cached_assets_path("tokenlane", name, "listings") / f"{commit}.json"


def _known_paths(name: str, revision: str | None) -> list[str]:
    with suppress(OSError, ValueError):
        if revision and re.fullmatch("[0-9a-f]{40}", revision):
            return list(json.loads(_listing_file(name, revision).read_text()))
    return []


def _cached(name: str, revision: str | None) -> Path | None:
    """Another tool fills the cache with the files that it needs, which may be fewer than the patterns name."""
    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=_CONFIG, local_files_only=True))
        if (folder / _CONFIG).exists() or table.find(listing(name, folder)):
            return folder
    return None


def _cause(error: BaseException, revision: str | None) -> str:
    local = "or give a folder that holds its tokenizer.json"
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, errors.HfHubHTTPError):
        error = error.__cause__
    if isinstance(error, errors.HFValidationError):
        return "it is not a folder, a file, a tiktoken encoding or a Hub id such as Qwen/Qwen3-8B"
    if isinstance(error, errors.GatedRepoError):
        return f"the model is gated; accept its terms on the Hub and set HF_TOKEN, {local}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the Hub has no revision {revision!r} of it; check --revision"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status in (401, 403, 404):
            return (
                f"no such folder or file, and the Hub has not found it or keeps it private (HTTP {status}); "
                f"check the name, set HF_TOKEN, {local}"
            )
        return f"the Hub answered HTTP {status}; try again, {local}"
    return (
        f"no such folder or file, it is not in the local cache, and the Hub cannot be reached "
        f"({describe(error.__cause__ or error)[:120]}); check the network and HF_HUB_OFFLINE, {local}"
    )
