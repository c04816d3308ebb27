"""Keeps a side file wherever a save's bytes go: into a buffer, under a temporary name, or to another folder."""

import collections
import contextlib
import io
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from . import side_files
from .other_files import OtherFiles
from .record import Record
from .timeline import Gap, Timeline

_RECENT_SAVES, _RECENT_OPENS = 8, 32


@dataclass(eq=False)
class Save:
    """All that the script saves from one gap."""

    gap: Gap
    record: Record | None = None
    is_complete: bool = False
    # Each side file's name, and the folders that have it.
    places: dict[str, set[str]] = field(default_factory=dict)


class _Thread(threading.local):
    is_ours = False
    # The save that the thread is writing, and its path.
    writing: tuple[Save, str] | None = None


class Saves:
    def __init__(self, timeline: Timeline, say: Callable[[str], None]) -> None:
        self.other_files, self._timeline = OtherFiles(timeline), timeline
        self.recent: collections.deque[Save] = collections.deque(maxlen=_RECENT_SAVES)
        self.lock = threading.RLock()
        self.folders: set[str] = set()
        # The files that have been opened for writing since a save went into a buffer.
        self._opened: collections.deque[str] = collections.deque(maxlen=_RECENT_OPENS)
        self._thread, self._say = _Thread(), say

    @property
    def has_loose_ends(self) -> bool:
        return bool(self._opened)

    @property
    def has_no_place(self) -> bool:
        return bool(self.recent) and not any(any(save.places.values()) for save in self.recent)

    def has_written(self, name: str | None) -> bool:
        return any(name in save.places for save in self.recent)

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        was_ours, self._thread.is_ours = self._thread.is_ours, True
        try:
            with self.lock:
                yield
        finally:
            self._thread.is_ours = was_ours

    @contextlib.contextmanager
    def writing(self, save: Save, destination: object) -> Iterator[None]:
        path = path_of(destination)
        self._thread.writing = (save, path) if path else None
        try:
            yield
        finally:
            self._thread.writing = None

    def written(self, save: Save, destination: Any) -> None:
        with self._own_work():
            if isinstance(destination, io.BytesIO):
                position = destination.tell()
                save.places.setdefault(side_files.name_for(destination), set())
                destination.seek(position)
            elif path := path_of(destination):
                getattr(destination, "flush", lambda: None)()
                if name := side_files.name_of(path):
                    self._place(save, name, os.path.dirname(path))

    def refresh(self, save: Save) -> None:
        with self._own_work():
            for name, folders in save.places.items():
                for folder in folders:
                    self._write_record(save, name, folder)

    def settle(self) -> None:
        """Finds the files into which the script has copied a buffer."""
        with self._own_work():
            for path in {self._opened.popleft() for _ in range(len(self._opened))}:
                self._follow(path, os.path.dirname(path))

    def tidy(self) -> None:
        with self._own_work():
            self.folders = set(filter(os.path.isdir, self.folders))
            # The newest may be on its way into the folder.
            coming = set(self.recent[-1].places) if self.recent else set()
            used = {folder for save in self.recent for folders in save.places.values() for folder in folders}
            for folder in self.folders & used:
                side_files.tidy(folder, coming)

    def _place(self, save: Save, name: str, folder: str) -> None:
        if folder not in save.places.setdefault(name, set()):
            save.places[name].add(folder)
            self._write_record(save, name, folder)

    def _write_record(self, save: Save, name: str, folder: str) -> None:
        assert save.record is not None
        record = replace(save.record, other_files=self.other_files.listed(save.gap, folder, name))
        self._write(folder, name, record.to_bytes())

    def _write(self, folder: str, name: str, raw: bytes) -> None:
        try:
            side_files.write(folder, name, raw)
            self.folders.add(folder)
        except FileNotFoundError:
            pass
        except OSError as error:
            self._say(f"a resume from {folder} will not be exact, because its side file failed: {error.strerror}.")

    # Python reports each of these just before it happens.

    def audited(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._thread.is_ours or isinstance(arguments[0], int):
            return
        if event == "open":
            self._opening(arguments[0], arguments[2])
            return
        if event != "os.rmdir" and not isinstance(arguments[1], int):
            self.other_files.written(_absolute(arguments[1]))
        if not (self.recent or self.folders):
            return
        source = _absolute(arguments[0])
        with self._own_work():
            if event == "os.rmdir":
                if os.path.realpath(source) in self.folders:
                    side_files.tidy(source, set())
            elif not isinstance(arguments[1], int):
                self._moved(event, os.path.realpath(source), _absolute(arguments[1]))

    def _opening(self, file: Any, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_RDWR):
            if self._timeline.is_warming_up:
                self.other_files.read(_absolute(file))
            return
        # What is appended to is a log.
        if not flags & os.O_APPEND:
            self.other_files.written(_absolute(file))
        if self.recent and not all(self.recent[-1].places.values()):
            self._opened.append(_absolute(file))

    def _moved(self, event: str, source: str, destination: str) -> None:
        folder = os.path.realpath(os.path.dirname(destination))
        destination = os.path.join(folder, os.path.basename(destination))
        if os.path.isdir(source):
            for folders in (self.folders, *(item for save in self.recent for item in save.places.values())):
                inside = [item for item in folders if f"{item}{os.sep}".startswith(source + os.sep)]
                folders.update(destination + item.removeprefix(source) for item in inside)
        elif event == "os.rename" and (writing := self._thread.writing) and writing[1] == destination:
            # The side file is there before its checkpoint is, so that no kill can part them.
            if name := side_files.name_of(source):
                self._place(writing[0], name, folder)
        else:
            self._follow(source, folder)

    def _follow(self, path: str, folder: str) -> None:
        """That file's bytes are in the folder, or soon will be."""
        if not os.path.isfile(path):
            return
        origin, size = os.path.dirname(path), os.path.getsize(path)
        is_leaving = origin in self.folders and origin != folder
        names = [name for save in self.recent for name in save.places] + (os.listdir(origin) if is_leaving else [])
        if size not in map(side_files.size_in, names) or not (name := side_files.name_of(path)):
            return
        if save := next((save for save in reversed(self.recent) if name in save.places), None):
            self._place(save, name, os.path.realpath(folder))
        elif raw := side_files.read(origin, name):
            self._write(folder, name, raw)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def path_of(file: object) -> str | None:
    name = local_name_of(file)
    return name and os.path.realpath(name)


def local_name_of(file: object) -> str | None:
    """Of a path or an open file, if it is a local one."""
    name = file if isinstance(file, str | bytes | os.PathLike) else getattr(file, "name", None)
    if not isinstance(name, str | bytes | os.PathLike) or "://" in os.fsdecode(name):
        return None
    return os.fsdecode(name)
