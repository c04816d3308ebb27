"""What `run` does, as an edit: tensors wait on disk, and optimizer state reaches the GPU when a fresh run's does."""

import ast

from .edits.rewrite import Change, Insert
from .edits.route import Position
from .edits.script import Script
from .trial.edited_source import Edit


class LatePlacement(Edit):
    name = "late-placement"
    summary = "enable_safe_resume() called before the load"
    needs_cuda = False

    def edit(self, script: Script) -> list[Change]:
        file, statement = script.path_to_load(script.loads[0])[-1]
        # Where a branch begins with the load, the other branch is likely to load too.
        while isinstance(branching := file.parents[statement], ast.If) and statement is file.block_of(statement)[0]:
            if not branching.orelse and not file.is_elif(branching):
                break
            statement = branching
        position = Position(file, statement, is_before=True)
        return [
            Insert(position, "from checkpoint_doctor import enable_safe_resume"),
            Insert(position, "enable_safe_resume()"),
        ]
