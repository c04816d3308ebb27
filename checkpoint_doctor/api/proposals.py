"""Turns each fix into what it means for one script: a command to type, edited files, or the reason for neither."""

import os
from dataclasses import dataclass, field

from ..core.secrets import LEFT_OUT, command_text, hide_in_command, hide_secrets
from ..diagnose.processes import checkpoint_loads, device_of, noticeable_bytes
from ..fixes.fix import Fix
from ..fixes.source.files import NoEdit
from ..fixes.source.patch import Patch, patch_of
from ..fixes.source.rewrite import rewritten
from ..fixes.source.script import Script, ScriptLoad
from ..recording.call_stacks import CallStack
from ..recording.contents import Process
from ..recording.events import OutOfMemory, Retained


@dataclass
class Proposal:
    fix: Fix
    # What the user would type in place of the resume command.
    command: list[str] | None = None
    # The new contents of each file that it changes, by path.
    edited: dict[str, bytes] = field(default_factory=dict)
    patch: Patch | None = None
    # Why it cannot be tried.
    impossible: str | None = None

    @property
    def code(self) -> str:
        """As the report shows it. `patch` skips the lines before a diff."""
        lines = [command_text(self.command)] if self.command else []
        text = self.patch.text if self.patch else ""
        if hide_secrets(text) != text or (self.command and hide_in_command(self.command) != self.command):
            lines.append(LEFT_OUT)
        if self.patch:
            if self.patch.folder != working_folder():
                lines.append(f"# Paths are relative to {self.patch.folder}")
            lines.append(self.patch.text)
        return "\n".join(lines)


def working_folder() -> str:
    return os.path.realpath(os.getcwd())


def propose(fix: Fix, script: Script, resume: list[str]) -> Proposal:
    proposal = Proposal(fix, fix.command(resume))
    try:
        if proposal.command is None and not script.loads:
            raise NoEdit("no call of torch.load or safetensors was seen to load the checkpoint")
        changes = fix.edit(script)
        if changes:
            edited = rewritten(changes)
            proposal.edited = {file.path: data for file, data in edited.items()}
            proposal.patch = patch_of(edited, script.working_folder)
    except NoEdit as reason:
        proposal.impossible = str(reason)
    return proposal


def script_of(resumed: Process, fresh: Process) -> Script:
    """From the two unchanged runs. The fresh one shows where training begins if the other never got there."""
    backward = [stack for process in (fresh, resumed) for stack in process.all(CallStack) if stack.call == "backward"]
    loads = _loads_of(resumed)
    # Pretrained weights that both runs load are no part of the resume.
    common = {(load.stack.location, load.stack.path) for load in _loads_of(fresh)}
    own = [load for load in loads if (load.stack.location, load.stack.path) not in common]
    return Script(own or loads, backward[-1] if backward else None, working_folder())


def _loads_of(process: Process) -> list[ScriptLoad]:
    stacks = [stack for stack in process.all(CallStack) if stack.call != "backward"]
    retained = {event.load: event for event in process.all(Retained)}
    loads = []
    for event in checkpoint_loads(process):
        stack = next((item for item in stacks if (item.location, item.path) == (event.location, event.path)), None)
        if stack is None:
            continue
        load = ScriptLoad(stack, is_to_gpu=any(device != "cpu" for device in event.bytes))
        kept = retained.get(event.number)
        if kept and kept.bytes.get(device_of(process) or "", 0) >= noticeable_bytes(process):
            load.kept_bytes, load.holders = sum(kept.bytes.values()), kept.holders
        loads.append(load)
    # A load that itself ran out of memory has a stack, but no event.
    failure = process.last(OutOfMemory)
    is_unrecorded = stacks and not any(load.stack is stacks[-1] for load in loads)
    if failure and is_unrecorded and stacks[-1].location == failure.location:
        loads.append(ScriptLoad(stacks[-1], is_to_gpu=True))
    return loads
