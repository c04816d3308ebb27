"""The changes that a fix can ask for."""

import ast
from dataclasses import dataclass

from .files import SourceFile
from .route import Position


@dataclass(frozen=True)
class Insert:
    position: Position
    # One simple statement.
    code: str

    @property
    def file(self) -> SourceFile:
        return self.position.file


@dataclass(frozen=True)
class SetArgument:
    file: SourceFile
    call: ast.Call
    # Where the argument stands when it is given without its keyword.
    index: int
    keyword: str
    code: str


Change = Insert | SetArgument
