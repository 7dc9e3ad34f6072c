"""Jinja's sandbox keeps a template away from Python. This one also holds it to a `Budget`.

Every step that can repeat, or make a value, reports to the budget of the rendering in progress.
There is none while a template compiles, so Jinja cannot work such a step out ahead of time.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, MappingView, Sized
from functools import wraps
from types import BuiltinMethodType, GeneratorType, MethodType
from typing import Any

from jinja2 import TemplateSyntaxError, nodes
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter, safe_range
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from stoker.text.templates.jinja import costs
from stoker.text.templates.jinja.budget import CURRENT, check_bits

_DATA = (str, int, float, list, tuple, dict, set, range, MappingView, GeneratorType)
_DATA_ATTRIBUTES = frozenset(
    ["copy", "count", "get", "grouper", "index", "items", "keys", "list", "values"]
)
_LIST_CHANGES = ("append", "pop")  # which templates in GGUF files use
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset(["first", "index", "index0", "last"])
# These lay out web pages, and some take quadratic time.
_LEFT_OUT = ("pprint", "striptags", "urlize", "wordwrap", "xmlattr")
_FREE_FILTERS = ("count", "d", "default", "length")
_COSTLY_TESTS = "!= < <= == > >= eq equalto ge greaterthan gt in le lessthan lower lt ne upper"
_OTHER_TEMPLATES = (nodes.Block, nodes.Extends, nodes.FromImport, nodes.Import, nodes.Include)
_JINJA_KEYWORDS = ("_loop_vars", "_block_vars")


class Sandbox(ImmutableSandboxedEnvironment):
    """A Jinja environment that meters the templates whose trees have been through `metered`."""

    intercepted_binops = frozenset(["-", "*", "/", "//", "%", "**"])

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        self.filters = {
            name: each if name in _FREE_FILTERS else _metered_filter(name, each)
            for name, each in (self.filters | filters).items()
            if name not in _LEFT_OUT
        }
        self.filters |= {each.__name__: each for each in _HOOKS}
        self.tests |= {name: _ticking(self.tests[name]) for name in _COSTLY_TESTS.split()}
        self.tests |= {  # Jinja's own would also format a text
            "divisibleby": lambda value, num: _arithmetic("%", value, num) == 0,
            "even": lambda value: _arithmetic("%", value, 2) == 0,
            "odd": lambda value: _arithmetic("%", value, 2) == 1,
        }
        del self.globals["lipsum"]
        self.globals |= {"dict": _dict, "namespace": _namespace, "range": _range}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, str):
            return attr in costs.TEXT_METHODS
        if isinstance(obj, _DATA):
            return attr in _DATA_ATTRIBUTES or (type(obj) is list and attr in _LIST_CHANGES)
        return super().is_safe_attribute(obj, attr, value)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Reads an attribute. Its shortcuts for the commonest cases pay for the metering."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is _Namespace and attribute in obj._values:
            return obj._values[attribute]
        if kind is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Reads an item. Filters use this too, on each of their items."""
        if type(obj) is dict and type(argument) is str and argument in obj:
            return obj[argument]
        found, budget = super().getitem(obj, argument), CURRENT.get()
        budget.tick()
        if not isinstance(obj, _DATA):  # its weight leaves out what it holds
            budget.write(budget.weight(found))
        return found

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if super().wrap_str_format(value) is None:
            return None
        pattern, fill = value.__self__, _Formatter(self).vformat
        if value.__name__ == "format_map":
            return lambda named: fill(pattern, (), named)
        return lambda *values, **named: fill(pattern, values, named)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return _arithmetic(operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = CURRENT.get()
        named = {key: value for key, value in kwargs.items() if key not in _JINJA_KEYWORDS}
        budget.allow(sum(map(budget.weight, (*args, *named, *named.values()))))
        budget.tick()
        if function is not _namespace and not isinstance(function, BuiltinMethodType):
            budget.close((*args, *named.values()))  # a macro's `varargs` would hold them
        if isinstance(function, LoopContext):
            _taken_apart((*args, *named.values())[0])
        elif isinstance(function, BuiltinMethodType | MethodType):
            name, owner = function.__name__, function.__self__
            if isinstance(owner, str):
                args = tuple(map(_sized, args)) if name == "join" else args
                budget.allow(costs.TEXT_METHODS[name](owner, *args, **named))
            elif name == "get" and type(owner) is dict:  # makes nothing
                return function(*args, **named)
            elif name in _LIST_CHANGES and type(owner) is list:
                budget.change(owner, args)
        return budget.made(super().call(context, function, *args, **kwargs))


def metered(tree: nodes.Template, sandbox: Sandbox) -> nodes.Template:
    """A template's tree, with a hook to the budget around each step."""
    _Metering().visit(tree)
    tree.set_environment(sandbox)
    return tree


class _Metering(NodeTransformer):
    """Puts a hook around each step for which Jinja would write plain Python."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        self.generic_visit(node)
        match node:
            case nodes.Output():
                node.nodes = [_hook(_written, each) for each in node.nodes]
            case nodes.For():
                node.iter = _hook(_taken_apart, node.iter)
                node.test = node.test and _hook(_ticked, node.test)
                node.body.insert(0, nodes.ExprStmt(_hook(_ticked, nodes.Const(None))))
            case nodes.Macro() | nodes.CallBlock():
                node.body.insert(0, nodes.ExprStmt(_hook(_ticked, nodes.Const(None))))
            case nodes.Operand() if node.op.endswith("in") or type(node.expr) is not nodes.Const:
                node.expr = _hook(_ticked, node.expr)
            case nodes.Add(left=nodes.Filter(name="_added") as terms):
                terms.args.append(node.right)
                return terms
            case nodes.Add():
                return _hook(_added, node.left, node.right)
            case nodes.Concat():
                return _hook(_concatenated, *node.nodes)
            case nodes.List():
                return _hook(_opened, node)
            case nodes.Dict() | nodes.Tuple(ctx="load"):
                return _hook(_made, node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _hook(_sliced, node)
            case _ if isinstance(node, _OTHER_TEMPLATES):
                raise TemplateSyntaxError("a chat template cannot use others", node.lineno)
        if isinstance(node, nodes.Call | nodes.Filter | nodes.Test) and node.dyn_args:
            node.dyn_args = _hook(_taken_apart, node.dyn_args)
        if isinstance(node, nodes.FilterBlock | nodes.CallBlock):  # they write with no `Output`
            name = nodes.Name("_block_output", "store")
            load = _hook(_written, nodes.Name(name.name, "load"))
            return nodes.Scope([nodes.AssignBlock(name, None, [node]), nodes.Output([load])])
        return node


def _hook(function: Callable[..., Any], value: Any, *others: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, function.__name__, [*others], [], None, None, lineno=value.lineno)


def _written(value: object) -> str:
    text = value if isinstance(value, str) else str(value)
    CURRENT.get().write(len(text))
    return text


def _ticked(value: object) -> object:
    CURRENT.get().tick()
    return value


def _taken_apart(value: object) -> object:
    CURRENT.get().allow(costs.as_items(value))
    return value


def _added(total: Any, *terms: Any) -> Any:
    """A whole chain of `+`, which is how most templates write a message."""
    budget = CURRENT.get()
    for term in terms:
        if type(total) is str and type(term) is str:
            total += term
            if len(total) > budget.characters:
                budget.allow(len(total))
        else:
            total = _arithmetic("+", total, term)
    budget.tick()
    return budget.hold(total) if type(total) is str else total


def _concatenated(*values: object) -> str:
    budget = CURRENT.get()
    budget.allow(sum(map(budget.weight, values)))
    return budget.made("".join(map(str, values)))


def _made(value: object) -> object:
    return CURRENT.get().made(value)


def _opened(items: list[Any]) -> list[Any]:
    return CURRENT.get().opened(items)


def _sliced(value: object) -> object:
    """A part weighs no more than its whole, so its items need no look."""
    return _ticked(CURRENT.get().hold(value))


_HOOKS = (_written, _ticked, _taken_apart, _added, _concatenated, _made, _opened, _sliced)


def _arithmetic(operator: str, left: Any, right: Any) -> Any:
    budget, operate = CURRENT.get(), Sandbox.default_binop_table[operator]
    if isinstance(left, int) and isinstance(right, int):
        check_bits(max(left.bit_length(), right.bit_length()))
        if operator == "**":
            check_bits((left.bit_length() - 1) * right)
        return operate(left, right)
    if operator == "+" and isinstance(left, list) and isinstance(right, list):
        budget.tick()  # a list that grows an item at a time is not weighed anew each time
        return budget.hold(left + right, budget.weight(left) + budget.weight(right))
    if operator == "*":
        for value, times in ((left, right), (right, left)):
            if isinstance(times, int) and isinstance(value, Sized):
                budget.allow(budget.weight(value) * times)
    elif operator == "%" and isinstance(left, str):
        budget.allow(costs.percent(left, right))
    return budget.made(operate(left, right))


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    cost = costs.FILTERS.get(name)
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja may put its own state before the value

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        budget = CURRENT.get()
        if name in ("groupby", "join", "sort", "sum", "tojson"):  # they need all items first
            args = (*args[:first], _sized(args[first]), *args[first + 1 :])
        if cost is not None:
            budget.allow(cost(*args[first:], **kwargs))
        result = function(*args, **kwargs)
        if isinstance(result, Iterator) and not isinstance(result, LoopContext):
            return budget.metered(result, (*args[first:], *kwargs.values()))
        if isinstance(result, int):
            check_bits(result.bit_length())
        return budget.made(result)

    return run


def _ticking(test: Any) -> Callable[..., object]:
    return lambda *args, **kwargs: _ticked(test(*args, **kwargs))


def _sized(items: Any) -> Any:
    return _made(list(items)) if isinstance(items, Iterator) else items


class _Formatter(SandboxedFormatter):
    """`str.format`, held to the budget."""

    def format_field(self, value: Any, format_spec: str) -> Any:
        budget = CURRENT.get()
        budget.allow(costs.as_items(format_spec))
        budget.write(budget.weight(value) + sum(map(int, re.findall(r"\d+", format_spec))))
        return super().format_field(value, format_spec)


class _Namespace(Namespace):
    """Jinja's `namespace()`, held to the budget."""

    __getattribute__ = object.__getattribute__

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getattr__(self, name: str) -> Any:
        if name not in self._values:
            raise AttributeError(name)
        return self._values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._values[name] = value

    def __repr__(self) -> str:
        """Without its contents, which can change after it has been weighed."""
        return "<Namespace>"


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    return _Namespace(CURRENT.get().hold(dict(*args, **kwargs)))


def _dict(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    """`dict` as a function: the class would let `dict.update(message, ...)` change the input."""
    return dict(*args, **kwargs)


def _range(*args: int) -> range:
    """`range` for small numbers. Large ones could share a hash, which makes a map quadratic."""
    if any(abs(each) > 2**62 for each in args):
        raise OverflowError("the bounds of a range are too large")
    return safe_range(*args)
