"""How a run failed, for both forms of the check."""

import re

from ...base.errors import RunError
from ...base.findings import Finding, finding
from ...launch.recorded import Run
from ...recording.events import Fault
from ...recording.node_events import LOST_ITS_PEER
from ...recording.state_events import Raised

SEE_THE_ERROR = "Run the resume command by itself to see the whole error."
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


def failure_of(run: Run) -> str | None:
    return None if run.reached_steps else run.failure


def raise_if_the_probe_failed(run: Run) -> None:
    if fault := run.recording.last(Fault):
        raise RunError(f"The probe failed inside your command, so nothing can be said of the resume: {fault.message}")


def first_error(run: Run) -> Raised | None:
    """The other ranks raise too, once they have lost the one that failed."""
    return next((event for event in run.recording.all(Raised) if not LOST_ITS_PEER.search(event.message)), None)


def failure_finding(run: Run, fix: str) -> Finding:
    raised = first_error(run)
    # Among several nodes, the launcher's account says which one failed.
    how = f"raised {raised.message}" if raised and not run.recording.node else f"failed: {run.failure}"
    location = raised.location if raised else None
    return finding("state-lost", _COLOURS.sub("", f"The resumed run {how}"), fix, None, location)
