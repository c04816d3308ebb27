"""A variable or an attribute that keeps a checkpoint: where the source mentions it, and how to let go of it."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .calls import Calls, Mention, names_attribute
from .changes import Insert
from .files import Function, Loop, NoEdit, SourceFile, last_name
from .route import Position, is_docstring


@dataclass
class Holder(ABC):
    name: str

    @abstractmethod
    def mentions(self, files: Iterable[SourceFile]) -> Iterator[Mention]:
        """Raises NoEdit where code that cannot be followed may read it."""

    @abstractmethod
    def release_at(self, position: Position) -> list[Insert]:
        """Empty where it cannot be named from there."""


@dataclass
class Variable(Holder):
    file: SourceFile
    # Its function, or for a global its module.
    owner: ast.AST

    def mentions(self, files: Iterable[SourceFile]) -> Iterator[Mention]:
        if self.owner is self.file.tree:
            for other in files:
                if other is not self.file and any(map(self._is_imported_by, other.parents)):
                    raise NoEdit(f"`{self.name}` is also used by the module {other.module_name}")
        for node in ast.walk(self.owner):
            if isinstance(node, ast.Name) and node.id == self.name:
                if self.file.owner_of(self.name, self.file.scope_of(node)) is self.owner:
                    yield Mention(self.file, node)
            elif isinstance(node, ast.Call) and self._is_exposed_by(node):
                yield Mention(self.file, node)

    def _is_imported_by(self, node: ast.AST) -> bool:
        modules = (self.file.module_name, "__main__")
        if isinstance(node, ast.ImportFrom) and (node.module or "").rpartition(".")[2] in modules:
            return any(alias.name in (self.name, "*") for alias in node.names)
        return isinstance(node, ast.Attribute) and node.attr == self.name and last_name(node.value) in modules

    def _is_exposed_by(self, call: ast.Call) -> bool:
        name = call.func.id if isinstance(call.func, ast.Name) else ""
        if name in self.file.bound_names[self.file.tree]:
            return False
        if name in ("globals", "eval", "exec") and self.owner is self.file.tree:
            return True
        sees_locals = name in ("eval", "exec") or (name in ("locals", "vars") and not call.args)
        return sees_locals and self.file.function_of(call) is self.owner

    def release_at(self, position: Position) -> list[Insert]:
        scope = position.file.scope_of(position.statement)
        if position.file is not self.file or self.file.owner_of(self.name, scope) is not self.owner:
            return []
        if scope is self.owner and is_surely_bound(self.name, position):
            return [Insert(position, f"del {self.name}")]
        # `del` would raise where the name is not bound, and this never does.
        inserts = [Insert(position, f"{self.name} = None")]
        if isinstance(scope, Function) and scope is not self.owner and (scope, self.name) not in self.file.declarations:
            top = Position(self.file, scope.body[0], is_before=not is_docstring(scope.body[0]))
            keyword = "global" if self.owner is self.file.tree else "nonlocal"
            inserts.insert(0, Insert(top, f"{keyword} {self.name}"))
        return inserts


@dataclass
class Attribute(Holder):
    # The whole of what the probe called it, such as `trainer.ckpt`.
    expression: str
    calls: Calls

    def mentions(self, files: Iterable[SourceFile]) -> Iterator[Mention]:
        found = [Mention(file, node) for file in files for node in self._nodes_in(file)]
        classes = [
            file.class_of(node)
            for file, node in found
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and last_name(node.value) == "self"
        ]
        is_read = any(isinstance(getattr(node, "ctx", None), ast.Load) for _, node in found)
        if not any(cls and (is_read or not self.calls.has_library_base(cls)) for cls in classes):
            raise NoEdit(f"a library may still read `{self.expression}`")
        yield from found

    def _nodes_in(self, file: SourceFile) -> Iterator[ast.AST]:
        nodes = [
            node
            for node in file.by_name[self.name]
            if isinstance(node, ast.Attribute) or (isinstance(node, ast.Constant) and names_attribute(file, node))
        ]
        yield from nodes
        # A class that has the attribute may also read all of its attributes at once.
        classes = {file.class_of(node) for node in nodes}
        for node in [*file.by_name["__dict__"], *(file.parents[name] for name in file.by_name["vars"])]:
            if file.class_of(node) in classes and ast.unparse(node) in ("self.__dict__", "vars(self)"):
                yield node

    def release_at(self, position: Position) -> list[Insert]:
        file, root = position.file, self.expression.partition(".")[0]
        cls = file.class_of(position.statement)
        own = f"self.{self.name}"
        if cls and any(isinstance(node, ast.Attribute) and ast.unparse(node) == own for node in ast.walk(cls)):
            expression, root = own, "self"
        elif root != "self":
            expression = self.expression
        else:
            return []
        return [Insert(position, f"{expression} = None")] if is_surely_bound(root, position) else []


def is_surely_bound(name: str, position: Position) -> bool:
    """Whether the name has a value there on every path, and on every pass of a loop."""
    file, statement = position.file, position.statement
    scope = file.function_of(statement)
    for node in ast.walk(scope):
        is_deleted = isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Del)
        if is_deleted or (isinstance(node, ast.ExceptHandler) and node.name == name):
            return False
    if not position.is_before and _binds(name, [statement]):
        return True
    for node in file.ancestors(statement):
        if node is scope:
            break
        if isinstance(node, Loop) and node is not statement:
            return False
        if isinstance(node, ast.stmt):
            block = file.block_of(node)
            if _binds(name, block[: block.index(node)]):
                return True
    return isinstance(scope, Function) and any(getattr(node, "arg", None) == name for node in ast.walk(scope.args))


def _binds(name: str, block: list[ast.stmt]) -> bool:
    for statement in block:
        if isinstance(statement, ast.If):
            is_bound = _binds(name, statement.body) and _binds(name, statement.orelse)
        elif isinstance(statement, ast.With):
            may_suppress = any(last_name(item.context_expr) == "suppress" for item in statement.items)
            is_bound = not may_suppress and _binds(name, statement.body)
        else:
            is_bound = not isinstance(statement, Loop) and name in (node.id for node in assigned_names(statement))
        if is_bound:
            return True
    return False


def assigned_names(statement: ast.stmt) -> Iterator[ast.Name]:
    """Those that it always gives a new value, or for a loop, at each pass."""
    targets: list[ast.expr] = []
    if isinstance(statement, ast.Assign):
        targets = list(statement.targets)
    elif isinstance(statement, ast.For) or (isinstance(statement, ast.AnnAssign) and statement.value):
        targets = [statement.target]
    while targets:
        target = targets.pop()
        if isinstance(target, ast.Tuple | ast.List):
            targets += target.elts
        elif isinstance(target, ast.Name):
            yield target
