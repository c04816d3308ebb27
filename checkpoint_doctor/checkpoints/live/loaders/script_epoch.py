"""Which epoch the script believes it is in. A loop that moves on to the next one must get all of that one's batches."""

import inspect

from ....base.frames import frames, module_of, variables_of

_NAMES = ("epoch", "epoch_idx", "epoch_index", "epoch_num", "current_epoch", "cur_epoch", "ep", "e")
_OURS = __name__.partition(".")[0]


def script_epoch() -> int | None:
    """Going by the running functions' variables. An argument counts last, since a save is often given `epoch + 1`."""
    argument = None
    for frame in frames():
        code, package = frame.f_code, module_of(frame).partition(".")[0]
        names = (*code.co_varnames, *code.co_cellvars) if code.co_flags & inspect.CO_OPTIMIZED else code.co_names
        if package in ("lightning", "pytorch_lightning") and "trainer" in names:
            if type(epoch := getattr(variables_of(frame).get("trainer"), "current_epoch", None)) is int:
                return epoch
        elif package not in (_OURS, "checkpoint_doctor") and any(name in names for name in _NAMES):
            variables = variables_of(frame)
            for name in (name for name in _NAMES if type(variables.get(name)) is int):
                if name not in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
                    return int(variables[name])
                argument = variables[name]
    return argument
