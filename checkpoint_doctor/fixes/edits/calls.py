"""Where a function of the user's may be called from. It goes by names, and errs towards "at any time"."""

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .files import Function, SourceFile, last_name

# These leave a function to run when it is called, and at no other time.
_PLAIN_DECORATORS = {"staticmethod", "classmethod", "no_grad", "enable_grad", "inference_mode"}
# These are done with a generator expression or a key function when they return.
_EAGER_CALLS = {"all", "any", "dict", "extend", "join", "list", "max", "min", "OrderedDict", "set", "sort", "sorted"}
_EAGER_CALLS |= {"sum", "tuple", "update"}


class Mention(NamedTuple):
    file: SourceFile
    node: ast.AST

    @property
    def statement(self) -> ast.stmt:
        return self.file.statement_of(self.node)

    @property
    def is_deferred(self) -> bool:
        """Whether it is in a lambda or a generator expression that may run after its statement."""
        scope = self.file.scope_of(self.node)
        while not isinstance(scope, Function | ast.Module):
            if isinstance(scope, ast.Lambda | ast.GeneratorExp):
                user = self.file.parents[scope]
                if isinstance(user, ast.keyword) and user.arg == "key":
                    user = self.file.parents[user]
                elif isinstance(scope, ast.Lambda):
                    return True
                if not isinstance(user, ast.Call) or last_name(user) not in _EAGER_CALLS:
                    return True
            scope = self.file.scope_of(scope)
        return False


class Calls:
    def __init__(self, files: Iterable[SourceFile], running: set[ast.AST]) -> None:
        """`running` are the functions that both load and train. A launcher may call them, but not while they run."""
        self._files, self._running = list(files), running
        self._classes = {
            node.name: node for file in self._files for node in file.statements if isinstance(node, ast.ClassDef)
        }

    def of(self, file: SourceFile, function: Function) -> list[Mention] | None:
        """None where it may be called at any time, as a callback or a hook is."""
        scope = file.scope_of(function)
        if not isinstance(scope, ast.ClassDef):
            mentions = list(self._by_name(file, function))
        elif function.name == "__init__":
            mentions = list(self._by_name(file, scope))
        else:
            mentions = list(self._as_method(scope, function))
        if function in self._running:
            return mentions
        if not _runs_when_called(file, function) or not all(map(_is_called, mentions)):
            return None
        is_method = isinstance(scope, ast.ClassDef) and function.name != "__init__"
        if is_method and (not mentions or function.name.endswith("__") or self.has_library_base(scope)):
            return None
        return mentions

    def has_library_base(self, cls: ast.AST, seen: tuple[ast.AST, ...] = ()) -> bool:
        for name in map(last_name, getattr(cls, "bases", ())):
            base = self._classes.get(name or "")
            if name != "object" and (base is None or base in seen or self.has_library_base(base, (*seen, base))):
                return True
        return False

    def _by_name(self, home: SourceFile, definition: Function | ast.ClassDef) -> Iterator[Mention]:
        name, owner = definition.name, home.scope_of(definition)
        for file in self._files if owner is home.tree else [home]:
            for node in file.by_name[name]:
                if isinstance(node, ast.Name):
                    is_annotation = node is getattr(file.parents[node], "annotation", None)
                    is_meant = not is_annotation and file.owner_of(name, file.scope_of(node)) in (owner, file.tree)
                elif isinstance(node, ast.alias):
                    is_meant = node.asname is not None
                else:
                    is_meant = file is not home and isinstance(node, ast.Attribute)
                if is_meant:
                    yield Mention(file, node)

    def _as_method(self, cls: ast.ClassDef, method: Function) -> Iterator[Mention]:
        for file in self._files:
            for node in file.by_name[method.name]:
                if isinstance(node, ast.Attribute):
                    # In a trainer's own train(), `self.model.train()` is another object's method.
                    if file.class_of(node) is not cls or not isinstance(node.value, ast.Attribute):
                        yield Mention(file, node)
                elif isinstance(node, ast.Constant) and names_attribute(file, node):
                    yield Mention(file, node)


def names_attribute(file: SourceFile, text: ast.Constant) -> bool:
    parent = file.parents[text]
    return isinstance(parent, ast.Call) and last_name(parent) in ("getattr", "hasattr", "delattr")


def _is_called(mention: Mention) -> bool:
    parent = mention.file.parents[mention.node]
    return isinstance(parent, ast.Call) and parent.func is mention.node


def _runs_when_called(file: SourceFile, function: Function) -> bool:
    yields = [node for node in ast.walk(function) if isinstance(node, ast.Yield | ast.YieldFrom)]
    if isinstance(function, ast.AsyncFunctionDef) or any(file.function_of(node) is function for node in yields):
        return False
    return all(last_name(decorator) in _PLAIN_DECORATORS for decorator in function.decorator_list)
