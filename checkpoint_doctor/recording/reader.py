"""Reads a recording, and checks it once, so that the code which uses it can trust every event."""

import itertools
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, cast

import msgspec

from ..base.errors import TooNewError, UnreadableError
from ..base.results import REACHED_STEPS
from .events import EVENT_TYPES, Census, Ending, Event, Header, ProcessStart, Setup, Split, Step
from .node_events import ANOTHER_NODE_FAILED, LOST_ITS_PEER, Node
from .writer import RECORDING_VERSION

AnEvent = TypeVar("AnEvent", bound=Event)
# A file whose first line is longer is no recording. Later lines grow with the model, and have no limit.
_LONGEST_HEADER = 16 * 2**20
_OPENING = b'{"event":"recording"'


@dataclass
class Process:
    events: dict[type[Event], list[Event]] = field(default_factory=dict)
    # In a job of several nodes, processes with the same one share their host's memory.
    machine: str = ""

    def add(self, event: Event) -> None:
        self.events.setdefault(type(event), []).append(event)

    def all(self, kind: type[AnEvent]) -> list[AnEvent]:
        return cast(list[AnEvent], self.events.get(kind, []))

    def last(self, kind: type[AnEvent]) -> AnEvent | None:
        events = self.all(kind)
        return events[-1] if events else None

    @property
    def rank(self) -> int:
        known = self.last(Setup) or self.last(ProcessStart)
        return known.rank if known else 0

    @property
    def setup(self) -> Setup:
        """Only for a process that took a step. The reader checks that such a process has one."""
        return self.all(Setup)[-1]


@dataclass
class Recording:
    path: str
    header: Header
    processes: list[Process]
    # None where the launcher was killed too.
    ending: Ending | None
    # In a job of several nodes, the one whose ending that is.
    node: Node | None = None

    def all(self, kind: type[AnEvent]) -> list[AnEvent]:
        return [event for process in self.processes for event in process.all(kind)]

    def last(self, kind: type[AnEvent]) -> AnEvent | None:
        """From the last process that has one."""
        return next((process.last(kind) for process in reversed(self.processes) if process.all(kind)), None)


def read_recording(path: str) -> Recording:
    try:
        return _assemble(path, _events(path))
    except OSError as error:
        raise UnreadableError(f"{path} cannot be read ({error.strerror}). Check the path.") from None


def is_recording(path: str) -> bool:
    """A pipe is not opened."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(len(_OPENING)) == _OPENING


def joined(recordings: Sequence[Recording]) -> Recording:
    """Those of one job's nodes, as one. It has the ending that explains the others."""
    processes = [
        Process(process.events, recording.node.machine if recording.node else recording.path)
        for recording in recordings
        for process in recording.processes
    ]
    telling = min(recordings, key=_how_little_it_explains)
    return Recording(recordings[0].path, recordings[0].header, processes, telling.ending, telling.node)


def _how_little_it_explains(recording: Recording) -> int:
    """A node that lost its peers only followed one that was killed, that failed or that we stopped."""
    if not (ending := recording.ending):
        return 0
    if ending.status:
        return 4 if recording.node and LOST_ITS_PEER.search(recording.node.cause) else 1
    return {REACHED_STEPS: 3, ANOTHER_NODE_FAILED: 5, None: 6}.get(ending.stopped_because, 2)


def repeated_ranks(recordings: Sequence[Recording]) -> list[int]:
    """Those that trained in more than one of the recordings, which are then not of one job."""
    trained = ({process.rank for process in each.processes if process.all(Setup)} for each in recordings)
    return sorted(rank for rank, count in Counter(itertools.chain(*trained)).items() if count > 1)


def _assemble(path: str, events: Iterator[tuple[int, Event]]) -> Recording:
    _, header = next(events, (0, None))
    if not isinstance(header, Header) or header.format_version < 1:
        raise UnreadableError(
            f"{path} is not a recording. For a checkpoint, use ckpt-doctor inspect. To make a recording: ckpt-doctor "
            "watch --output run.jsonl -- COMMAND"
        )
    processes: dict[int, Process] = {}
    ending = node = None
    for pid, event in events:
        if isinstance(event, Header):
            raise UnreadableError(f"{path} holds more than one recording. Keep each in a file of its own.")
        if isinstance(event, Ending):
            ending = event
        elif isinstance(event, Node):
            node = event
        else:
            processes.setdefault(pid, Process()).add(event)
    for process in processes.values():
        _check_order(path, process)
    return Recording(path, header, list(processes.values()), ending, node)


def _check_order(path: str, process: Process) -> None:
    sequences: list[list[Step] | list[Split] | list[Census]]
    sequences = [process.all(Step), process.all(Split), process.all(Census)]
    if any(sequences) and not process.all(Setup):
        raise UnreadableError(f"{path} has steps but no setup event before them. Copy the recording again.")
    for events in sequences:
        if any(before >= after for before, after in itertools.pairwise(event.step for event in events)):
            raise UnreadableError(f"{path} has steps that are repeated or out of order. Copy the recording again.")


def _events(path: str) -> Iterator[tuple[int, Event]]:
    """Each event with its process's id. Events of unknown kinds are left out."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        started = False
        for number in itertools.count(1):
            if not (line := file.readline(-1 if started else _LONGEST_HEADER)):
                return
            if not line.strip():
                continue
            match _parse(line):
                # Before its fields are checked, since a later version may have others.
                case {"event": Header.event_name, "format_version": int(version)} if version > RECORDING_VERSION:
                    raise TooNewError(
                        f"{path} is a recording in format version {version}, and this release reads up to "
                        f"{RECORDING_VERSION}. Upgrade checkpoint-doctor."
                    )
                case {"event": str(name), "pid": int(pid)} as fields:
                    started = True
                    if name in EVENT_TYPES:
                        yield pid, _checked(fields, EVENT_TYPES[name], f"Line {number} of {path}")
                case _ if not started or not line.endswith("\n"):
                    # A copy taken while the run was writing may stop inside its last line.
                    return
                case _:
                    raise UnreadableError(f"Line {number} of {path} is not a recorded event. Copy the recording again.")


def _parse(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _checked(fields: object, kind: type[Event], where: str) -> Event:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise UnreadableError(f"{where} has missing or wrong fields ({error}). Record the run again.") from None
