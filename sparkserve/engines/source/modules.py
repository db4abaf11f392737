"""A package's source as syntax trees, with names traced to what they stand for. Nothing is ever imported or run."""

from __future__ import annotations

import ast
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def parse(text: str) -> ast.Module:
    """Parse Python source. What this Python cannot parse counts as empty, like a missing file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def get_name(node: ast.AST | None) -> str:
    """Return the last identifier of `a.b`, `a.b(...)` or `a.b[...]`, or the name of a definition."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.ClassDef(name=name) | ast.FunctionDef(name=name):
            return name
        case ast.Call(func=head) | ast.Subscript(value=head):
            return get_name(head)
    return ""


def list_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the statements that may run in a scope: in its branches and loops, but not in the scopes inside it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If) and get_name(child.test) == "TYPE_CHECKING":
            yield from list_statements(ast.Module(child.orelse, []))
        elif isinstance(child, ast.stmt | ast.ExceptHandler):
            yield child
            if not isinstance(child, _DEFINITIONS):
                yield from list_statements(child)


class Package:
    def __init__(self, root: Path, name: str) -> None:
        self.root = root.resolve()
        self.name = name
        self._modules: dict[Path, Term] = {}

    def module(self, path: str | Path) -> Term:
        """Return the module at a path inside the package, or an empty one if there is none."""
        path = self.root / path
        if path not in self._modules:
            tree = parse(read(path))
            self._modules[path] = Term(tree, Scope(self, path, tree))
        return self._modules[path]

    def search(self, text: str, *patterns: str) -> list[Term]:
        """Return the modules that contain some text, to find code that moves between releases."""
        paths = sorted({path for pattern in patterns for path in self.root.glob(pattern)})
        return [self.module(path) for path in paths if text in read(path)]


@dataclass(eq=False)
class Scope:
    package: Package
    path: Path
    node: ast.AST
    parent: Scope | None = None

    @cached_property
    def bindings(self) -> dict[str, list[ast.AST]]:
        """Return, for each name here, whatever is assigned to it, added to it or looped over by it, in order."""
        bindings = defaultdict(list)
        for statement in (*list_statements(self.node), *getattr(self.node, "generators", ())):
            for name, value in _list_bindings(statement):
                bindings[name].append(value)
        return dict(bindings)


@dataclass(frozen=True)
class Term:
    """A piece of syntax, and the scope that its names belong to."""

    node: ast.AST
    scope: Scope
    trail: frozenset[ast.AST] = frozenset()  # the bindings that led here, so that `x = [*x, 1]` does not loop

    @property
    def name(self) -> str:
        return get_name(self.node)

    def at(self, node: ast.AST) -> Term:
        """Return a Term for another node in the same scope."""
        return replace(self, node=node)

    def inside(self) -> Term:
        """Return this class, function or comprehension with its own names in scope."""
        if self.scope.node is self.node:
            return self
        return replace(self, scope=Scope(self.scope.package, self.scope.path, self.node, self.scope))

    def calls(self, name: str) -> Iterator[tuple[ast.Call, Term]]:
        """Yield every call to a function or method of this name, with the innermost function or class around it."""
        inside = self.inside()
        for statement in list_statements(self.node):
            if isinstance(statement, _DEFINITIONS):
                yield from inside.at(statement).calls(name)
            elif isinstance(call := getattr(statement, "value", None), ast.Call) and get_name(call) == name:
                yield call, inside

    def lookup(self, name: str) -> list[Term]:
        """Return what a name is bound to here or in an outer scope; nothing for builtins and other packages' names."""
        scope: Scope | None = self.scope
        while scope:
            if found := self._bound(scope, name):
                return found
            scope = scope.parent
        return []

    def member(self, name: str) -> list[Term]:
        """Return what this module or class, or else one of its bases, binds to a name."""
        own = self._bound(self.inside().scope, name)
        return own or next(filter(None, (base.member(name) for base in self._bases())), [])

    def fields(self) -> dict[str, Term]:
        """Return the annotations of this class and its bases, by field."""
        fields = {name: hint for base in self._bases() for name, hint in base.fields().items()}
        for statement in list_statements(self.node):
            match statement:
                case ast.AnnAssign(target=ast.Name(id=name), annotation=hint) if get_name(hint) != "ClassVar":
                    fields[name] = self.at(hint)
        return fields

    def _bases(self) -> list[Term]:
        bases = self.node.bases if isinstance(self.node, ast.ClassDef) else []
        found = (term for base in bases if isinstance(base, ast.Name) for term in self.lookup(base.id))
        return [term for term in found if isinstance(term.node, ast.ClassDef)]

    def _bound(self, scope: Scope, name: str) -> list[Term]:
        """Return what one scope binds to a name, following imports within the package."""
        found = []
        for node in scope.bindings.get(name) or scope.bindings.get("*", []):
            if node not in self.trail:
                term = Term(node, scope, self.trail | {node})
                found += term._imported(node, name) if isinstance(node, ast.ImportFrom) else [term]
        return found

    def _imported(self, node: ast.ImportFrom, wanted: str) -> list[Term]:
        """Return what a `from ... import` brings in, if it comes from this package."""
        package, name = self.scope.package, node.names[0].name
        parts = node.module.split(".") if node.module else []
        if node.level:
            place = self.scope.path.joinpath(*[".."] * node.level, *parts).resolve()
        elif parts[0] == package.name:
            place = package.root.joinpath(*parts[1:])
        else:
            return []
        module = package.module(place / "__init__.py" if place.is_dir() else place.with_suffix(".py"))
        return self._bound(module.scope, wanted if name == "*" else name)


def _list_bindings(statement: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    match statement:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
            yield name, statement
        case ast.ImportFrom(module=module, names=names, level=level):
            yield from ((alias.asname or alias.name, ast.ImportFrom(module, [alias], level)) for alias in names)
        case ast.Assign(targets=[ast.Subscript(value=ast.Name(id=name), slice=key)]):
            yield name, key
        case ast.Assign(targets=targets, value=value):
            yield from ((target.id, value) for target in targets if isinstance(target, ast.Name))
        case ast.AnnAssign(ast.Name(name), value=ast.expr() as value) | ast.AugAssign(ast.Name(name), value=value):
            yield name, value
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "add" | "append" | "extend" | "update"), [value])):
            yield name, value
        case ast.For(target=target, iter=values) | ast.comprehension(target=target, iter=values):
            yield get_name(target.elts[0] if isinstance(target, ast.Tuple) else target), values
