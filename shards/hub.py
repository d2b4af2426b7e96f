"""Fetch a model's tokenizer files from the Hugging Face Hub, or from its local cache."""

from __future__ import annotations

from pathlib import Path

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from shards.errors import SetupError, describe

_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tiktoken.model",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
# What AutoTokenizer may read besides. Code is fetched to be read; it runs only under trust_remote_code.
_MORE_FILES = ["config.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "*.py"]


class _Silent(tqdm):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]


def fetch(name: str, revision: str | None, everything: bool) -> Path:
    """Return the snapshot's folder, whose name is the commit."""
    patterns = _FILES + _MORE_FILES if everything else _FILES
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=_Silent))
    except Exception as error:
        if folder := _cached(error):
            return folder
        raise SetupError(f"cannot load tokenizer {name!r}: {_cause(error, revision)}") from None


def _cached(error: Exception) -> Path | None:
    """Another tool fills the cache with the files that it needs, which may be fewer than the patterns name."""
    if isinstance(error, errors.IncompleteSnapshotError):
        folder = Path(error.snapshot_path)
        if (folder / "tokenizer_config.json").exists():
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
