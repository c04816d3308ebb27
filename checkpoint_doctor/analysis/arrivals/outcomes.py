"""What became of one piece of state, and how that is put to the user."""

import dataclasses
from dataclasses import dataclass

from ...base.findings import Finding, Severity
from ...base.results import Lost
from ...base.text import listing
from ...recording.events import Place
from ...recording.places import short_path
from ...recording.resume_events import FileState
from ..state_diff import causes
from ..state_diff.frameworks import Framework, framework_of
from .saved import Part

# The fates of a part. Of one that is `not-found`, no live object has the values, and none was seen to lack them.
REACHED, CHANGED, OVERWRITTEN, IGNORED = "reached", "changed", "overwritten", "ignored"
NOT_FOUND, NOT_COMPARED = "not-found", "not-compared"
# From the best to the worst.
FATES = (NOT_FOUND, NOT_COMPARED, REACHED, CHANGED, IGNORED, OVERWRITTEN)
_OF_A_TRAINER = ("optimizer-state", "scheduler", "scaler")
_NOUNS = {
    "weights": "state",
    "buffers": "state",
    "optimizer-state": "optimizer state",
    "scheduler": "schedule",
    "scaler": "loss scale",
}


@dataclass
class Outcome:
    # The live object, as the user would type it.
    name: str
    # One of the kinds of `lost`.
    kind: str
    part: Part | None
    fate: str
    message: str = ""
    fix: str = ""
    location: str | None = None
    # Of a change that a sound resume may make too: it seldom does.
    is_suspect: bool = False
    # With one, the state is lost.
    cause: str = ""
    # The two values, for a reader.
    saved: str | None = None
    resumed: str | None = None

    def lost_by(self, cause: str, saved: str | None = "saved", resumed: str | None = "differs") -> "Outcome":
        return dataclasses.replace(self, cause=cause, saved=saved, resumed=resumed)

    def as_lost(self) -> Lost:
        return Lost(self.name, self.kind, self.location, self.saved or "", self.resumed or "", self.cause)

    def finding(self, severity: Severity = "error") -> Finding:
        """`severity` is that of lost state."""
        severity = severity if self.cause else "warning"
        return Finding("state-lost", severity, self.message, self.fix, None, self.location, self.name)


def file_name(file: FileState) -> str:
    return short_path(file.path) if file.path else f"the stream that is read at {file.location}"


def part_name(part: Part) -> str:
    return f"`{part.key}` in {file_name(part.file)}" if part.key else file_name(part.file)


def _framework(files: list[FileState]) -> Framework | None:
    paths = [path for file in files for path in (file.path or "", *file.files_beside)]
    # The Trainer's folder may be read by another package, as by peft.
    return next(
        filter(None, (framework_of(via, paths) for via in [*(file.via for file in files), "transformers"])), None
    )


def _load_fix(name: str, kind: str, part: Part) -> str:
    if kind in _OF_A_TRAINER and (framework := _framework([part.file])):
        return f"Resume with {framework.resume}, which restores all that {framework.name} saved."
    if part.file.kind == "dcp.load":
        return (
            "dcp.load fills only what its state dict already has. Take that from get_state_dict(), and give it back "
            "with set_state_dict()."
        )
    if part.file.kind == "safe_resume":
        return f"Give `{name}` to safe_resume too."
    if kind == "attribute":
        return f"Set `{name}` from it when resuming."
    return f"Load it into `{name}`, after that is built and before the first step."


def never_loaded(
    name: str, kind: str, part: Part, detail: str = "", saved: str = "saved", resumed: str = "as new"
) -> Outcome:
    message = f"The saved {_NOUNS.get(kind, 'value')}, {part_name(part)}, never reaches `{name}`. {detail}".strip()
    outcome = Outcome(name, kind, part, IGNORED, message, _load_fix(name, kind, part), part.file.location)
    return outcome.lost_by(causes.NEVER_LOADED, saved, resumed)


def never_saved(name: str, kind: str, files: list[FileState], detail: str = "", resumed: str = "as new") -> Outcome:
    read = listing(dict.fromkeys(map(file_name, files)))
    message = (
        f"Training changes `{name}`, but its {_NOUNS.get(kind, 'value')} is not in {read}, and begins anew. {detail}"
    )
    fix = f"Save `{name}` with the checkpoint, and restore it when resuming."
    if kind != "optimizer-state" and (framework := _framework(files)):
        fix += f" {framework.keep}"
    location = files[-1].location if files else None
    outcome = Outcome(name, kind, None, IGNORED, message.strip(), fix, location)
    return outcome.lost_by(causes.NEVER_SAVED, "missing", resumed)


def overwritten(name: str, kind: str, part: Part, loaded: Place, changed: Place, detail: str = "") -> Outcome:
    """`changed` has no location where the line was not seen."""
    load = f"{part_name(part)} is loaded at {loaded.location}, but `{name}` does not have it at the first step."
    if changed.location:
        seen = f"It was lost at {changed.location}: `{changed.source}`."
        fix = f"Move {changed.location} before the load, or skip it when resuming."
    else:
        seen = "It was changed afterwards, or loaded into another object, at a line that was not seen."
        fix = f"Load into the `{name}` that trains, after everything that builds or sets it."
    message, location = f"{load} {seen} {detail}".strip(), changed.location or loaded.location
    return Outcome(name, kind, part, OVERWRITTEN, message, fix, location).lost_by(causes.OVERWRITTEN)


def changed(name: str, kind: str, part: Part, how: str, place: Place, is_suspect: bool = False) -> Outcome:
    """For what a sound resume may do as well."""
    where = f" That happens at {place.location}: `{place.source}`." if place.location else ""
    message = f"{how}{where}"
    fix = "If the run that saved did the same before this step, all is well."
    return Outcome(name, kind, part, CHANGED, message, fix, place.location, is_suspect)
