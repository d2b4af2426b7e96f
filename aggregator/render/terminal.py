"""What everything shown in a terminal is made of: safe text and tables."""

import io
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from rich import box
from rich.cells import cell_len, set_cell_size
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from aggregator.model.codes import Notice

WIDTH = 80
_MOST_BARS = 50
# Control characters, and those that reorder a line.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out what a terminal would act on."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def plain(text: str, style: str = "") -> Text:
    """Users' text is never markup."""
    return Text(printable(text), style)


def new_table(first: str, *others: str) -> Table:
    """Only the first heading may be users' text. The others may have two lines."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1), show_edge=False)
    table.add_column(plain(first), no_wrap=True)
    for name in others:
        table.add_column(Text(name), justify="right", no_wrap=True)
    return table


def table_lines(names: list[str], rows: list[list[str]]) -> Iterator[str]:
    """Lay printable text out as `new_table` does. rich takes a third of a millisecond for each cell."""
    first, *widths = [max(map(cell_len, column)) for column in zip(names, *rows, strict=True)]
    for cells in [names, *rows]:
        others = [" " * (width - cell_len(cell)) + cell for width, cell in zip(widths, cells[1:], strict=True)]
        line = "  ".join([set_cell_size(cells[0], first), *others])
        yield line
        if cells is names:
            yield ("-" if Console().options.ascii_only else "─") * cell_len(line)


def wrapped(text: str, label: str = "", style: str = "") -> Text:
    """Fill lines, the first of which starts with `label`."""
    filled = textwrap.TextWrapper(WIDTH, label, " " * len(label), break_long_words=False, break_on_hyphens=False)
    return Text(filled.fill(printable(text)), style)


def bars(values: Sequence[float]) -> str:
    """Draw a series in one line, with neighbours averaged if they are many. Some value is above 0."""
    step = math.ceil(len(values) / _MOST_BARS)
    means = [fmean(values[at : at + step]) for at in range(0, len(values), step)]
    levels = "_.:-=+*#@" if Console().options.ascii_only else "_▁▂▃▄▅▆▇█"
    return "".join(levels[math.ceil(round(8 * mean / max(means), 6))] for mean in means)


def warning_lines(notices: Iterable[Notice]) -> list[str]:
    return [printable(f"warning: {notice.code}: {notice.message}") for notice in notices]


def show(renderable: RenderableType, console: Console | None = None) -> None:
    """A figure is never cut to fit: a narrow terminal wraps the line instead."""
    console = console or Console(highlight=False)
    needed = console.measure(renderable, options=console.options.update_width(10_000)).maximum
    console.size = max(console.width, needed), console.height
    console.print(renderable)


def as_text(renderable: RenderableType) -> str:
    file = io.StringIO()
    show(renderable, Console(file=file, force_terminal=False, force_jupyter=False, highlight=False))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def cells(table: Table) -> list[list[str]]:
    """Return a table's text by rows, with the headings first, for another layout."""
    columns = ([str(column.header).replace("\n", " ").strip(), *map(str, column.cells)] for column in table.columns)
    return [list(row) for row in zip(*columns, strict=True)]
