"""Keep prompts out of a page. Servers and templates quote them in errors, so each error is checked first."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from aggregator.counting import units
from aggregator.report.row_set import RowSet
from aggregator.streams import dialects
from shards.errors import SetupError, TokenError

# In bytes of letters and digits: a word or two of English, or three Chinese characters.
_QUOTE = 8
_NOT_PROMPT = frozenset({"model", "role", "type"})
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrt])")


def _bare(text: str) -> bytes:
    return "".join(filter(str.isalnum, text.casefold())).encode()


def _strings(body: Any) -> Iterator[str]:
    waiting = [body]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            waiting += [item for key, item in value.items() if key not in _NOT_PROMPT]
        elif isinstance(value, list):
            waiting += value


def is_free(message: str, body: Any) -> bool:
    """Tell whether a message quotes nothing of a request. Without the request's text, nobody can tell."""
    texts = [text for text in map(_bare, _strings(body)) if text]
    forms = _bare(message), _bare(_ESCAPE.sub(lambda match: chr(int(match[1] or "20", 16)), message))
    pieces = {form[at : at + _QUOTE] for form in forms for at in range(len(form) - _QUOTE + 1)}
    words = set(map(_bare, re.split(r"\W+", message)))
    for text in texts:
        whole = text in words or (len(text) > 3 and any(text in form for form in forms))
        if whole or any(piece in text for piece in pieces):
            return False
    return bool(texts)


def vetted(message: str, rows: RowSet, index: int) -> str:
    """Return a message about the request at an index of the table, or nothing if it may not be shown."""
    with suppress(OSError, SetupError, TokenError):
        writer = rows.column("writer")[index].as_py()
        [folder] = (it.writer.folder for it in rows.members if it.writer.name == writer)
        record = units.record_at(folder, rows.column("seq")[index].as_py())
        if record and is_free(message, dialects.decode_body(record.request)):
            return message
    return ""
