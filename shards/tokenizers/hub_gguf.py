"""Fetch the metadata of one GGUF file from the Hub, by range requests, and keep it in the Hub's cache of assets."""

import os
import re
import tempfile
from pathlib import Path

from huggingface_hub import cached_assets_path, constants, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]

from shards.errors import BadTokenizer, SetupError
from shards.tokenizers import hub
from shards.tokenizers.formats import gguf
from shards.tokenizers.formats.gguf_header import Header

# What follows the model's name in a file's: its quantization, and the number of its part.
_VARIANT = re.compile(r"(?:^|[-._])(?:ud-|i1-|[it]?q\d|b?fp?\d\d|[mn][xv]fp\d|\d{5}-of-|gguf$).*")
_USUAL = "Q4_K_M"  # what llama-server takes from a repository


def split_name(name: str) -> tuple[str, str]:
    """Return the repository, and the quantization or the file that the name asks for, if any.

    >>> split_name("org/model-GGUF:Q8_0"), split_name("org/model-GGUF/Q8/model.gguf")
    (('org/model-GGUF', 'Q8_0'), ('org/model-GGUF', 'Q8/model.gguf'))
    """
    parts = re.fullmatch(r"([^/:]+/[^/:]+)(?::(.+)|/(.+\.gguf))", name)
    return (parts[1], parts[2] or parts[3]) if parts else (name, "")


def fetch(repository: str, commit: str, listing: list[str], wanted: str) -> Path:
    """Return a local file that starts as the chosen one does."""
    file = _choose(repository, gguf.models(listing), wanted)
    whole = try_to_load_from_cache(repository, file, revision=commit)
    if isinstance(whole, str):
        return Path(whole)
    try:
        path = cached_assets_path("tokenlane", repository, commit) / file.replace("/", "--")
        if not path.exists():
            url = hf_hub_url(repository, file, revision=commit)
            header = Header(f"{repository}/{file}", lambda offset, size: _read(url, offset, size))
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as scratch:
                scratch.write(header.data)
            os.replace(scratch.name, path)
    except SetupError:
        raise
    except Exception as error:
        raise hub.failure(repository, commit, error) from None
    return path


def _choose(repository: str, files: list[str], wanted: str) -> str:
    if wanted.endswith(".gguf"):
        found = [file for file in files if gguf.first_part(wanted) in (file, Path(file).name)]
    else:
        found = _quantized(files, wanted) if wanted else files
    if not found:
        known = f"it has {', '.join(files[:8])}" if files else "it has none"
        raise BadTokenizer(f"{repository} has no GGUF model {wanted!r}; {known}")
    if wanted in found:
        return wanted
    models = {_VARIANT.sub("", Path(file).name.lower()): file for file in found}
    if len(models) > 1:
        raise BadTokenizer(
            f"{repository} has GGUF files of several models ({', '.join(list(models.values())[:4])}); "
            f"name the one that you serve, as in {repository}/{found[0]}"
        )
    return (_quantized(found, _USUAL) or found)[0]


def _quantized(files: list[str], quantization: str) -> list[str]:
    return [file for file in files if re.search(rf"(?:^|[-._/]){re.escape(quantization)}[-.]", file, re.IGNORECASE)]


def _read(url: str, offset: int, size: int) -> bytes:
    """A mirror may ignore the range and send the whole file, so the reply is dropped once it has given enough."""
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with http_stream_backoff("GET", url, headers=headers, timeout=timeout, retry_on_exceptions=()) as response:
        if response.status_code == 416:  # the file ends before the offset
            return b""
        hf_raise_for_status(response)
        start = 0 if response.status_code == 206 else offset
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) >= start + size:
                break
    return bytes(data[start : start + size])
