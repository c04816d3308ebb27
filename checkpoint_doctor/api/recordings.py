"""report and diff, which read recordings and run nothing."""

from ..core.recording import read_recording
from ..core.results import Diff, RunReport
from ..diagnose.run import diagnose_run, well_formed
from ..diagnose.two_runs import diagnose_pair
from ..formats.reader import PathLike, local_path


def report(path: PathLike) -> RunReport:
    recording = read_recording(local_path(path))
    with well_formed(recording):
        return diagnose_run(recording)


def diff(a: PathLike, b: PathLike) -> Diff:
    recordings = read_recording(local_path(a)), read_recording(local_path(b))
    with well_formed(*recordings):
        return diagnose_pair(*recordings)
