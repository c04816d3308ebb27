"""The changes that a fix can ask for, and the files with those changes made."""

import ast
from collections.abc import Sequence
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


def rewritten(changes: Sequence[Change]) -> dict[SourceFile, bytes]:
    """The new contents of each file that changes."""
    # LibCST takes most of a second to import.
    from .transformer import transformed

    distinct = list(dict.fromkeys(changes))
    files = dict.fromkeys(change.file for change in distinct)
    return {file: transformed(file, [change for change in distinct if change.file is file]) for file in files}
