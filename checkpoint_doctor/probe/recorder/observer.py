"""How a further kind of measurement follows a watched process."""

import torch

from ..objects.checkpoints import LoadedFile

# What load_state_dict is called on.
Target = torch.nn.Module | torch.optim.Optimizer


class Observer:
    """The recorder calls these as the script runs, always inside `Probe.call`. Each does nothing unless overridden."""

    def entered(self, phase: str) -> None:
        """A phase begins. Those of a training step begin again at every step."""

    def forward(self, module: torch.nn.Module, inputs: object) -> None:
        """An outermost module is about to run, in training or in evaluation."""

    def loading(self, kind: str, path: str | None) -> None:
        """The script has called a loader. `load_began` follows, unless too many loads were recorded already."""

    def load_began(self) -> None:
        """A file is about to be loaded. It may turn out to be data, and not a checkpoint."""

    def load_ended(self, number: int) -> None:
        """`number` is that of the load's event."""

    def file_read(self, file: LoadedFile, loaded: object, unread: list[list[str]]) -> None:
        """`loaded` has the values that it gave, and `unread` the paths of those that were not asked for.

        This is called again for each tensor of a file that is read piece by piece.
        """

    def state_loading(self, target: Target) -> None:
        """A load_state_dict call is about to run."""

    def state_loaded(self, target: Target, state: object) -> None:
        """It has returned."""

    def state_load_ended(self, target: Target, state: object, outcome: object) -> None:
        """It is over, and `outcome` is what it returned or raised."""

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Any optimizer is about to update its parameters."""

    def step_skipped(self, optimizer: torch.optim.Optimizer) -> None:
        """A GradScaler has not called the optimizer. It is seen only in runs that follow the state."""

    def stepped(self, steps: int) -> None:
        """The clock's leader has made a real update, and that step's event is written."""

    def ran_out_of_memory(self) -> None:
        """The script may yet catch the error."""

    def finish(self) -> None:
        """The process is ending, or is about to be stopped."""
