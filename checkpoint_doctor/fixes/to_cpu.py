"""Loads the checkpoint into host memory, whichever device it was saved from."""

import ast

from .edits.changes import Change, SetArgument
from .edits.files import NoEdit, last_name
from .edits.script import Script, ScriptLoad
from .fix import Fix

# For each kind of load, its functions, each with the index and the keyword of the argument that is the device.
_DEVICE_ARGUMENTS = {
    "torch.load": {"load": (1, "map_location")},
    "safetensors": {"load_file": (1, "device"), "safe_open": (2, "device")},
}


class ToCpu(Fix):
    name = "to-cpu"
    summary = "loaded to the CPU"

    def edit(self, script: Script) -> list[Change]:
        changes: list[Change] = [_to_cpu(script, load) for load in script.loads if load.is_to_gpu]
        if not changes:
            raise NoEdit("nothing is loaded to the GPU")
        return changes


def _to_cpu(script: Script, load: ScriptLoad) -> SetArgument:
    stack, functions = load.stack, _DEVICE_ARGUMENTS[load.stack.call]
    file, _ = script.path_to_load(load)[-1]
    if stack.via or stack.lines[-1].path != file.path:
        raise NoEdit(f"the load at {stack.location} is made by {stack.via or 'a library'}")
    calls = [
        node
        for node in file.parents
        if isinstance(node, ast.Call)
        and last_name(node) in functions
        and node.lineno <= stack.lines[-1].line <= (node.end_lineno or node.lineno)
    ]
    if len(calls) != 1 or not (calls[0].args or calls[0].keywords):
        raise NoEdit(f"the call that loads at {stack.location} cannot be told from its line")
    call = calls[0]
    index, keyword = functions[last_name(call) or ""]
    keywords = [argument.arg for argument in call.keywords]
    is_unpacked = None in keywords or any(isinstance(argument, ast.Starred) for argument in call.args)
    if is_unpacked and keyword not in keywords:
        raise NoEdit(f"the load at {stack.location} may get its device from * or ** arguments")
    return SetArgument(file, call, index, keyword, '"cpu"')
