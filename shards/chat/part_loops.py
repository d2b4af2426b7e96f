"""Find the loops that a template makes over a message's content. Servers choose by them whether to pass a list."""

import msgspec
from jinja2 import nodes


class Loops(msgspec.Struct, frozen=True):
    traced: bool  # over content that is traced back to `messages`, through assignments and one macro call
    by_name: bool  # over the content of a variable called `message`, `msg` or `m`


def _path(node: nodes.Node | None) -> str:
    """Return `a.b` for `a.b` or `a["b"]`, and nothing for other expressions."""
    match node:
        case nodes.Name():
            return node.name
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
        case nodes.Getattr() if base := _path(node.node):
            return f"{base}.{node.attr}"
        case nodes.Getitem(arg=nodes.Const(value=str(key))) if base := _path(node.node):
            return f"{base}.{key}"
    return ""


def _source(node: nodes.Node | None) -> str:
    """Return the path of what an expression filters, tests or slices."""
    match node:
        case nodes.Filter() | nodes.Test() | nodes.Getitem(arg=nodes.Slice()):
            return _source(node.node)
    return _path(node)


def _aliases(tree: nodes.Template) -> set[str]:
    """Return `messages`, and every name that is given it or a part of it."""
    pairs = []
    for assign in tree.find_all(nodes.Assign):
        target = _path(assign.target)
        pairs.append((target, _source(assign.node)))
        if isinstance(assign.node, nodes.Call) and _path(assign.node.node) == "namespace":
            pairs += [(f"{target}.{keyword.key}", _source(keyword.value)) for keyword in assign.node.kwargs]
    names = {"messages"}
    while more := {target for target, source in pairs if target and source in names} - names:
        names |= more
    return names


def _is_traced(tree: nodes.Template, loops: list[nodes.For]) -> bool:
    lists = _aliases(tree)
    targets = [_path(loop.target) for loop in loops if _source(loop.iter) in lists]
    if not all(targets):  # vLLM gives up on a loop that unpacks its messages
        return False
    contents = {f"{target}.content" for target in targets}
    # The plain names that hold content in each loop.
    holders = {id(loop): {"content"} for loop in loops}
    for macro in tree.find_all(nodes.Macro):
        given: set[str] = set()
        for call in tree.find_all(nodes.Call):
            if _path(call.node) == macro.name:
                bound = dict(zip(map(_path, macro.args), call.args, strict=False))
                bound |= {keyword.key: keyword.value for keyword in call.kwargs}
                given |= {name for name, value in bound.items() if _source(value) in contents}
        holders |= {id(loop): given for loop in macro.find_all(nodes.For)}
    for loop in loops:
        if _source(loop.iter) in contents or _path(loop.iter) in holders[id(loop)]:
            return bool(_path(loop.target))
    return False


def find(tree: nodes.Template) -> Loops:
    loops = list(tree.find_all(nodes.For))
    by_name = any(_source(loop.iter) in ("message.content", "msg.content", "m.content") for loop in loops)
    return Loops(_is_traced(tree, loops), by_name)
