"""Finds the first place before training where nothing will read a holder of the checkpoint again."""

import ast
from collections import Counter

from ...recording.events import CheckpointHolder
from .calls import Calls, Mention
from .changes import Insert
from .files import Function, NoEdit, SourceFile, is_compound
from .liveness import Liveness
from .route import Position, route, shared_start
from .script import Script, ScriptLoad, Statement
from .variables import Attribute, Holder, Variable, assigned_names


def release_after_last_use(script: Script, load: ScriptLoad, seen: CheckpointHolder) -> list[Insert]:
    """The statements to add. Raises NoEdit where there is no sound place for them."""
    to_load, to_training = script.path_to_load(load), script.path_to(script.training)
    shared = len(shared_start(to_load, to_training))
    # A function runs throughout if both paths go through it, even where they part inside it.
    functions = [{file.function_of(node) for file, node in path[: shared + 1]} for path in (to_load, to_training)]
    calls = Calls(script.files.values(), running={*(functions[0] & functions[1])})
    holder = _find_holder(script, seen, [*to_training, *to_load], calls)
    uses = _Uses(holder, script, calls)
    positions = route(to_load, to_training)
    # Before it is given its value, it is not read either. So the search starts at the last statement to touch it.
    touching = [number for number, position in enumerate(positions) if uses.is_touched_at(position, to_load)]
    for position in positions[max(touching, default=0) :]:
        if not uses.is_live_at(position) and (inserts := holder.release_at(position)):
            return inserts
    raise NoEdit(f"`{seen.name}` may still be read once training has begun")


def _find_holder(script: Script, seen: CheckpointHolder, running: list[Statement], calls: Calls) -> Holder:
    prefix, _, name = seen.name.rpartition(".")
    if not all(part.isidentifier() for part in seen.name.split(".")):
        raise NoEdit(f"`{seen.name}` is in a container that other code may read")
    if not seen.is_variable:
        return Attribute(name, seen.name, calls)
    if seen.function:
        for file, node in running:
            function = file.function_of(node)
            if isinstance(function, Function) and function.name == seen.function:
                owner = file.owner_of(name, function)
                if owner is not file.tree:
                    return Variable(name, file, owner)
    elif module := script.files.get(script.modules.get(prefix or "__main__", "")):
        return Variable(name, module, module.tree)
    raise NoEdit(f"`{seen.name}` is not a variable of your own code")


class _Uses:
    """The statements that use a holder, directly or through the functions that they call."""

    def __init__(self, holder: Holder, script: Script, calls: Calls) -> None:
        self._name, self._calls = holder.name, calls
        self._owner = holder.owner if isinstance(holder, Variable) else None
        self._direct = list(holder.mentions(script.files.values()))
        reads = [mention for mention in self._direct if _is_read(mention)]
        reads += self._calls_that_reach(reads)
        self._reads = Counter(mention.statement for mention in reads)
        self._read_in = {mention.file for mention in reads}
        self._readers = {mention.file.function_of(mention.node) for mention in reads}
        self._replaces = {
            mention.statement for mention in self._direct if mention.node in [*assigned_names(mention.statement)]
        }
        self._indirect = self._calls_that_reach(self._direct, strict=False)
        self._main = script.modules.get("__main__")
        self._liveness: dict[ast.AST, Liveness | None] = {}

    def _calls_that_reach(self, mentions: list[Mention], strict: bool = True) -> list[Mention]:
        """With `strict`, raises NoEdit if there is no telling when one of the mentions runs."""
        found: list[Mention] = []
        waiting, followed = list(mentions), set()
        while waiting:
            mention = waiting.pop()
            if strict and mention.is_deferred:
                raise NoEdit(f"a lambda or a generator may read `{self._name}` at any time")
            function = mention.file.function_of(mention.node)
            if isinstance(function, Function) and function is not self._owner and function not in followed:
                followed.add(function)
                sites = self._calls.of(mention.file, function)
                if strict and sites is None:
                    raise NoEdit(f"{function.name}() reads `{self._name}`, and may be called at any time")
                found += sites or []
                waiting += sites or []
        return found

    def is_touched_at(self, position: Position, to_load: list[Statement]) -> bool:
        """Whether the statement that has just ended touches it, in a part that no earlier position has covered."""
        file, statement = position.file, position.statement
        mentions = [*self._direct, *self._indirect]
        if (file, statement) in to_load:
            if is_compound(statement) and statement is not to_load[-1].node:
                return False
            mentions = self._direct
        inside = (mention for mention in mentions if mention.file is file)
        return not position.is_before and any(statement in file.ancestors(mention.node) for mention in inside)

    def is_live_at(self, position: Position) -> bool:
        liveness = self._liveness_in(position.file, position.file.function_of(position.statement))
        if liveness is None:
            return True
        return (liveness.before if position.is_before else liveness.after)[position.statement]

    def _liveness_in(self, file: SourceFile, scope: Function | ast.Module) -> Liveness | None:
        """None while it is being worked out, which is what a function that calls itself meets."""
        if scope not in self._liveness:
            self._liveness[scope] = None
            self._liveness[scope] = Liveness(scope.body, self._reads, self._replaces, self._is_live_after(file, scope))
        return self._liveness[scope]

    def _is_live_after(self, file: SourceFile, scope: Function | ast.Module) -> bool:
        if isinstance(scope, ast.Module):
            return file.path != self._main and bool(self._read_in - {file})
        if scope is self._owner:
            return False
        sites = self._calls.of(file, scope)
        if sites is None:
            return bool(self._reads)
        for site in sites:
            other_reads = self._reads[site.statement] - (scope in self._readers)
            if other_reads or is_compound(site.statement) or self.is_live_at(Position(site.file, site.statement)):
                return True
        return False


def _is_read(mention: Mention) -> bool:
    """The script's own `del` counts, because it needs the name to be bound."""
    parent = mention.file.parents[mention.node]
    return not isinstance(getattr(mention.node, "ctx", None), ast.Store) or isinstance(parent, ast.AugAssign)
