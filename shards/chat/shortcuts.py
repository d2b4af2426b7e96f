"""Compile a template's loops and `a.b` with inline answers for plain data, which makes a render several times as fast.

The sandbox spends most of its time finding that a dict has no attribute "role". Each shortcut gives what the sandbox
would give, for one exact type, and leaves every other value to it. The language is still Jinja's own.
"""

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
_IN_DICT = "(@[{key!r}] if {key!r} in @ else Undefined(None, @, {key!r})) if type(@) is dict"
_IN_NAMESPACE = (
    "@_all[{key!r}] if type(@) is Namespace and {key!r} in (@_all := object.__getattribute__(@, '_Namespace__attrs'))"
)


class Loop(LoopContext):
    """The budget has made everything that a loop runs over a collection, so no step needs to look ahead."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._items = items = list(self._iterable)
        self._length = len(items)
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
        super().visit_Template(node, frame)
        self.writeline(f"from {__name__} import Loop as LoopContext")
        self.writeline("from collections import defaultdict")

    def write_commons(self) -> None:
        super().write_commons()
        if not self._has_blocks:  # only a block looks up what the template itself has set
            self.writeline("resolve = defaultdict(lambda: missing, context.parent).__getitem__")

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name = node.attr
        ways = [f"@.{name} if type(@) is {kind}" for kind, safe in _SAFE.items() if name in safe]
        if not name.startswith("_") and not hasattr(dict, name):
            ways += _IN_DICT.format(key=name), _IN_NAMESPACE.format(key=name)
        ways.append(f"environment.getattr(@, {name!r})")
        subject = self.temporary_identifier()
        self.write(f"({subject} := ")
        self.visit(node.node, frame)
        self.write(f", {' else '.join(ways).replace('@', subject)})[1]")
