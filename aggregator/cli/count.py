"""`tokenlane count`"""

from __future__ import annotations

import codecs
import datetime
import io
import json
import os
import sys
from collections import deque
from collections.abc import Iterator
from typing import Annotated, cast

import msgspec
import psutil
import typer

from aggregator.cli import common
from aggregator.model.options import Settings
from shards import counter
from shards.counter import TokenCounter
from shards.errors import SetupError, TokenError, describe
from shards.inputs import MAX_BYTES, too_deep
from shards.options import CountOptions, narrow
from shards.pool import cores
from shards.text import ANY, BAD_JSON, loads

_BATCH_BYTES = 1 << 20
# A shard takes some seconds to load a tokenizer, so each must have about that much work.
_FAST_SHARE, _REFERENCE_SHARE = 256 << 20, 8 << 20
_MEMORY_A_SHARD = 1 << 30

Batch = list[tuple[int, bytes | None]]  # lines with their numbers; None for one past the size limit
Answers = list[tuple[int, int | TokenError]]
Job = tuple[str, CountOptions, str]  # what a shard loads, and the digest that it must find


@common.with_options(common.TOKENIZER, common.COUNTING, common.SHARDS)
def count(
    options: common.Options,
    file: Annotated[typer.FileBinaryRead, typer.Argument(metavar="[FILE]", help="Default: standard input.")] = "-",  # type: ignore[assignment]
) -> None:
    """Count JSON Lines of {"text"}, {"token_ids"}, {"segments"} or chat bodies, and print a line for each."""
    settings = Settings(**{"date": datetime.date.today(), **options})
    if settings.tokenizer is None:
        raise SetupError("a tokenizer is needed: name the model's with -t")
    counting = narrow(settings, CountOptions)
    loaded = counter.load(settings.tokenizer, counting)
    if loaded._backend.warning:
        common.say(f"warning: {loaded._backend.warning}")
    batches = _batches(cast(io.BufferedReader, file))
    if blocks := _blocks(settings, os.fstat(file.fileno()).st_size, loaded.backend):
        pinned = msgspec.structs.replace(counting, revision=loaded._binding.revision)
        answers = _in_shards(blocks, (loaded._binding.location, pinned, loaded.digest), batches)
    else:
        answers = (answer(loaded, batch) for batch in batches)
    lines, failed, first = 0, 0, ""
    for results in answers:
        printed = []
        for number, result in results:
            if isinstance(result, int):
                printed.append(f'{{"tokens": {result}}}')
            else:
                message = f"line {number}: {result.message}"
                failed, first = failed + 1, first or message
                printed.append(json.dumps({"error": {"code": result.code, "message": message}}))
        lines += len(printed)
        sys.stdout.write("\n".join(printed) + "\n")
        sys.stdout.flush()
    if failed:
        common.say(f"warning: {failed:,} of {lines:,} lines could not be counted; the first is {first}")
        raise typer.Exit(common.INCOMPLETE)


def _blocks(settings: Settings, size: int, backend: str) -> list[cores.Block]:
    """Return a block for each shard, or none to count in this process. A pipe's size is 0."""
    blocks = cores.blocks(settings.cpus, settings.cores_per_shard, settings.shards)
    if settings.shards is not None:
        return blocks
    wanted = size // (_REFERENCE_SHARE if backend == "reference" else _FAST_SHARE)
    blocks = blocks[: max(1, min(wanted, psutil.virtual_memory().available // _MEMORY_A_SHARD))]
    return blocks if settings.cpus or len(blocks) > 1 else []


def _batches(file: io.BufferedReader) -> Iterator[Batch]:
    """Yield the lines that have arrived, so that a program can write one and wait for its answer."""
    if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise SetupError("the input is UTF-16; save it as UTF-8")
    first = 1
    while data := file.read1(_BATCH_BYTES):
        *whole, start = data.split(b"\n")
        lines: list[bytes | None] = [*whole, _rest(file, start)] if start else [*whole]
        if batch := [(number, line) for number, line in enumerate(lines, first) if not _is_blank(line)]:
            yield batch
        first += len(lines)


def _rest(file: io.BufferedReader, start: bytes) -> bytes | None:
    """Read to the end of the line, without holding more than the limit."""
    rest = file.readline(MAX_BYTES + 1)
    if len(start) + len(rest) <= MAX_BYTES:
        return start + rest
    while rest and not rest.endswith(b"\n"):
        rest = file.readline(_BATCH_BYTES)
    return None


def _is_blank(line: bytes | None) -> bool:
    return line is not None and not line.removeprefix(codecs.BOM_UTF8).strip()


def _decode(line: bytes | None) -> object:
    if line is None:
        return TokenError("too_large", f"it is longer than the limit of {MAX_BYTES:,} bytes")
    try:
        value = loads(line.removeprefix(codecs.BOM_UTF8), ANY)
    except RecursionError:
        return too_deep()
    except UnicodeDecodeError:
        return TokenError("invalid_json", "it is not UTF-8 text; save the file as UTF-8")
    except BAD_JSON as error:
        cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else None
        return TokenError("invalid_json", f"expected one JSON object on each line ({cause or describe(error)})")
    return value if isinstance(value, dict) else TokenError("invalid_input", 'expected an object, like {"text": "Hi"}')


def answer(loaded: TokenCounter, batch: Batch) -> Answers:
    items = [(number, _decode(line)) for number, line in batch]
    counts = iter(loaded.count([item for _, item in items if isinstance(item, dict)]))
    return [(number, item if isinstance(item, TokenError) else next(counts)) for number, item in items]


def load(job: Job) -> TokenCounter:
    name, options, digest = job
    loaded = counter.load(name, options)
    if loaded.digest != digest:
        raise SetupError(f"{name} has changed since counting began; count again")
    return loaded


def _in_shards(blocks: list[cores.Block], job: Job, batches: Iterator[Batch]) -> Iterator[Answers]:
    """Yield the answers in order. A batch that fails is tried again a line at a time, and a line twice."""
    from shards.pool.processes import Pool

    pool = Pool(blocks, f"{__name__}:load", job)
    order: deque[int] = deque()  # the first line of each batch that is under way
    again: deque[Batch] = deque()
    struck: set[int] = set()
    done: dict[int, Answers] = {}
    try:
        while True:
            while pool.idle and (again or len(order) < 4 * len(blocks)):
                if again:
                    batch = again.popleft()
                elif batch := next(batches, []):
                    order.append(batch[0][0])
                elif order:
                    break
                else:
                    return
                pool.submit(batch, f"{__name__}:answer", batch, 60 + sum(len(line or b"") for _, line in batch) / 1e5)
            for outcome in pool.poll(1):
                batch, first = outcome.key, outcome.key[0][0]
                if not outcome.error:
                    done[first] = outcome.value
                elif first in struck:
                    done[first] = [(first, TokenError("engine_failed", outcome.error))]
                else:
                    struck.update([first] if len(batch) == 1 else [])
                    order = deque(sorted({*order, *(number for number, _ in batch)}))
                    again.extend([line] for line in batch)
            while order and order[0] in done:
                yield done.pop(order.popleft())
    finally:
        pool.close()
