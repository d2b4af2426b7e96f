"""Compile a template's loops, `a.b` and `a + b` with inline answers for plain data, several times as fast.

The sandbox spends most of its time finding that a dict has no attribute "role". Each shortcut gives what the sandbox
would give, for one exact type, and leaves every other value to it. The language is still Jinja's own.
"""

import functools
from collections.abc import Iterator
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import LoopContext

# For each type, the attributes that the sandbox lets a template have as they are.
_SAFE = {
    "dict": {"get", "items"},
    "str": {name for name in dir(str) if not name.startswith(("_", "format"))},
    "LoopContext": {"first", "last", "index", "index0", "length"},
}
# Python's code for a key, where `@` is the value that it is looked up in.
_IN_DICT = "(@[{key!r}] if {key!r} in @ else {absent}) if type(@) is dict"
_IN_NAMESPACE = (
    "@_all[{key!r}] if type(@) is Namespace and {key!r} in (@_all := object.__getattribute__(@, '_Namespace__attrs'))"
)
_HARMLESS_TESTS = ("defined", "undefined", "none", "string")  # they never raise, so nothing needs to say what is absent


class Loop(LoopContext):
    """The budget has made everything that a loop runs over a collection, so no step needs to look ahead."""

    def __init__(self, iterable: Any, undefined: Any, recurse: Any = None, depth0: int = 0) -> None:
        self._items = list(iterable)
        self._length = len(self._items)
        self._undefined = undefined
        self._recurse = recurse
        self.depth0 = depth0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        items = self._items
        for self.index0, item in enumerate(items):
            yield item, self

    @property
    def last(self) -> bool:
        return self.index0 + 1 == self._length

    @property
    def previtem(self) -> Any:
        return self._items[self.index0 - 1] if self.index0 else self._undefined("there is no previous item")

    @property
    def nextitem(self) -> Any:
        return self._undefined("there is no next item") if self.last else self._items[self.index0 + 1]


# As errors name it.
Loop.__module__ = LoopContext.__module__
Loop.__name__ = LoopContext.__name__


class Shortcuts(CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        self._has_blocks = node.find(nodes.Block) is not None
        self._only_tested = {id(branch.test) for branch in node.find_all(nodes.If)}
        self._only_tested |= {id(test.node) for test in node.find_all(nodes.Test) if test.name in _HARMLESS_TESTS}
        super().visit_Template(node, frame)
        self.writeline("absent = Undefined()")
        self.writeline(f"from {__name__} import Loop as LoopContext")
        self.writeline("from collections import defaultdict")

    def write_commons(self) -> None:
        super().write_commons()
        if not self._has_blocks:  # only a block looks up what the template itself has set
            self.writeline("resolve = defaultdict(lambda: missing, context.parent).__getitem__")

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name = node.attr
        ways = [f"@.{name} if type(@) is {kind}" for kind, safe in _SAFE.items() if name in safe]
        if name.startswith("_") or (hasattr(dict, name) and not ways):
            return super().visit_Getattr(node, frame)
        if not hasattr(dict, name):
            absent = "absent" if id(node) in self._only_tested else f"Undefined(None, @, {name!r})"
            ways += _IN_DICT.format(key=name, absent=absent), _IN_NAMESPACE.format(key=name)
        ways.append(f"environment.getattr(@, {name!r})")
        self._choose(node.node, frame, ways)

    def _choose(self, subject: nodes.Expr, frame: Frame, ways: list[str]) -> None:
        """Each way but the last ends in its condition. The first condition is what evaluates the subject."""
        name = self.temporary_identifier()
        before, test, after = " else ".join(ways).replace("@", name).partition(f"type({name}")
        self.write(f"({before}{test} := ")
        self.visit(subject, frame)
        self.write(f"{after})")

    def visit_Add(self, node: nodes.BinExpr, frame: Frame) -> None:
        """`a + b + c` copies a long text once for each sign. Joined, it is copied once."""
        terms = [node.left, node.right]
        while isinstance(terms[0], nodes.Add):
            terms[:1] = terms[0].left, terms[0].right
        names = [self.temporary_identifier() for _ in terms]
        self.write("(f'" + "".join(f"{{{name}}}" for name in names) + "' if ")
        for name, term in zip(names, terms, strict=True):
            self.write(f"(type({name} := ")
            self.visit(term, frame)
            self.write(") is str) & ")
        plus = (
            "environment.call_binop(context, '+', {}, {})"
            if "+" in getattr(self.environment, "intercepted_binops", ())
            else "{} + {}"
        )
        self.write(f"True else {functools.reduce(plus.format, names)})")
