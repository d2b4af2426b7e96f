"""A report as Markdown, as CSV and in a notebook. Users' text stays text in each."""

import csv
import html
import io
import re
from collections.abc import Iterator

from msgspec.structs import asdict
from rich.table import Table
from rich.text import Text

from aggregator.figures.metrics import SHARES
from aggregator.render import report_text
from aggregator.render.conclusions import Line
from aggregator.render.terminal import cells, printable
from aggregator.report.results import Figures, ReportData, Requests

# An underscore within a word starts nothing. The names that GitHub links by itself are parted by a word joiner.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")
_LINKED = re.compile(r"@|#(?=\d)|:(?=//)|www(?=\.)", re.I)


def _blocks(data: ReportData) -> Iterator[str | Table | list[Line]]:
    """Yield the terminal's sections as headings, tables and labelled lines, and then the warnings."""
    yield " ".join(report_text.heading(data).plain.split())
    for part in report_text.sections(data):
        if isinstance(part, Table | Text):
            yield part if isinstance(part, Table) else part.plain
            continue
        joined: list[Line] = []
        for label, text in (line for line in part if isinstance(line, tuple)):
            joined.append((label, text) if label else (joined[-1][0], f"{joined.pop()[1]}; {text}"))
        yield joined
    if data.warnings:
        yield [(f"Warning {warning.code}", warning.message) for warning in data.warnings]


def _escaped(text: str) -> str:
    return _LINKED.sub(r"\g<0>&#8288;", _MARKUP.sub(r"\\\g<0>", printable(text)))


def markdown(data: ReportData) -> str:
    found = []
    for block in _blocks(data):
        if isinstance(block, str):
            found.append(f"**{_escaped(block.strip())}**")
        elif isinstance(block, Table):
            head, *rows = ([_escaped(cell) for cell in row] for row in cells(block))
            rule = ["---", *["--:"] * (len(head) - 1)]
            found.append("\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows)))
        else:
            found.append("\n".join(f"- **{_escaped(label)}:** {_escaped(text)}" for label, text in block))
    return "\n\n".join(found) + "\n"


def notebook(data: ReportData) -> str:
    """Plain HTML, which takes the notebook's own style. The classes keep MathJax away from dollar signs."""

    def tag(name: str, text: str) -> str:
        return f"<{name}>{html.escape(printable(text))}</{name}>"

    found = []
    for block in _blocks(data):
        if isinstance(block, str):
            found.append(f"<p>{tag('b', block)}</p>")
        elif isinstance(block, Table):
            rows = ("".join(tag("td" if at else "th", cell) for cell in row) for at, row in enumerate(cells(block)))
            found.append(f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>")
        else:
            items = (f"<li>{tag('b', f'{label}:')} {tag('span', text)}</li>" for label, text in block)
            found.append(f"<ul>{''.join(items)}</ul>")
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(found)}</div>'


def inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


def _figures(part: Figures) -> dict[str, float | None]:
    """Return a group's figures by the names that `--require` takes."""
    found = {f"requests.{name}": getattr(part.requests, name) for name in Requests.__struct_fields__}
    found |= {name: getattr(part, name) for name in ("error_rate", *SHARES)} | asdict(part.throughput)
    goodput = asdict(part.goodput) if part.goodput else {}
    for section, figures in {"goodput": goodput, **asdict(part.metrics), "estimated": part.estimated}.items():
        found |= {f"{section}.{name}": it for name, it in figures.items() if name not in ("slo", "missed", "precision")}
    return found


def csv_of(data: ReportData) -> str:
    """A row for each group or level, or one for the whole where there are none."""
    rows = [(part.tags, _figures(part)) for part in data.parts] or [({}, _figures(data))]
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    tags, figures = rows[0]
    writer.writerow([*(inert(printable(f"tags.{it}" if it in figures else it)) for it in tags), *figures])
    for tags, figures in rows:
        writer.writerow([*(it and inert(printable(it)) for it in tags.values()), *figures.values()])
    return file.getvalue()
