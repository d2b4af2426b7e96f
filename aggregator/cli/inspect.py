"""`tokenlane inspect`"""

from typing import Annotated

import typer

from aggregator.cli import common
from aggregator.model.options import Chosen
from aggregator.render import terminal
from shards.counter import Recipe
from shards.options import CountOptions, filled
from shards.text import Json


@common.with_options(CountOptions)
def inspect(
    options: Chosen,
    tokenizer: Annotated[str, typer.Argument(metavar="TOKENIZER", help="A Hub id, folder, file or encoding.")],
    as_json: common.AsJson = False,
) -> None:
    """Show what a tokenizer is, and which backends can count with it."""
    facts: Json = {"name": tokenizer} | Recipe(tokenizer, filled(CountOptions, options)).load().describe()
    if as_json:
        common.print_json(facts)
        return
    facts["vocabulary"] = "{tokens:,} tokens, {special:,} of them special".format(**facts["vocabulary"])
    verdicts = facts.pop("backends")
    for name, value in (facts | {f"  {name}": verdict for name, verdict in verdicts.items()}).items():
        # Not a table, which would cut or fold a digest on a narrow terminal.
        if value is not None:
            print(f"{name:<18}{terminal.printable(value)}")
