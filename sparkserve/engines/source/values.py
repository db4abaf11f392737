"""The values that an expression or a type annotation stands for, as far as source alone can tell."""

import ast
from collections.abc import Iterable, Iterator

from sparkserve.engines.source.modules import Term, get_name, list_statements

_SAME_ITEMS = {"frozenset", "get_args", "list", "set", "sorted", "tuple"}


def follow_name(term: Term) -> list[Term]:
    """Return what a name or dotted name is bound to. Anything else, or a name that leads nowhere, comes as it is."""
    match term.node:
        case ast.Name(id=name):
            found = term.lookup(name)
        case ast.Attribute(value=owner, attr=name):
            found = [member for each in list_items(term.at(owner)) for member in each.member(name) or [term]]
        case _:
            found = []
    return [end for step in found for end in ([step] if step is term else follow_name(step))] or [term]


def list_items(term: Term) -> Iterator[Term]:
    """Yield all that a collection may hold, flattened; of a mapping, the keys. An unreadable part comes as it is."""
    for each in follow_name(term):
        parts = _list_parts(each)
        if parts is None:
            yield each
        for part in parts or ():
            yield from list_items(part)


def list_strings(terms: Iterable[Term]) -> tuple[str, ...]:
    """Return the constants in some collections, sorted; or none if any is unreadable, as a partial list misleads."""
    nodes = [item.node for term in terms for item in list_items(term)]
    constants = [node.value for node in nodes if isinstance(node, ast.Constant)]
    if len(constants) < len(nodes):
        return ()
    return tuple(sorted({str(value) for value in constants if value is not None}))


def list_members(classes: Iterable[Term]) -> tuple[str, ...]:
    """Return the names that enums, or classes used like them, assign."""
    assignments = (node for term in classes for node in list_statements(term.node) if isinstance(node, ast.Assign))
    return tuple(sorted({name for node in assignments if (name := get_name(node.targets[0]))[:1].isupper()}))


def list_alternatives(hint: Term) -> list[Term]:
    """List the types that an annotation allows, without its unions, aliases and wrappers."""
    found = []
    for each in follow_name(hint):
        match each.node, get_type_name(each):
            case ast.BinOp(left=left, right=right), _:
                inner = [each.at(left), each.at(right)]
            case ast.Subscript(), "Union":
                inner = list_parameters(each)
            case ast.Subscript(), "Optional":
                inner = [*list_parameters(each), each.at(ast.Constant(None))]
            case ast.Subscript(), "Annotated" | "SkipValidation":
                inner = list_parameters(each)[:1]
            case _:
                inner = []
                found.append(each)
        found += [option for part in inner for option in list_alternatives(part)]
    return found


def get_type_name(hint: Term) -> str:
    """Return a type's name without its parameters: `list` for `list[int]`, and `Annotated` under any alias."""
    match hint.node:
        case ast.Constant(value=None):
            return "None"
        case ast.Subscript(value=generic):
            return follow_name(hint.at(generic))[0].name
    return hint.name


def list_parameters(hint: Term) -> list[Term]:
    """List the parameters of a generic type: `int` for `list[int]`."""
    match hint.node:
        case ast.Subscript(slice=ast.Tuple(elts=nodes)):
            return [hint.at(node) for node in nodes]
        case ast.Subscript(slice=node):
            return [hint.at(node)]
    return []


def _list_parts(term: Term) -> list[Term] | None:
    """List the direct parts of a collection, or return None if the expression is not one."""
    match term.node:
        case ast.List(elts=nodes) | ast.Tuple(elts=nodes) | ast.Set(elts=nodes):
            return [term.at(node) for node in nodes]
        case ast.Dict(keys=keys, values=values):
            return [term.at(key or spread) for key, spread in zip(keys, values, strict=True)]
        case ast.Starred(value=node) | ast.Call(func=ast.Attribute(value=node, attr="keys" | "items")):
            return [term.at(node)]
        case ast.BinOp(left, ast.Add() | ast.BitOr(), right) | ast.IfExp(body=left, orelse=right):
            return [term.at(left), term.at(right)]
        case ast.ListComp(elt=node) | ast.SetComp(elt=node) | ast.GeneratorExp(elt=node) | ast.DictComp(key=node):
            return [term.inside().at(node)]
        case ast.Subscript() if term.name == "Literal":
            return list_parameters(term)
        case ast.Call(args=nodes) if term.name in _SAME_ITEMS:
            return [term.at(node) for node in nodes]
        case ast.Call() as call if term.name.lower().endswith("dict"):
            return [term.at(key) for key in _list_keys(call)]
        case ast.Call(func=function, args=[], keywords=[]):
            return _find_returned(follow_name(term.at(function))[0])
    return None


def _list_keys(call: ast.Call) -> Iterator[ast.expr]:
    """Yield the keys given to `dict` or a class like it."""
    for argument in call.args:
        for entry in argument.elts if isinstance(argument, ast.List) else [argument]:
            yield entry.elts[0] if isinstance(entry, ast.Tuple) and entry.elts else entry
    for keyword in call.keywords:
        yield ast.Constant(keyword.arg) if keyword.arg else keyword.value


def _find_returned(function: Term) -> list[Term] | None:
    """Return the expression that a function's last line returns.

    Earlier returns are special cases, such as a loaded plugin.
    """
    match function.node:
        case ast.FunctionDef(body=[*_, ast.Return(value=ast.expr() as value)]):
            return [function.inside().at(value)]
    return None
