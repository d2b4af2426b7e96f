"""Where llama.cpp's own Jinja engine renders a template differently from Python's."""

import datetime
import json
import re
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.filters import do_dictsort
from jinja2.runtime import Context

from shards.chat.sandbox import Sandbox, filtered

_SPACES = " \t\n\r\v\f"  # all that it strips: a no-break space stays
_STRIPS = ("strip", "lstrip", "rstrip")
_LAST_ZEROS = re.compile(r"(?<!\.)0+$")  # but for one just after the point
_STRING_OR_FLOAT = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|(-?\d+(?:\.\d+(?:e[-+]\d+)?|e[-+]\d+))')


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """A float has six digits and no needless point: 1.0 is `1`, and 48.856614 is `48.8566`."""
    if isinstance(value, jinja2.Undefined):  # which it writes as null only inside a list or an object
        raise TypeError("tojson was given something undefined")
    if sort_keys:
        raise TypeError("llama.cpp's tojson cannot sort keys")
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, default=lambda _: None)
    return _STRING_OR_FLOAT.sub(lambda found: f"{float(found[1]):g}" if found[1] else found[0], text)


def _text(value: Any) -> str:
    match value:
        case float():
            return _LAST_ZEROS.sub("", f"{value:f}")
        case dict():
            return "{" + ", ".join(f"{_quoted(key)}: {_quoted(item)}" for key, item in value.items()) + "}"
        case list():
            return f"[{', '.join(map(_quoted, value))}]"
    return str(value)


def _quoted(value: Any) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if "'" in value else f"'{value}'"
    return _text(value)


def _string(value: Any) -> str:
    return _tojson(value) if isinstance(value, float) else _text(value)


def _printed(value: Any) -> Any:
    """None and objects print as nothing, and a list as its items."""
    if type(value) is str:
        return value
    if isinstance(value, list | tuple):
        return "".join(map(_printed, value))
    return "" if value is None or isinstance(value, dict) else _text(value)


def _joinable(value: Any) -> str:
    # A copy, since adding an object to a text does not count as reading it when a template is probed.
    if isinstance(value, dict):
        value = dict(value)
    return "" if value is None else _text(value)


def _trim(value: Any, chars: str = _SPACES) -> str:
    return _text(value).strip(chars)


def _dictsort(value: Any, case_sensitive: bool = True, by: Any = "key", reverse: bool = False) -> Any:
    """Capitals come first, whatever the template asks."""
    return do_dictsort(value, True, by, reverse)


def _is_sequence(value: Any) -> bool:
    return not isinstance(value, dict) and hasattr(value, "__iter__")


class LlamaCppJinja(Sandbox):
    intercepted_binops = Sandbox.intercepted_binops | {"+"}

    def __init__(self, date: datetime.date) -> None:
        super().__init__(date)
        self.filters |= {
            "_printed": _printed,
            "_joinable": _joinable,
            "string": _string,
            "safe": _string,
            "tojson": self._priced("tojson", _tojson),
            "trim": _trim,
            "dictsort": _dictsort,
        }
        self.tests |= {"iterable": _is_sequence, "sequence": _is_sequence}

    def parse(self, source: str, name: str | None = None, filename: str | None = None) -> nodes.Template:
        tree = super().parse(source, name, filename)
        for output in list(tree.find_all(nodes.Output)):
            output.nodes = [filtered(node, "_printed") for node in output.nodes]
        for concat in list(tree.find_all(nodes.Concat)):
            concat.nodes = [filtered(node, "_joinable") for node in concat.nodes]
        for call in tree.find_all(nodes.Call):
            if isinstance(call.node, nodes.Getattr) and call.node.attr in _STRIPS and not call.args:
                call.args = [nodes.Const(_SPACES)]
        return tree

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Anything may be added to a text."""
        if operator != "+":
            return super().call_binop(context, operator, left, right)
        if isinstance(left, str) == isinstance(right, str):
            return left + right
        return _joinable(left) + _joinable(right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """None and what is undefined have no items, and their attributes are undefined."""
        if obj is None or isinstance(obj, jinja2.Undefined):
            return tuple if attribute == "items" else self.undefined(name=attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        return obj if isinstance(obj, jinja2.Undefined) else super().getitem(obj, argument)
