"""Runs a small script in this process, with stand-ins for loading and training, to see what an edit does to it."""

import contextlib
import sys
import textwrap
import weakref
from dataclasses import dataclass, field

from checkpoint_doctor.fixes.edits.patch import rewritten
from checkpoint_doctor.fixes.edits.script import Script, ScriptLoad
from checkpoint_doctor.fixes.table import FIXES
from checkpoint_doctor.recording.events import CallStack, CheckpointHolder, SourceLine


class Weights(dict):
    """Unlike a plain dict, it can be referred to weakly."""


@dataclass
class Outcome:
    load: CallStack | None = None
    training: CallStack | None = None
    is_kept_in_training: bool | None = None
    printed: list = field(default_factory=list)


def execute(path, source, flags=()):
    """The script can call load(), train(), use(value), and flag(), which gives each of `flags` and then False."""
    outcome, loaded, answers = Outcome(), [], iter(flags)

    def stack(call):
        frame, lines = sys._getframe(), []
        while frame := frame.f_back:
            if frame.f_code.co_filename == str(path):
                lines.insert(0, SourceLine(path=str(path), line=frame.f_lineno, function=frame.f_code.co_name))
        location = f"{path.name}:{lines[-1].line}"
        return CallStack(
            call=call, location=location, via=None, path=None, lines=lines, modules={"__main__": str(path)}
        )

    def load(*args, **kwargs):
        outcome.load = outcome.load or stack("torch.load")
        loaded.append(weakref.ref(weights := Weights(weight=1)))
        return {"model": weights, "epoch": 3}

    def train():
        if outcome.training is None:
            outcome.training = stack("backward")
            outcome.is_kept_in_training = any(weights() is not None for weights in loaded)

    names = {"load": load, "train": train, "flag": lambda: next(answers, False), "contextlib": contextlib}
    try:
        exec(compile(source, str(path), "exec"), {**names, "use": lambda value: outcome.printed.append(repr(value))})
    except (NameError, TypeError, KeyError, AttributeError) as error:
        outcome.printed.append(type(error).__name__)
    return outcome


def holder(name, function=None, nbytes=100):
    if "." in name or "[" in name:
        return CheckpointHolder(name=name, description=f"the attribute `{name}`", is_variable=False, bytes=nbytes)
    description = f"the local `{name}` of {function}()" if function else f"the global `{name}`"
    return CheckpointHolder(name=name, description=description, is_variable=True, bytes=nbytes, function=function)


def script_of(folder, source, *holders, flags=(), name="train.py"):
    path = folder.resolve() / name
    path.write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).lstrip("\n").encode())
    seen = execute(path, path.read_bytes(), flags)
    load = ScriptLoad(seen.load, is_to_gpu=True, kept_bytes=100, holders=list(holders or [holder("ckpt")]))
    return Script([load], seen.training, str(folder.resolve()))


def edited(script, fix="release"):
    (data,) = rewritten(FIXES[fix].edit(script)).values()
    return data
