"""The sections of a report or a comparison: in a terminal, as Markdown and in a notebook. Users' text stays text."""

import html
import re
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from aggregator.model.codes import Notice
from aggregator.render.terminal import as_text, cells, printable, warning_lines, wrapped

Line = tuple[str, str]  # a label, and its text; one with no label goes on from the one before
# Among lines, a Text has its label before a colon.
Section = Table | Text | Sequence[Line | Text]
LABEL_WIDTH = 16
# An underscore within a word starts nothing. The names that GitHub links by itself are parted by a word joiner.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")
_LINKED = re.compile(r"@|#(?=\d)|:(?=//)|www(?=\.)", re.I)


def lines(each: Sequence[Line | Text]) -> Group:
    return Group(*(wrapped(it[1], it[0].ljust(LABEL_WIDTH)) if isinstance(it, tuple) else it for it in each))


def render(sections: list[Section]) -> Group:
    found: list[RenderableType] = []
    for part in filter(None, sections):
        found += ["", part if isinstance(part, Table | Text) else lines(part)]
    return Group(*found[1:])


def text(sections: list[Section], warnings: Sequence[Notice]) -> str:
    return "\n".join([as_text(render(sections)), *warning_lines(warnings)])


def _unwrapped(text: Text) -> str:
    return " ".join(text.plain.split())


def _labelled(each: Sequence[Line | Text]) -> list[Line]:
    found: list[Line] = []
    for line in each:
        label, text = _unwrapped(line).split(": ", 1) if isinstance(line, Text) else line
        found.append((label, text) if label else (found[-1][0], f"{found.pop()[1]}; {text}"))
    return found


def _blocks(sections: list[Section], warnings: Sequence[Notice]) -> Iterator[str | Table | list[Line]]:
    """Yield headings, tables and labelled lines."""
    for part in filter(None, [*sections, [(f"Warning {it.code}", it.message) for it in warnings]]):
        if isinstance(part, Text):
            yield _unwrapped(part)
        else:
            yield part if isinstance(part, Table) else _labelled(part)


def _escaped(text: str) -> str:
    return _LINKED.sub(r"\g<0>&#8288;", _MARKUP.sub(r"\\\g<0>", printable(text)))


def markdown(sections: list[Section], warnings: Sequence[Notice]) -> str:
    found = []
    for block in _blocks(sections, warnings):
        if isinstance(block, str):
            found.append(f"**{_escaped(block)}**")
        elif isinstance(block, Table):
            head, *rows = ([_escaped(cell) for cell in row] for row in cells(block))
            rule = ["---", *["--:"] * (len(head) - 1)]
            found.append("\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows)))
        else:
            found.append("\n".join(f"- **{_escaped(label)}:** {_escaped(text)}" for label, text in block))
    return "\n\n".join(found) + "\n"


def notebook(sections: list[Section], warnings: Sequence[Notice]) -> str:
    """Plain HTML, which takes the notebook's own style. The classes keep MathJax away from dollar signs."""

    def tag(name: str, text: str) -> str:
        return f"<{name}>{html.escape(printable(text))}</{name}>"

    found = []
    for block in _blocks(sections, warnings):
        if isinstance(block, str):
            found.append(f"<p>{tag('b', block)}</p>")
        elif isinstance(block, Table):
            rows = ("".join(tag("td" if at else "th", cell) for cell in row) for at, row in enumerate(cells(block)))
            found.append(f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>")
        else:
            items = (f"<li>{tag('b', f'{label}:')} {tag('span', text)}</li>" for label, text in block)
            found.append(f"<ul>{''.join(items)}</ul>")
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(found)}</div>'
