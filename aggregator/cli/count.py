"""`tokenlane count`"""

from __future__ import annotations

import codecs
import json
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from aggregator.cli import common
from shards import cores, counter
from shards.counter import TokenCounter
from shards.errors import SetupError, TokenError, describe
from shards.inputs import MAX_BYTES, too_large
from shards.options import CountOptions, narrow
from shards.text import ANY, BAD_JSON, loads

_BATCH_BYTES = 1 << 20
Batch = list[tuple[int, bytes]]  # lines, with their numbers


@common.with_options(common.TOKENIZER, common.COUNTING, common.SHARDS)
def count(
    options: common.Options,
    file: Annotated[typer.FileBinaryRead, typer.Argument(metavar="[FILE]", help="Default: standard input.")] = "-",  # type: ignore[assignment]
) -> None:
    """Count JSON Lines of {"text"}, {"token_ids"}, {"segments"} or chat bodies, and print a line for each."""
    from aggregator import setup
    from aggregator.settings import Settings

    settings = Settings(**options)
    if not settings.tokenizer or not (loaded := setup.load(settings)):
        raise SetupError("a tokenizer is needed: name the model's with -t")
    batches = _batches(file, 0 if file.isatty() else _BATCH_BYTES)
    if settings.shards or (settings.cpus and settings.shards is None):
        blocks = cores.blocks(settings.cpus, settings.cores_per_shard, settings.shards)
        answers = _in_shards(blocks, (settings.tokenizer, narrow(settings, CountOptions), loaded.digest), batches)
    else:
        answers = (answer(loaded, batch) for batch in batches)
    failed = False
    for results in answers:
        for number, result in results:
            if isinstance(result, int):
                print(f'{{"tokens": {result}}}')
            else:
                failed = True
                print(json.dumps({"error": {"code": result.code, "message": f"line {number}: {result.message}"}}))
        sys.stdout.flush()
    raise typer.Exit(common.INCOMPLETE if failed else 0)


def _batches(file: Iterable[bytes], limit: int) -> Iterator[Batch]:
    batch: Batch = []
    size = 0
    for number, line in enumerate(file, 1):
        if number == 1 and line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise SetupError("the input is UTF-16; save it as UTF-8")
        if not (line := line.removeprefix(codecs.BOM_UTF8)) or line.isspace():
            continue
        batch.append((number, line))
        size += len(line)
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _decode(line: bytes) -> object:
    if len(line) > MAX_BYTES:
        return too_large(len(line), MAX_BYTES, "bytes")
    try:
        value = loads(line, ANY)
    except BAD_JSON as error:
        return TokenError("invalid_json", describe(error))
    return value if isinstance(value, dict) else TokenError("invalid_input", 'expected an object, like {"text": "Hi"}')


def answer(loaded: TokenCounter, batch: Batch) -> list[tuple[int, int | TokenError]]:
    items = [(number, _decode(line)) for number, line in batch]
    counts = iter(loaded.count([item for _, item in items if isinstance(item, dict)]))
    return [(number, item if isinstance(item, TokenError) else next(counts)) for number, item in items]


def load(job: tuple[str, CountOptions, str]) -> TokenCounter:
    loaded = counter.load(*job[:2])
    if loaded.digest != job[2]:
        raise SetupError(f"{job[0]} has changed since counting began; count again")
    return loaded


def _in_shards(
    blocks: list[cores.Block], job: tuple[str, CountOptions, str], batches: Iterator[Batch]
) -> Iterator[list[tuple[int, int | TokenError]]]:
    """Yield the answers in order. A batch that fails is tried again a line at a time."""
    from shards.pool import Pool

    pool = Pool(blocks, f"{__name__}:load", job)
    order: deque[int] = deque()  # the first line of each batch that is under way
    again: deque[Batch] = deque()
    done: dict[int, list[tuple[int, int | TokenError]]] = {}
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
                pool.submit(batch, f"{__name__}:answer", batch, 60 + sum(len(line) for _, line in batch) / 1e5)
            for outcome in pool.poll(1):
                batch, first = outcome.key, outcome.key[0][0]
                if outcome.error and len(batch) > 1:
                    order = deque(sorted({*order, *(number for number, _ in batch)}))
                    again.extend([line] for line in batch)
                else:
                    done[first] = (
                        [(first, TokenError("engine_failed", outcome.error))] if outcome.error else outcome.value
                    )
            while order and order[0] in done:
                yield done.pop(order.popleft())
    finally:
        pool.close()
