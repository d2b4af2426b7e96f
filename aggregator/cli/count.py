"""`tokenlane count`"""

import io
import json
import os
import sys
from typing import Annotated, cast

import msgspec
import typer

from aggregator.cli import common
from aggregator.drain import lines
from aggregator.model.options import Chosen, ShardOptions, TokenizerOption, with_defaults
from shards.counter import TokenCounter
from shards.errors import BadOption
from shards.inputs import Noted
from shards.options import CountOptions, filled


@common.with_options(TokenizerOption, CountOptions, ShardOptions)
def count(
    options: Chosen,
    file: Annotated[typer.FileBinaryRead, typer.Argument(metavar="[FILE]", help="Default: standard input.")] = "-",  # type: ignore[assignment]
) -> None:
    """Count the tokens of texts and requests.

    It reads JSON Lines of {"text"}, {"token_ids"}, {"segments"} or request bodies, and prints a line for each.
    """
    settings = with_defaults(options)
    if settings["tokenizer"] is None:
        raise BadOption("a tokenizer is needed: name the model's with -t")
    loaded = TokenCounter(settings["tokenizer"], **filled(CountOptions, settings))
    total = 0
    failed = 0
    first = ""
    noted = 0
    first_note = ""
    for results in lines.answers(loaded, cast(io.BufferedReader, file), os.fstat(file.fileno()).st_size, settings):
        printed = []
        for number, result in results:
            if isinstance(result, Noted):
                noted += 1
                first_note = first_note or f"line {number}: {result.notes[0].message}"
                printed.append(json.dumps({"tokens": result, "notes": msgspec.to_builtins(result.notes)}))
            elif isinstance(result, int):
                printed.append(f'{{"tokens": {result}}}')
            else:
                message = f"line {number}: {result.message}"
                failed += 1
                first = first or message
                printed.append(json.dumps({"error": {"code": result.code, "message": message}}))
        total += len(printed)
        sys.stdout.write("\n".join(printed) + "\n")
        sys.stdout.flush()
    if noted:
        common.say(f"warning: {noted:,} of {total:,} counts come with a note; the first is {first_note}")
    if failed:
        common.say(f"warning: {failed:,} of {total:,} lines could not be counted; the first is {first}")
        raise typer.Exit(common.INCOMPLETE)
