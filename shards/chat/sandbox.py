"""Jinja as chat templates expect it, sandboxed and on a budget."""

import datetime
import functools
import json
from collections.abc import Callable, Iterator
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from shards import gil
from shards.chat.budget import AMPLIFYING, STEP, Budget
from shards.chat.shortcuts import Shortcuts
from shards.errors import TokenError, describe
from shards.text import Json


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def filtered(node: Any, name: str, *arguments: int) -> Any:
    """Return the node of `node | name(arguments)`. Literal text is left as it is, unless there are arguments."""
    match node:
        case nodes.TemplateData() | nodes.Const(value=str()) if not arguments:
            return node
    return nodes.Filter(node, name, [*map(nodes.Const, arguments)], [], None, None, lineno=node.lineno)


class _Meter(NodeTransformer):
    """Passes what each loop runs over, and each value that is printed or newly made and kept, through the budget."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        # Literal text is not metered where it is printed, so each step pays for all that the body holds.
        literal = sum(len(text.data) for text in node.find_all(nodes.TemplateData))
        literal += sum(len(str(constant.value)) for constant in node.find_all(nodes.Const))
        node.iter = filtered(node.iter, "_steps", STEP + literal)
        return self.generic_visit(node)

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        node.nodes = [filtered(child, "_made") for child in node.nodes]
        return node

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        if not isinstance(node.node, nodes.Const | nodes.Name | nodes.Getattr | nodes.Getitem | nodes.Sub):
            node.node = filtered(node.node, "_made")
        return node


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which no server does.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _listed(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Filters such as `map` yield lazily, and what has no length has no price."""
    return tuple(list(value) if isinstance(value, Iterator) else value for value in values)


def failed(error: Exception) -> TokenError:
    if isinstance(error, TokenError):
        return error
    return TokenError("template_error", f"the chat template failed: {describe(error)}")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Sandbox(ImmutableSandboxedEnvironment):
    """One render at a time: the budget belongs to the environment."""

    code_generator_class = Shortcuts
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, date: datetime.date) -> None:
        # The optimizer would run filters while compiling, outside any budget.
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Generation, loopcontrols])
        self._budget = Budget()
        self.globals |= {"raise_exception": _refuse, "strftime_now": date.strftime}
        del self.globals["lipsum"]
        self.filters |= {"tojson": _tojson, "_steps": self._steps, "_made": self._budget.made}
        for name in AMPLIFYING & self.filters.keys():
            self.filters[name] = self._priced(name, self.filters[name])

    def load(self, source: str) -> Callable[[Json], str]:
        """Compile a template into a function of its variables. Both raise only `TokenError`."""
        self._budget.open(None)
        try:
            tree = _Meter().visit(self.parse(source))
            tree.set_environment(self)
            template = self.from_string(tree)
        except Exception as error:
            raise failed(error) from None

        def render(variables: Json) -> str:
            self._budget.open(variables)
            context = Context(self, self.globals | variables, None, template.blocks)
            try:
                return "".join(gil.sharing(template.root_render_func(context)))
            except Exception as error:
                raise failed(error) from None

        return render

    def _steps(self, items: Any, price: int) -> Any:
        if isinstance(items, Iterator):
            items = list(items)
        self._budget.spend(price * len(items))
        return items

    def _priced(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        first = int(hasattr(function, "jinja_pass_arg"))

        @functools.wraps(function)
        def priced(*args: Any, **kwargs: Any) -> Any:
            args = _listed(args)
            self._budget.call(name, args[first], [*args[first + 1 :], *kwargs.values()])
            return function(*args, **kwargs)

        return priced

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        self._budget.operation(operator, left, right)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType:
            if function.__name__ in AMPLIFYING:
                args = _listed(args)
                self._budget.call(function.__name__, function.__self__, [*args, *kwargs.values()])
        elif function is not Namespace:
            # A macro may call itself, each time with a longer text.
            texts = sum(len(value) for value in (*args, *kwargs.values()) if type(value) is str)
            self._budget.spend(8 * STEP + texts)
            return super().call(context, function, *args, **kwargs)
        # Jinja adds these for functions that ask for the context, and the two kinds above do not.
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return function(*args, **kwargs)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        safe = super().wrap_str_format(value)
        if safe is not None:
            self._budget.call("format", value.__self__, [])
        return safe
