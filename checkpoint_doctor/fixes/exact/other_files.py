"""A checkpoint may be several files. A kill between two of them leaves the files of two steps, each of them whole.

So a side file lists the other files that were written with its own, and a resume compares those that the script reads.
"""

import collections
import os

from . import side_files
from .record import OtherFile
from .timeline import Gap, Timeline

_RECENT_WRITES, _RECENT_READS = 64, 4096
# These come in hundreds, and would crowd the rest out.
_NO_STATE = (".py", ".pyc", ".png", ".jpg", ".jpeg", ".gif", ".mp4", ".wav")


class OtherFiles:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        # Each path, with the number of the gap in which it was last written.
        self._written: dict[str, int] = {}
        self._read: collections.deque[str] = collections.deque(maxlen=_RECENT_READS)
        self._of_last_save: set[str] = set()
        # What the side file of the resume lists, and the script has not read yet.
        self._expected: dict[str, OtherFile] = {}
        # What shows that the resume has read a file of another save.
        self.mismatch: str | None = None

    def written(self, path: str) -> None:
        if not path.endswith(_NO_STATE):
            self._written.pop(path, None)
            self._written[path] = self._timeline.gap.number
            for oldest in list(self._written)[:-_RECENT_WRITES]:
                self._written.pop(oldest, None)

    def listed(self, gap: Gap, folder: str, own_name: str) -> dict[str, OtherFile]:
        """For the side file of this gap's save, by their paths from its folder."""
        new = {os.path.realpath(path) for path, number in list(self._written.items()) if number >= gap.number}
        if gap.step:
            self._of_last_save = new
        # Until the next step, a file that the last save wrote may be one that this save has not reached.
        near = (path for path in new | self._of_last_save if path.startswith(os.path.dirname(folder)))
        return {
            os.path.relpath(path, folder): OtherFile(contents, path in new)
            for path in sorted(near)
            if (contents := side_files.name_of(path)) and contents != own_name
        }

    def resumed(self, checkpoint: str, listed: dict[str, OtherFile]) -> None:
        folder = os.path.dirname(checkpoint)
        self._expected = {os.path.normpath(os.path.join(folder, path)): file for path, file in listed.items()}
        # The side file may have been written while the earlier checkpoint still had this name.
        self._expected.pop(checkpoint, None)
        self._of_last_save, self.mismatch = set(self._expected), None
        for path in set(self._read):
            self.read(path)

    def read(self, path: str) -> None:
        """A file that this process has written itself, such as its settings, is of no save."""
        if path.endswith(_NO_STATE) or path in self._written:
            return
        self._read.append(path)
        if self._expected and (file := self._expected.pop(os.path.realpath(path), None)):
            contents = side_files.name_of(path)
            if contents and (contents == file.contents) != file.is_of_this_save:
                state = "has changed since this save" if file.is_of_this_save else "is as an earlier save left it"
                self.mismatch = f"{os.path.basename(path)}, which the script reads too, {state}"
