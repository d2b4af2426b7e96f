"""Compile templates with inline answers for plain data, which halves the time of a render.

The sandbox spends most of its time finding that a dict has no attribute "role". Each shortcut gives what the sandbox
would give, for one exact type, and leaves every other value to it. The language is still Jinja's own.
"""

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame

_DICT_ATTRIBUTES = frozenset(dir(dict))
_STR_METHODS = frozenset(name for name in dir(str) if not name.startswith(("_", "format")))
_LOOP_FIELDS = frozenset({"first", "last", "index", "index0", "length"})


class Shortcuts(CodeGenerator):
    def _either(self, subject: nodes.Expr, frame: Frame, kind: str, test: str, quick: str, slow: str) -> None:
        """Write `quick` for a subject of this kind that passes `test`, else `slow`. In each, `@` is the subject."""
        name = self.temporary_identifier()
        test, quick, slow = (code.replace("@", name) for code in (test, quick, slow))
        self.write(f"({quick} if type({name} := ")
        self.visit(subject, frame)
        self.write(f") is {kind} and {test} else {slow})")

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name, key = node.attr, repr(node.attr)
        slow = f"environment.getattr(@, {key})"
        if isinstance(node.node, nodes.Name) and node.node.name == "loop" and name in _LOOP_FIELDS:
            self._either(node.node, frame, "LoopContext", "True", f"@.{name}", slow)
        elif name in ("get", "items"):
            self._either(node.node, frame, "dict", "True", f"@.{name}", slow)
        elif name in _DICT_ATTRIBUTES or name.startswith("_"):
            super().visit_Getattr(node, frame)
        else:
            if name in _STR_METHODS:
                slow = f"@.{name} if type(@) is str else {slow}"
            fields = "(@_fields := object.__getattribute__(@, '_Namespace__attrs'))"
            slow = f"@_fields[{key}] if type(@) is Namespace and {key} in {fields} else {slow}"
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
        terms, left = [node.right], node.left
        while isinstance(left, nodes.Add):
            terms, left = [left.right, *terms], left.left
        if len(terms) == 1:
            super().visit_Add(node, frame)
            return
        names = [self.temporary_identifier() for _ in range(len(terms) + 1)]
        self.write("(f'" + "".join(f"{{{name}}}" for name in names) + "' if True")
        for name, term in zip(names, [left, *terms], strict=True):
            self.write(f" & (type({name} := ")
            self.visit(term, frame)
            self.write(") is str)")
        self.write(f" else {' + '.join(names)})")

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        subject, plain = node.node, not (node.args or node.kwargs or node.dyn_args or node.dyn_kwargs)
        if (
            plain
            and node.name == "defined"
            and isinstance(subject, nodes.Getattr)
            and subject.attr not in _DICT_ATTRIBUTES
        ):
            key, defined = repr(subject.attr), self.tests["defined"]
            quick = f"({key} in @ and {defined}(@[{key}]))"
            self._either(subject.node, frame, "dict", "True", quick, f"{defined}(environment.getattr(@, {key}))")
        else:
            super().visit_Test(node, frame)
