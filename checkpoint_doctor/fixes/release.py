"""Lets go of the loaded dict, and of whatever else keeps its tensors, once nothing will read them again."""

from .edits.changes import Change
from .edits.files import NoEdit
from .edits.last_use import release_after_last_use
from .edits.script import Script, ScriptLoad
from .fix import Fix

# A holder of less than this share of what stays, such as a best score, is not worth a line.
_LEAST_SHARE = 0.01


class Release(Fix):
    name = "release"
    summary = "the dict released after its last use"
    needs_cuda = False

    def edit(self, script: Script) -> list[Change]:
        changes: list[Change] = []
        reasons = []
        for load in script.loads:
            try:
                changes += _release(script, load) if load.kept_bytes else []
            except NoEdit as reason:
                reasons.append(reason)
        if changes:
            return changes
        raise reasons[0] if reasons else NoEdit("no checkpoint was seen to stay on the device")


def _release(script: Script, load: ScriptLoad) -> list[Change]:
    changes: list[Change] = []
    reason = NoEdit("no variable of yours leads to the checkpoint")
    for holder in load.holders:
        if holder.bytes < _LEAST_SHARE * load.kept_bytes:
            continue
        try:
            changes += release_after_last_use(script, load, holder)
        except NoEdit as error:
            # If this one keeps all of it, letting go of the others frees nothing.
            if holder.bytes >= (1 - _LEAST_SHARE) * load.kept_bytes:
                raise
            reason = error
    if not changes:
        raise reason
    return changes
