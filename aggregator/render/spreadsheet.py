"""A report as CSV. Users' text stays text in a spreadsheet."""

import csv
import io

from msgspec.structs import asdict

from aggregator.figures.metrics import SHARES
from aggregator.render.terminal import printable
from aggregator.report.results import Figures, ReportData, Requests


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
