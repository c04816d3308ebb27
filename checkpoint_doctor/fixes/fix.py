"""What every fix has in common."""

from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING

from ..recording.events import Setting
from ..recording.plan import ProbePlan

if TYPE_CHECKING:
    from .edits.rewrite import Change
    from .edits.script import Script


class Fix:
    """A change to a script or to how it is started. It is run as a trial, so its effect is measured and not assumed."""

    name: str
    summary: str
    # What a finding says of it.
    advice = ""
    needs_cuda = True
    # The codes of the findings for which `watch --try-fixes` tries it.
    suggested_by: tuple[str, ...] = ()
    # Whether it does the same arithmetic in another order, which changes the last digits of the losses.
    changes_rounding = False

    @property
    def parts(self) -> list["Fix"]:
        """The fixes that are applied for it, in order."""
        return [self]

    def applies_to(self, settings: Mapping[str, Setting], on_gpu: bool) -> bool:
        """Whether it would change anything in a run with these settings."""
        return on_gpu or not self.needs_cuda

    def set_environment(self, environment: MutableMapping[str, str]) -> None:
        """Called before the command starts."""

    def install(self, plan: ProbePlan) -> None:
        """Called inside each of the command's processes, once it has imported torch."""

    def edit(self, script: "Script") -> list["Change"]:
        """What it changes in the user's source. Raises NoEdit where it needs a change and none is sound."""
        return []

    def command(self, resume: list[str]) -> list[str] | None:
        """What the user would type in place of the resume command. None where that stays as it is."""
        return None
