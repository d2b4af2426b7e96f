"""Count JSON Lines in order, for `tokenlane count`: in this process, or in shards."""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import closing

from aggregator.model.options import ShardOptions, shard_blocks
from shards.counter import TokenCounter
from shards.errors import BadFile, TokenError, describe
from shards.inputs import MAX_BYTES, too_deep
from shards.pool import scheduler
from shards.pool.processes import Pool
from shards.pool.scheduler import Attempt, Work
from shards.text import ANY, BAD_JSON, loads

_BATCH_BYTES = 1 << 20

Batch = list[tuple[int, bytes | TokenError]]  # lines with their numbers
Answers = list[tuple[int, int | TokenError]]


def answers(loaded: TokenCounter, file: io.BufferedReader, size: int, given: ShardOptions) -> Iterator[Answers]:
    """`size` is the file's, or 0 for a pipe."""
    blocks = shard_blocks(given)
    batches = _batches(file)
    if given["shards"] is None:
        blocks = scheduler.affordable(blocks, scheduler.worth(size, loaded.backend == "reference"))
        blocks = blocks if given["cpus"] or len(blocks) > 1 else []
    if not blocks:
        yield from (answer(loaded, batch) for batch in batches)
        return
    with closing(Pool(blocks, "shards.counter:Recipe.load", loaded.recipe)) as pool:
        sized = (Work(it, len(it), sum(len(line) for _, line in it if isinstance(line, bytes))) for it in batches)
        yield from scheduler.in_order(pool, sized, f"{__name__}:answer", _lines, 4 * len(blocks))


def _lines(attempt: Attempt[Batch]) -> Batch:
    batch = attempt.work.key[attempt.start : attempt.stop]
    return [(batch[0][0], TokenError("engine_failed", attempt.cause))] if attempt.cause else batch


def _batches(file: io.BufferedReader) -> Iterator[Batch]:
    """Yield the lines that have arrived, so that a program can write one and wait for its answer."""
    if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise BadFile("the input is UTF-16; save it as UTF-8")
    first = 1
    while data := file.read1(_BATCH_BYTES):
        *whole, start = data.split(b"\n")
        lines: list[bytes | TokenError] = [*whole, _rest(file, start)] if start else [*whole]
        if batch := [(number, line) for number, line in enumerate(lines, first) if not _is_blank(line)]:
            yield batch
        first += len(lines)


def _rest(file: io.BufferedReader, start: bytes) -> bytes | TokenError:
    """Read to the end of the line, without holding more than the limit."""
    rest = file.readline(MAX_BYTES + 1)
    if len(start) + len(rest) <= MAX_BYTES:
        return start + rest
    while rest and not rest.endswith(b"\n"):
        rest = file.readline(_BATCH_BYTES)
    return TokenError("too_large", f"it is longer than the limit of {MAX_BYTES:,} bytes")


def _is_blank(line: bytes | TokenError) -> bool:
    return isinstance(line, bytes) and not line.removeprefix(codecs.BOM_UTF8).strip()


def _decode(line: bytes) -> object:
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
    items = [(number, _decode(line) if isinstance(line, bytes) else line) for number, line in batch]
    counts = iter(loaded.count([item for _, item in items if isinstance(item, dict)]))
    return [(number, item if isinstance(item, TokenError) else next(counts)) for number, item in items]
