"""A source file as a syntax tree, with what Python's scoping rules say of its names."""

import ast
import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.AsyncFor | ast.While
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class NoEdit(Exception):
    """No edit is known to be sound. The message says why."""


class SourceFile:
    def __init__(self, path: str, data: bytes) -> None:
        self.path, self.data = path, data
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.tree = ast.parse(data, path)
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    @property
    def module_name(self) -> str:
        """The last part of the name by which it is imported."""
        path = Path(self.path)
        return path.parent.name if path.stem == "__init__" else path.stem

    @cached_property
    def statements(self) -> list[ast.stmt]:
        """In the order in which they begin."""
        found = [node for node in self.parents if isinstance(node, ast.stmt)]
        return sorted(found, key=lambda node: (node.lineno, node.col_offset))

    @cached_property
    def by_name(self) -> dict[str, list[ast.AST]]:
        """Every name, attribute, import and string, by its text."""
        found: dict[str, list[ast.AST]] = defaultdict(list)
        for node in self.parents:
            match node:
                case (
                    ast.Name(id=text) | ast.Attribute(attr=text) | ast.alias(name=text) | ast.Constant(value=str(text))
                ):
                    found[text].append(node)
        return found

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """From the node itself outwards."""
        yield node
        while node in self.parents:
            node = self.parents[node]
            yield node

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(outer for outer in self.ancestors(node) if isinstance(outer, ast.stmt))

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        blocks: list[list[ast.stmt]]
        blocks = [getattr(self.parents[statement], name, []) for name in ("body", "orelse", "finalbody")]
        return next(block for block in blocks if statement in block)

    def is_elif(self, statement: ast.stmt) -> bool:
        parent = self.parents[statement]
        is_nested_if = isinstance(statement, ast.If) and isinstance(parent, ast.If)
        return is_nested_if and statement.col_offset == getattr(parent, "col_offset", None)

    def scope_of(self, node: ast.AST) -> ast.AST:
        """The module, class, function, lambda or comprehension in which the node is evaluated."""
        path = list(self.ancestors(node))
        for inner, outer in itertools.pairwise(path):
            if isinstance(outer, Function | ast.ClassDef) and inner in outer.body:
                return outer
            if isinstance(outer, ast.Lambda) and inner is outer.body:
                return outer
            if isinstance(outer, Comprehension) and outer.generators[0].iter not in path:
                return outer
        return self.tree

    def function_of(self, node: ast.AST) -> Function | ast.Module:
        scope = self.scope_of(node)
        while not isinstance(scope, Function | ast.Module):
            scope = self.scope_of(scope)
        return scope

    def class_of(self, node: ast.AST) -> ast.ClassDef | None:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, ast.ClassDef)), None)

    def owner_of(self, name: str, scope: ast.AST) -> ast.AST:
        """The scope whose variable a name means, where it is used in `scope`."""
        outer = scope
        while outer is not self.tree:
            declaration = self.declarations.get((outer, name))
            if isinstance(declaration, ast.Global):
                break
            is_visible = outer is scope or not isinstance(outer, ast.ClassDef)
            if is_visible and declaration is None and name in self.bound_names[outer]:
                return outer
            outer = self.scope_of(outer)
        return self.tree

    @cached_property
    def declarations(self) -> dict[tuple[ast.AST, str], ast.stmt]:
        """The `global` and `nonlocal` statements, by scope and name."""
        found = [node for node in self.statements if isinstance(node, ast.Global | ast.Nonlocal)]
        return {(self.scope_of(node), name): node for node in found for name in node.names}

    @cached_property
    def bound_names(self) -> dict[ast.AST, set[str]]:
        names: dict[ast.AST, set[str]] = defaultdict(set)
        for node, parent in self.parents.items():
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                is_walrus = isinstance(parent, ast.NamedExpr)
                names[self.function_of(node) if is_walrus else self.scope_of(node)].add(node.id)
            elif isinstance(node, ast.arg):
                names[self.parents[parent]].add(node.arg)
            elif isinstance(node, ast.alias):
                names[self.scope_of(node)].add(imported_name(node))
            elif isinstance(node, Function | ast.ClassDef | ast.ExceptHandler | ast.MatchAs) and node.name:
                names[self.scope_of(node)].add(node.name)
        return names


def imported_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def last_name(node: ast.AST) -> str | None:
    """`c` for `c`, for `a.b.c`, and for a call of either."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else None


def is_compound(statement: ast.stmt) -> bool:
    return hasattr(statement, "body") or isinstance(statement, ast.Match)
