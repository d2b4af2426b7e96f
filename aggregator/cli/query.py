"""`tokenlane query`"""

import csv
import json
import sys
from collections.abc import Iterable
from decimal import Decimal
from itertools import chain, islice
from typing import Annotated, Any, Literal

import msgspec
import typer
from rich.table import Table

from aggregator.cli import common
from aggregator.model.options import Chosen, ReportOptions, ShardOptions, TokenizerOption
from aggregator.render import terminal
from shards.errors import BadOption, BadQuery
from shards.options import CountOptions
from shards.options import table as option_table
from shards.text import Json, mend

_BRIEF = "id, status, isl, osl, ttft_ms, tpot_ms, e2e_ms, finish_reason"
_WHOLE = "* exclude (chunk_ns, chunk_bytes)"
_TABLE_ROWS = 1000
_BATCH_ROWS = 256  # a row with its chunks is large as Python's objects, and a table needs few
_WARMUP = option_table(ReportOptions)["warmup"].help
_JSON = msgspec.json.Encoder(enc_hook=str, decimal_format="number")
Rows = Iterable[Json]


@common.with_options(TokenizerOption, CountOptions, ShardOptions)
def query(
    options: Chosen,
    run: common.RunOrFile,
    sql: Annotated[
        str | None, typer.Argument(metavar="[SQL]", help="A DuckDB SELECT over the tables `requests` and `problems`.")
    ] = None,
    wanted: Annotated[str | None, typer.Option("--id", metavar="ID", help="Show the requests with this id.")] = None,
    form: Annotated[Literal["table", "jsonl", "csv"], typer.Option("--format", help="How to print.")] = "table",
    warmup: Annotated[str | None, typer.Option(metavar="AMOUNT", help=_WARMUP)] = None,
) -> None:
    """Show a run's requests, or query them with SQL."""
    from aggregator.api.sources import Sources
    from aggregator.figures.given_up import open_members
    from aggregator.report.integrity import backlog_notice
    from aggregator.report.selection import after_warmup
    from aggregator.store import sql as database

    if sql is not None and wanted is not None:
        raise BadOption("give SQL or --id, not both")
    sources = Sources([run], options)
    sources.count(temporary=True)
    members = open_members(sources.parts())
    if backlog := backlog_notice(members):
        common.say(f"warning: {backlog.message}")
    # A stored run's bad input was reported when it was counted; a file's is met here.
    unreadable = []
    if any(source.folder.scratch for source in sources.sources):
        with database.query(members, "select problem from problems where status = 'unreadable'") as reader:
            unreadable = reader.read_all()["problem"]
    if unreadable:
        common.say(f"warning: {len(unreadable):,} unreadable ({unreadable[0]}); the query 'from problems' lists them")
    if sql is None:
        columns = _BRIEF if form == "table" and wanted is None else _WHOLE
        sql = (
            f"select {columns} from requests {'' if wanted is None else 'where id = ?'} order by start_ns, writer, seq"
        )
    only = after_warmup(members, {"warmup": warmup})
    with database.query(members, sql, [] if wanted is None else [mend(wanted)], only, batch_rows=_BATCH_ROWS) as reader:
        rows: Rows = chain.from_iterable(map(database.as_dicts, reader))
        if wanted is not None:
            rows = list(rows)
            if not rows:
                raise BadQuery(f"no counted request{' after the warm-up' if warmup else ''} has the id {wanted!r}")
        printers = {"table": _table if wanted is None else _cards, "jsonl": _jsonl, "csv": _csv}
        printers[form](reader.schema.names, rows)
    raise typer.Exit(common.INCOMPLETE if backlog or unreadable else 0)


def _text(value: Any) -> str:
    return _JSON.encode(value).decode() if isinstance(value, dict | list) else str(value)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return "-" if value is None else terminal.printable(_text(value))


def _table(names: list[str], rows: Rows) -> None:
    shown = list(islice(rows, _TABLE_ROWS + 1))
    cells = [list(map(_cell, row.values())) for row in shown[:_TABLE_ROWS]]
    for line in terminal.table_lines(list(map(terminal.printable, names)), cells):
        print(line)
    if len(shown) > _TABLE_ROWS:
        common.say(f"warning: the table shows the first {_TABLE_ROWS:,} rows; --format jsonl and csv give all")


def _cards(names: list[str], rows: Rows) -> None:
    card = Table.grid(padding=(0, 2))
    for row in rows:
        for name in names:
            card.add_row(name, terminal.plain(_cell(row[name])))
        card.add_row()
    terminal.show(card)


def _jsonl(names: list[str], rows: Rows) -> None:
    for row in rows:
        # msgspec gives null for the infinities that JSON lacks; json escapes all that a terminal would act on.
        print(json.dumps(json.loads(_JSON.encode(row))))


def _csv(names: list[str], rows: Rows) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(map(_inert, names))
    writer.writerows(map(_inert, row.values()) for row in rows)


def _inert(value: Any) -> Any:
    from aggregator.render.spreadsheet import inert

    if value is None or isinstance(value, int | float | Decimal):
        return value
    return inert(terminal.printable(_text(value)) if sys.stdout.isatty() else _text(value))
