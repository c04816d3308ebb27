"""Turning the cure on and off."""

import atexit

import torch

from .journal import Journal, Outcome
from .optimizer_state import cure_optimizer_loads
from .patches import Patches
from .safetensors_load import cure_safetensors
from .tensor import stop_unless_needed
from .torch_load import cure_torch_load

# It is kept on torch, since `ckpt-doctor run` and the script each have their own copy of this package.
_JOURNAL = "_checkpoint_doctor_journal"


class SafeResumeHandle:
    """The cure, while it is on. Leaving a `with` block turns it off."""

    def __init__(self, journal: Journal, patches: Patches) -> None:
        self._journal, self._patches = journal, patches
        self._first = len(journal.outcomes)

    @property
    def outcomes(self) -> list[Outcome]:
        """Each large load since the call, in order: how much of it was cured, and why any was left to torch."""
        return self._journal.outcomes[self._first :]

    def disable(self) -> None:
        """Later loads are torch's own again, unless the cure was on before. Loaded tensors stay as good as they are."""
        if self._patches:
            self._journal.is_active = False
            self._patches.undo()
            vars(torch.serialization).pop(_JOURNAL, None)
            stop_unless_needed()

    def __enter__(self) -> "SafeResumeHandle":
        return self

    def __exit__(self, *error: object) -> None:
        self.disable()


def enable_safe_resume(*, quiet: bool = False) -> SafeResumeHandle:
    """Make this process's own loads take no GPU memory and no anonymous host memory until each tensor is used.

    It covers `torch.load`, safetensors and `Optimizer.load_state_dict`, and is what `ckpt-doctor run` does from
    outside. Call it before the checkpoint is loaded. Calling it again changes nothing.

    Args:
        quiet: Do not print the line that says what became of each file.

    Returns:
        A context manager that undoes the call. Its `outcomes` say what was cured.
    """
    patches = Patches()
    journal = vars(torch.serialization).get(_JOURNAL)
    if journal is None:
        journal = Journal(quiet)
        try:
            cure_torch_load(patches, journal)
            cure_optimizer_loads(patches, journal)
            cure_safetensors(patches, journal)
        except BaseException:
            patches.undo()
            raise
        vars(torch.serialization)[_JOURNAL] = journal
    return SafeResumeHandle(journal, patches)


def enable_for_command() -> None:
    """What `ckpt-doctor run` does in each process, once that has imported torch."""
    enable_safe_resume()
    atexit.register(vars(torch.serialization)[_JOURNAL].say_if_silent)
