"""--ignore: the differences that the user knows of, and accepts."""

from collections.abc import Iterable

from ...base.results import ResumeCheck
from ...base.text import quoted


class Ignored:
    def __init__(self, names: str | Iterable[str]) -> None:
        self.names = [names] if isinstance(names, str) else list(names)
        # The differences that they have covered, each with the name that did.
        self.met: dict[str, str] = {}

    def covers(self, name: str | None) -> bool:
        """A name covers all that is inside it."""
        for given in self.names if name else ():
            if name is not None and f"{name}.".startswith((f"{given}.", f"{given}[")):
                self.met[name] = given
                return True
        return False

    def leave_out(self, result: ResumeCheck) -> bool:
        """Whether the result had lost state that is accepted."""
        lost, result.lost = result.lost, [item for item in result.lost if not self.covers(item.name)]
        result.findings = [item for item in result.findings if not self.covers(item.holder)]
        return len(lost) > len(result.lost)

    @property
    def accepted(self) -> str:
        return quoted(self.met, 8)

    def notes(self) -> list[str]:
        notes = [f"--ignore accepts the difference in {self.accepted}."] if self.met else []
        if idle := [name for name in self.names if name not in self.met.values()]:
            notes.append(f"No difference was found in {quoted(idle, 8)}, so --ignore changed nothing there.")
        return notes
