"""The fixes that add a call of empty_cache() before training, or take it out of the loop."""

import ast
from collections.abc import Sequence

from ..base.patches import Layer, Patches
from ..recording.plan import ProbePlan
from .edits.changes import Change, Insert
from .edits.files import NoEdit, SourceFile, imported_name
from .edits.route import route
from .edits.script import Script
from .fix import Fix, Outcome
from .release import Release


class EmptyCache(Fix):
    name = "empty-cache"
    summary = "the dict released, then the cache emptied"

    def edit(self, script: Script) -> list[Change]:
        changes = Release().edit(script) if any(load.kept_bytes for load in script.loads) else []
        positions = route(script.path_to_load(script.loads[-1]), script.path_to(script.training))
        positions = [position for position in positions if _imports_torch(position.file)]
        if not positions:
            raise NoEdit("your own code has no line between the load and the training")
        return [*changes, Insert(positions[-1], "torch.cuda.empty_cache()")]

    def skip_reason(self, script: Script, tried: Sequence[Outcome]) -> str | None:
        if reason := super().skip_reason(script, tried):
            return reason
        if not any(load.is_to_gpu for load in script.loads):
            return "nothing is loaded to the GPU"
        if any(outcome.fix.name == Release.name and outcome.leaves_tensors for outcome in tried):
            return f"an empty cache cannot help where {Release.name} does not"
        return None


def _imports_torch(file: SourceFile) -> bool:
    imports = [statement for statement in file.tree.body if isinstance(statement, ast.Import)]
    return any(imported_name(alias) == "torch" for statement in imports for alias in statement.names)


class NoEmptyCache(Fix):
    name = "no-empty-cache"
    summary = "the empty_cache() calls removed"
    advice = "Remove the call"
    suggested_by = ("empty-cache-in-loop",)

    def install(self, plan: ProbePlan) -> None:
        Patches(Layer.FIX).add("torch:cuda.empty_cache", lambda _: lambda: None)
