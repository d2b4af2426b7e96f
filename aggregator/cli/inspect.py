"""`tokenlane inspect`"""

from typing import Annotated, Any

import typer

from aggregator.cli import common
from aggregator.model.options import (
    with_defaults,
)
from aggregator.render import terminal
from shards.counter import Recipe
from shards.engines import backends
from shards.errors import TokenError
from shards.options import CountOptions, filled


@common.with_options(CountOptions)
def inspect(
    options: common.Chosen,
    tokenizer: Annotated[str, typer.Argument(metavar="TOKENIZER", help="A Hub id, folder, file or encoding.")],
    as_json: common.Json = False,
) -> None:
    """Show what a tokenizer is, and which backends can count with it."""
    facts = _facts(tokenizer, filled(CountOptions, with_defaults(options)))
    if as_json:
        common.print_json(facts)
        return
    facts["vocabulary"] = "{tokens:,} tokens, {special:,} of them special".format(**facts["vocabulary"])
    verdicts = facts.pop("backends")
    for name, value in (facts | {f"  {name}": verdict for name, verdict in verdicts.items()}).items():
        # Not a table, which would cut or fold a digest on a narrow terminal.
        if value is not None:
            print(f"{name:<18}{terminal.printable(value)}")


def _facts(name: str, options: CountOptions) -> dict[str, Any]:
    loaded = Recipe(name, options).load()
    binding, vocabulary = loaded._binding, loaded._binding.vocabulary
    verdicts = {"reference": "usable: it defines the right count"}
    for backend in backends.FAST:
        engine = backend == loaded.backend or backends.load_fast(backend, vocabulary, lambda: loaded._backend.reference)
        verdicts[backend] = f"not usable: it {engine}" if isinstance(engine, str) else "usable: it passes the probes"
    [chat] = loaded.count([{"messages": [{"role": "user", "content": "Hi"}]}])
    source = "the model's code" if binding.code else f"Jinja ({', '.join(binding.templates)})"
    if encoder := loaded._renderers[loaded._server].rules.encoder:
        source = f"the {encoder} encoder"
    return {
        "name": name,
        "family": binding.family,
        "revision": binding.revision,
        "digest": loaded.digest,
        "vocabulary": {"tokens": len(loaded.inventory()), "special": len(vocabulary.controls)},
        "template": chat.message if isinstance(chat, TokenError) else f'{source}; a chat of "Hi" is {chat} tokens',
        "backend": loaded.backend,
        "backends": verdicts,
    }
