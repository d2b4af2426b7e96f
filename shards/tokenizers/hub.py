"""Fetch a model's tokenizer files from the Hugging Face Hub, or from its local cache."""

import glob
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import msgspec
from huggingface_hub import cached_assets_path, constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    filter_repo_objects,
    hf_raise_for_status,
    http_backoff,
    validate_repo_id,
)
from huggingface_hub.utils.tqdm import tqdm

from shards.errors import BadTokenizer, describe
from shards.tokenizers.formats import table

_COMMIT = "^[0-9a-f]{40}$"
_RETRIES = 5  # as the Hub's client makes for a file that it lacks
_CONFIG = "tokenizer_config.json"
_FILES = [
    "tokenizer.json",
    _CONFIG,
    "config.json",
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


class _ListedFile(msgspec.Struct):
    rfilename: str


class _Repository(msgspec.Struct):
    sha: Annotated[str, msgspec.Meta(pattern=_COMMIT)]
    siblings: list[_ListedFile] = []


def fetch(name: str, revision: str | None, everything: bool, files: Sequence[str] = ()) -> Path:
    """Return the snapshot's folder, whose name is the commit. It has all of the tokenizer's files, and `files` too."""
    patterns = [*_FILES, *(_MORE_FILES if everything else ()), *map(glob.escape, files)]
    cached = _cached(name, revision, patterns, files)
    try:
        commit, paths = _resolve(name, revision, retries=0 if cached else _RETRIES)
    except Exception as error:
        if cached and not isinstance(error, errors.RevisionNotFoundError):
            return cached
        raise failure(name, revision, error) from None
    for path in filter_repo_objects(paths, allow_patterns=patterns):
        try:
            hf_hub_download(name, path, revision=commit, tqdm_class=_Silent)
        except Exception as error:
            raise BadTokenizer(f"cannot load {path} of tokenizer {name!r}: {_cause(error, revision)}") from None
    return _publish(name, revision or "main", commit)


def listing(name: str, folder: Path) -> list[str]:
    """Return the paths of a snapshot's repository. A cache that another tool filled knows only those that it holds."""
    return _known_paths(name, folder.name) or [str(path.relative_to(folder)) for path in folder.rglob("*")]


def failure(name: str, revision: str | None, error: BaseException) -> BadTokenizer:
    return BadTokenizer(f"cannot load tokenizer {name!r}: {_cause(error, revision)}")


def _listing_file(name: str, commit: str) -> Path:
    return cached_assets_path("tokenlane", name, "listings") / f"{commit}.json"


def _known_paths(name: str, revision: str) -> list[str]:
    with suppress(OSError, ValueError):
        if re.fullmatch(_COMMIT, revision):
            return list(json.loads(_listing_file(name, revision).read_text()))
    return []


def _resolve(name: str, revision: str | None, retries: int) -> tuple[str, list[str]]:
    """Return the commit and its paths. `snapshot_download` would ask with no time limit, and not retry a 429."""
    validate_repo_id(name)
    known = _known_paths(name, revision or "")
    if revision and known:  # a commit never changes
        return revision, known
    url = f"{constants.ENDPOINT}/api/models/{name}"
    if revision:
        url += f"/revision/{quote(revision, safe='')}"
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    response = http_backoff(
        "GET", url, headers=build_hf_headers(), timeout=timeout, max_retries=retries, retry_on_exceptions=()
    )
    hf_raise_for_status(response)
    info = msgspec.json.decode(response.content, type=_Repository)
    paths = [file.rfilename for file in info.siblings]
    with suppress(OSError):
        _listing_file(name, info.sha).write_text(json.dumps(paths))
    return info.sha, paths


def _publish(name: str, revision: str, commit: str) -> Path:
    """Point a branch or tag at a snapshot that is now whole, so that it is found offline."""
    root = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
    snapshot = root / "snapshots" / commit
    ref = root / "refs" / revision
    with suppress(OSError):  # the cache may be read-only
        snapshot.mkdir(parents=True, exist_ok=True)  # a repository of GGUF files may have nothing to download
        if revision != commit and not (ref.exists() and ref.read_text() == commit):
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(commit)
    return snapshot


def _cached(name: str, revision: str | None, patterns: list[str], files: Sequence[str]) -> Path | None:
    """Return the snapshot in the cache, unless it is known to lack a file: by our listing, or by the Hub's client's."""
    with suppress(OSError, errors.HFValidationError):
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=_FILES, local_files_only=True))
        paths = listing(name, folder)
        needed = [*files, *filter_repo_objects(paths, allow_patterns=patterns)]
        if all((folder / path).exists() for path in needed) and (_CONFIG in paths or table.find(paths)):
            return folder
    return None


def _cause(error: BaseException, revision: str | None) -> str:
    local = "or give a folder that holds its tokenizer.json"
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, errors.HfHubHTTPError):
        error = error.__cause__
    match error:
        case errors.HFValidationError():
            return "it is not a folder, a file, a tiktoken encoding or a Hub id such as Qwen/Qwen3-8B"
        case errors.GatedRepoError():
            return f"the model is gated; accept its terms on the Hub and set HF_TOKEN, {local}"
        case errors.RevisionNotFoundError():
            return f"the Hub has no revision {revision!r} of it; check --revision"
        case errors.HfHubHTTPError(response=response) if response.status_code in (401, 403, 404):
            return (
                "no such folder or file, and the Hub has not found it or keeps it private "
                f"(HTTP {response.status_code}); check the name, set HF_TOKEN, {local}"
            )
        case errors.HfHubHTTPError(response=response):
            return f"the Hub answered HTTP {response.status_code}; try again, {local}"
    return (
        f"no such folder or file, the local cache lacks all or part of it, and the Hub cannot be reached "
        f"({describe(error.__cause__ or error)[:120]}); check the network and HF_HUB_OFFLINE, {local}"
    )
