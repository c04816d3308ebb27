"""The places that a script passes between loading a checkpoint and training, where a statement can be added."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from .files import Loop, SourceFile
from .script import Statement


class Position(NamedTuple):
    file: SourceFile
    statement: ast.stmt
    # Otherwise it is just after the statement.
    is_before: bool = False


def route(load: list[Statement], training: list[Statement]) -> list[Position]:
    """In the order in which they are passed. Each argument is a path, as `Script.path_to` gives it."""
    shared = len(shared_start(load, training))
    positions = [*_way_out(load[shared:], training[shared:]), *_way_in(load[shared:], training[shared:])]
    return [position for position in positions if not position.file.is_elif(position.statement)]


def shared_start(load: list[Statement], training: list[Statement]) -> list[Statement]:
    """The statements that are running from before the load until after training has begun."""
    shared = []
    for one, other in zip(load, training, strict=False):
        if one != other:
            break
        shared.append(one)
    return shared


def _way_out(load: list[Statement], training: list[Statement]) -> Iterator[Position]:
    # `break`, `continue` or a caught error could skip what is added inside these, so it goes after them.
    skippable = [depth for depth, (_, node) in enumerate(load) if isinstance(node, Loop) or _catches(node)]
    for file, node in reversed(load[: skippable[0] + 1] if skippable else load):
        block = file.block_of(node)
        for statement in block[block.index(node) :]:
            if training and statement is training[0].node:
                return
            if isinstance(statement, ast.Return | ast.Raise | ast.Break | ast.Continue):
                break
            yield Position(file, statement)


def _way_in(load: list[Statement], training: list[Statement]) -> Iterator[Position]:
    for file, node in training:
        block = file.block_of(node)
        earlier = block[: block.index(node)]
        if not (load and load[0].node in earlier):
            if not earlier or not is_docstring(block[0]):
                yield Position(file, block[0], is_before=True)
            yield from (Position(file, statement) for statement in earlier)
        if isinstance(node, Loop):
            return


def _catches(statement: ast.stmt) -> bool:
    return bool(getattr(statement, "handlers", None))


def is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
