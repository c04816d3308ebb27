"""Turning the cure on and off. Importing this does not import torch, since `ckpt-doctor run` starts before that."""

import atexit
from typing import TYPE_CHECKING, Any

from ...base.imports import after_import, in_one_search
from ...base.patches import Layer, Patches
from ...base.warn import say

if TYPE_CHECKING:
    from ..exact.hooks import Exact
    from .journal import Journal, Outcome

_TORCH_FRAMEWORKS = ("pt", "torch", "pytorch")
# It is kept on torch, since `ckpt-doctor run` and the script each have their own copy of this package.
_JOURNAL, _EXACT = "_checkpoint_doctor_journal", "_checkpoint_doctor_exact"


class SafeResumeHandle:
    """The cure, while it is on. Leaving a `with` block turns it off."""

    def __init__(self, journal: "Journal", patches: Patches | None, exact: "Exact | None" = None) -> None:
        """It has no `patches` where the cure was on before, and likewise no `exact`."""
        self._journal, self._patches, self._exact = journal, patches, exact
        self._first = len(journal.outcomes)

    @property
    def outcomes(self) -> "list[Outcome]":
        """Each large load since the call, in order: how much of it was cured, and why any was left to torch."""
        return self._journal.outcomes[self._first :]

    def disable(self) -> None:
        """Later loads are torch's own again, unless the cure was on before. Loaded tensors stay as good as they are."""
        from .tensor import stop_unless_needed

        if exact := self._exact:
            self._exact = None
            exact.disable()
            _torch_globals().pop(_EXACT, None)
        if patches := self._patches:
            self._journal.is_active, self._patches = False, None
            with in_one_search():
                patches.undo()
            _torch_globals().pop(_JOURNAL, None)
            stop_unless_needed()

    def __enter__(self) -> "SafeResumeHandle":
        return self

    def __exit__(self, *error: object) -> None:
        self.disable()


def enable_safe_resume(*, exact: bool = False, quiet: bool = False) -> SafeResumeHandle:
    """Make this process's own loads take no GPU memory and no anonymous host memory until each tensor is used.

    It covers `torch.load`, safetensors and `Optimizer.load_state_dict`, and is what `ckpt-doctor run` does from
    outside. It also makes the process's saves safe from a kill. Call it before the checkpoint is loaded. Calling it
    again changes nothing.

    Args:
        exact: Also keep the random generators and the place in the data beside each checkpoint that the script saves,
            and put them back when it resumes, as `ckpt-doctor run --exact` does. Call it before training begins.
        quiet: Print no lines, not even the one that says that a resume is not exact.

    Returns:
        A context manager that undoes the call. Its `outcomes` say what was cured.
    """
    patches = None
    if not (journal := _torch_globals().get(_JOURNAL)):
        patches = Patches(Layer.FIX)
        patches.add("safetensors:safe_open", _cured_safe_open)
        journal = _cure_torch(patches, quiet)
    return SafeResumeHandle(journal, patches, _make_exact(journal) if exact else None)


def enable_for_command(speaks_at_exit: bool = True, exact: bool = False) -> None:
    """What `ckpt-doctor run` does as each process starts. One that never imports torch is left as it is."""

    def on_torch(_: object) -> None:
        try:
            journal = _torch_globals().get(_JOURNAL) or _cure_torch(patches, quiet=False)
        except Exception as error:
            say(f"every load is left to torch, because the cure failed: {error!r}")
            return
        if speaks_at_exit:
            from .out_of_memory import explain_out_of_memory

            explain_out_of_memory()
            atexit.register(journal.say_if_silent)
        try:
            if exact:
                _make_exact(journal)
        except Exception as error:
            journal.say_once(f"--exact is off, because it failed: {error!r}")

    patches = Patches(Layer.FIX)
    patches.add("safetensors:safe_open", _cured_safe_open)
    after_import("torch", on_torch)


def _torch_globals() -> dict[str, Any]:
    import torch

    return vars(torch.serialization)


def _cure_torch(patches: Patches, quiet: bool) -> "Journal":
    """If it fails, it undoes all of `patches`."""
    try:
        from .journal import Journal
        from .optimizer_state import cure_optimizer_loads
        from .saves import cure_saves
        from .torch_load import cure_torch_load

        journal = Journal(quiet)
        with in_one_search():
            cure_torch_load(patches, journal)
            cure_optimizer_loads(patches, journal)
            cure_saves(patches, journal)
    except BaseException:
        patches.undo()
        raise
    _torch_globals()[_JOURNAL] = journal
    return journal


def _make_exact(journal: "Journal") -> "Exact | None":
    """None where it was on before."""
    if _EXACT in _torch_globals():
        return None
    from ..exact.hooks import Exact

    exact = _torch_globals()[_EXACT] = Exact(journal.say_once)
    return exact


def _cured_safe_open(plain: Any) -> type:
    """A script can take this class, and call it, before torch is imported."""

    class Opener(type):
        def __call__(cls, filename: Any, framework: str, device: object = "cpu", **options: object) -> object:
            if framework in _TORCH_FRAMEWORKS and (journal := _torch_globals().get(_JOURNAL)):
                from .safetensors_load import open_waiting

                if exact := _torch_globals().get(_EXACT):
                    exact.opened(filename)
                if file := open_waiting(plain, journal, filename, framework, device, **options):
                    return file
            return plain(filename, framework, device, **options)

        def __instancecheck__(cls, value: object) -> bool:
            return getattr(type(value), "stands_for_safe_open", False) or isinstance(value, plain)

    return Opener("safe_open", (), {"__doc__": plain.__doc__})
