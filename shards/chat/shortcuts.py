"""Compile templates with inline answers for plain data, which halves the time of a render.

The sandbox spends most of its time finding that a dict has no attribute "role". Each shortcut gives what the sandbox
would give, for one exact type, and leaves every other value to it. The language is still Jinja's own.
"""

from collections.abc import Iterator
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import LoopContext

_DICT_ATTRIBUTES = frozenset(dir(dict))
_STR_METHODS = frozenset(name for name in dir(str) if not name.startswith(("_", "format")))
_IN_NAMESPACE = (
    "@_all[{0}] if type(@) is Namespace and {0} in (@_all := object.__getattribute__(@, '_Namespace__attrs')) else"
)
_LOOP_FIELDS = frozenset({"first", "last", "index", "index0", "length"})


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


Loop.__module__, Loop.__name__ = LoopContext.__module__, LoopContext.__name__  # as errors name it


class Shortcuts(CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        self._has_blocks = node.find(nodes.Block) is not None
        self._tested: set[int] = {id(branch.test) for branch in node.find_all(nodes.If)}  # only for their truth
        super().visit_Template(node, frame)
        self.writeline(f"from {__name__} import Loop as LoopContext")
        self.writeline("from collections import defaultdict")

    def write_commons(self) -> None:
        super().write_commons()
        if not self._has_blocks:  # only a block looks up what the template itself has set
            self.writeline("resolve = defaultdict(lambda: missing, context.parent).__getitem__")

    def _either(self, subject: nodes.Expr, frame: Frame, kind: str, test: str, quick: str, slow: str) -> None:
        """Write `quick` for a subject of this kind that passes `test`, else `slow`. In each, `@` is the subject."""
        name = self.temporary_identifier()
        test, quick, slow = (code.replace("@", name) for code in (test, quick, slow))
        self.write(f"({quick} if type({name} := ")
        self.visit(subject, frame)
        self.write(f") is {kind} and {test} else {slow})")

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name = node.attr
        key = repr(node.attr)
        slow = f"environment.getattr(@, {key})"
        if isinstance(node.node, nodes.Name) and node.node.name == "loop" and name in _LOOP_FIELDS:
            self._either(node.node, frame, "LoopContext", "True", f"@.{name}", slow)
        elif name in ("get", "items"):
            self._either(node.node, frame, "dict", "True", f"@.{name}", slow)
        elif name in _DICT_ATTRIBUTES or name.startswith("_"):
            super().visit_Getattr(node, frame)
        elif id(node) in self._tested:
            self._either(node.node, frame, "dict", "True", f"@.get({key})", f"{_IN_NAMESPACE.format(key)} {slow}")
        else:
            if name in _STR_METHODS:
                slow = f"@.{name} if type(@) is str else {slow}"
            slow = f"{_IN_NAMESPACE.format(key)} {slow}"
            self._either(
                node.node, frame, "dict", "True", f"(@[{key}] if {key} in @ else Undefined(None, @, {key}))", slow
            )

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and type(node.arg.value) is str and node.arg.value.isidentifier():
            key = repr(node.arg.value)
            self._either(node.node, frame, "dict", f"{key} in @", f"@[{key}]", f"environment.getitem(@, {key})")
        else:
            super().visit_Getitem(node, frame)

    def visit_Add(self, node: nodes.BinExpr, frame: Frame) -> None:
        """`a + b + c` copies a long text once for each sign. Joined, it is copied once."""
        terms = [node.right]
        left = node.left
        while isinstance(left, nodes.Add):
            terms = [left.right, *terms]
            left = left.left
        if len(terms) == 1:
            super().visit_Add(node, frame)
            return
        terms = [left, *terms]
        names = [self.temporary_identifier() for _ in terms]
        self.write("(f'" + "".join(f"{{{name}}}" for name in names) + "' if (")
        for name, term in zip(names, terms, strict=True):
            self.write(f"({name} := ")
            self.visit(term, frame)
            self.write("), ")
        unsure = [
            name for name, term in zip(names, terms, strict=True) if type(getattr(term, "value", None)) is not str
        ]
        self.write(f") and {' and '.join(f'type({name}) is str' for name in unsure) or True} else {' + '.join(names)})")

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        subject = node.node
        plain = not (node.args or node.kwargs or node.dyn_args or node.dyn_kwargs)
        if (
            plain
            and node.name == "defined"
            and isinstance(subject, nodes.Getattr)
            and subject.attr not in _DICT_ATTRIBUTES
        ):
            key = repr(subject.attr)
            defined = self.tests["defined"]
            quick = f"({key} in @ and {defined}(@[{key}]))"
            self._either(subject.node, frame, "dict", "True", quick, f"{defined}(environment.getattr(@, {key}))")
        else:
            super().visit_Test(node, frame)
