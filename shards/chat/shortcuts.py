"""Compile a template's `a.b` with inline answers for plain data, several times as fast.

The sandbox spends most of its time finding that a dict has no attribute "role". Each shortcut gives what the sandbox
would give, for one exact type, and leaves every other value to it. The language is still Jinja's own.
"""

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame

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


class Shortcuts(CodeGenerator):
    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name = node.attr
        ways = [f"@.{name} if type(@) is {kind}" for kind, safe in _SAFE.items() if name in safe]
        if name.startswith("_") or (hasattr(dict, name) and not ways):
            return super().visit_Getattr(node, frame)
        if not hasattr(dict, name):
            ways += _IN_DICT.format(key=name), _IN_NAMESPACE.format(key=name)
        # Each way but the last ends in its condition. The first condition is what evaluates the subject.
        code = " else ".join([*ways, f"environment.getattr(@, {name!r})"])
        subject = self.temporary_identifier()
        before, test, after = code.replace("@", subject).partition(f"type({subject}")
        self.write(f"({before}{test} := ")
        self.visit(node.node, frame)
        self.write(f"{after})")
