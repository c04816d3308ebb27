"""What check-resume returns. Each field is a key of its JSON document."""

from dataclasses import dataclass, field

from .results import TrialsResult


@dataclass
class Lost:
    """One piece of state that the resumed run does not have as the fresh run had it."""

    # The path that the user would type, such as `ema.count`.
    name: str
    kind: str
    location: str | None
    # The two values, for a reader.
    saved: str
    resumed: str
    cause: str = ""
    ranks: list[int] = field(default_factory=list)


@dataclass(kw_only=True)
class ResumeCheck(TrialsResult):
    command = "check-resume"
    # None where it cannot be told.
    exact: bool | None = None
    saved_at_step: int | None = None
    # Counted from 1, in the fresh run's steps.
    first_divergent_step: int | None = None
    lost: list[Lost] = field(default_factory=list)
    steps_compared: int = 0
    saved_files: list[str] = field(default_factory=list)
    # The names of the objects whose state was compared.
    compared: list[str] = field(default_factory=list)
