"""Keeps a command's nodes in step: they start each run together, stop it together, and all get the same result of it.

No node tells another what to run. Each decides from the same recordings, and checks that the others decided alike.
"""

import contextlib
import dataclasses
import json
import os
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence

import psutil

from ... import __version__
from ...base.errors import CheckpointError, RunError, UsageError
from ...base.results import TrialsResult
from ...base.secrets import hide_in_log
from ...base.text import clip, listing
from ...base.warn import say
from ...recording.events import Setup
from ...recording.node_events import ANOTHER_NODE_FAILED, Node
from ...recording.reader import Recording, is_recording, joined, read_recording, repeated_ranks
from ..children import Variables, environment_with, process_tree
from ..recorded import Run, append_event
from .jobs import COUNT_VARIABLE, Job, job_of, job_of_worker
from .keys import users_key
from .link import LEFT, Link
from .meeting import Meeting

# How long to wait for the others to start: for trials, for a real run, and once their launchers are known to be up.
_MEET_SECONDS, _REAL_RUN_SECONDS, _LATE_SECONDS = 600.0, 10.0, 30.0
# The first node to end is not always the one at fault, so the others get time to end with errors of their own.
_GRACE_SECONDS = 10.0
_SCAN_SECONDS = 0.5
_READY, _WORKING = "ready", "working"
_NOT_SHARED = (
    ". Other nodes did not fail so. They may have it on disks of their own, or have made it in this trial, where no "
    "node sees another's writes."
)
_REPORT_THEM = "Keep each node's recording with --output, and give them all to `ckpt-doctor report`."


class _AnotherLeftError(RunError):
    pass


class Nodes:
    """Wrap all of a command's runs in it, and give it to their launchers. On a single node it does nothing."""

    def __init__(
        self,
        command: list[str] | None = None,
        env: Variables | None = None,
        *,
        is_real_run: bool = False,
        refusal: str | None = None,
    ) -> None:
        """A real run goes on alone where a trial would raise. `refusal` says why a command needs a single node."""
        self._environment, self._is_real_run, self._refusal = environment_with(env), is_real_run, refusal
        self._job = job_of(command, env) if command else None
        self._may_find_job = bool(command) and (self._job is not None or COUNT_VARIABLE not in self._environment)
        self._link: Link | None = None
        self._hosts: dict[int, str] = {}
        self._token = ""
        self._why_alone = ""
        self._commands: list[list[str]] = []
        self._choice: dict[str, object] = {}
        self._rounds = 0
        self._state = _WORKING
        self._scanned_at = self._failure_heard_at = 0.0

    def __enter__(self) -> "Nodes":
        if self._job:
            self._meet(self._job, _MEET_SECONDS)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self.all_or_none():
            if error is None and self._link:
                with self._or_alone():
                    self._agree({"next": "the report"})
        self._leave(error)

    @property
    def is_first(self) -> bool:
        return not (self._link and self._link.node)

    def sign(self, result: TrialsResult) -> None:
        if self._link:
            result.nodes, result.node = self._link.nodes, self._link.node
            every = "both" if result.nodes == 2 else f"all {result.nodes}"
            result.notes.append(f"This covers {every} nodes: {listing(map(self._name, self._hosts), 4)}.")
        elif self._why_alone:
            result.notes.append(f"This covers only the ranks that were started here. {self._why_alone}")

    def own_path(self, path: str | None) -> str | None:
        """A file that no other node writes, although they may have been given the same path on a shared disk."""
        number = self._job.node if self._job else 0
        is_taken = number != 0 and str(number) not in os.path.basename(path or "")
        if link := self._link:
            with self._or_alone():
                paths = list(self._exchange(os.path.realpath(path) if path else "").values())
                number, is_taken = link.node, paths.index(paths[link.node]) != link.node
        if not (path and is_taken):
            return path
        stem, suffix = os.path.splitext(path)
        path = f"{stem}.node{f'-{socket.gethostname()}' if number is None else number}{suffix}"
        if os.path.lexists(path) and not is_recording(path):
            raise UsageError(f"This node's recording would overwrite {path}. Choose another --output, or delete it.")
        say(f"this node's recording is {path}.")
        return path

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """The others would wait for ever for a node that raised in the middle of a run."""
        try:
            yield
        except BaseException as error:
            if self._link:
                self._link.close(self._reason(error))
            raise

    def begin_run(self, command: list[str], settings: Mapping[str, object]) -> None:
        """Raises unless every node is about to make this run. Their commands differ, so only its turn is compared."""
        self._commands += [] if command in self._commands else [command]
        self._choice = {"next": "a run", "command number": self._commands.index(command) + 1, **settings}
        self._state, self._failure_heard_at = _WORKING, 0.0
        if self._link:
            with self._or_alone():
                self._agree(self._choice)

    def are_ready(self, is_ready: bool) -> bool:
        """Whether every node may be stopped now, given whether this one may. One that has ended may."""
        if not (link := self._link):
            return is_ready
        if (state := _READY if is_ready else _WORKING) != self._state:
            self._state = state
            link.say(self._topic("state"), state)
        return list(link.heard(self._topic("state")).values()).count(_READY) == link.nodes

    def why_stop(self, command_pid: int, has_trained: bool) -> str | None:
        """Call it many times a second while the command runs."""
        if self._may_find_job and not self._link:
            self._find_job(command_pid, is_last_try=has_trained)
        if link := self._link:
            with self._or_alone():
                failures = link.heard(self._topic("failure"))
                if failures and not self._failure_heard_at:
                    self._failure_heard_at = time.monotonic()
                    if self._is_real_run:
                        say(f"the command failed on {self._name(min(failures))}: {failures[min(failures)]}")
                self._raise_if_one_left(set(range(link.nodes)))
        if not self._failure_heard_at or time.monotonic() - self._failure_heard_at < _GRACE_SECONDS:
            return None
        # A real run is only ever stopped where it has nothing to lose, and could only wait.
        is_stuck = self._job is not None and self._job.needs_all and not has_trained
        return ANOTHER_NODE_FAILED if is_stuck or not self._is_real_run else None

    def end_run(self, run: Run, cause: str, scratch: str, working_folder: str) -> Run:
        """The run of the whole job. `cause` is the exception that ended this node's command."""
        if not (link := self._link) or not self._job:
            return run
        host = self._hosts[link.node]
        machine = host if self._job.shares_hosts else str(link.node)
        token = f"{self._token}/{self._rounds}"
        node = Node(number=link.node, count=link.nodes, job=token, host=host, machine=machine, cause=cause)
        append_event(run.recording.path, node)
        is_agreed_stop = run.ending.status is None and self.are_ready(self._state == _READY)
        self.are_ready(True)
        if failure := None if is_agreed_stop else run.failure:
            link.say(self._topic("failure"), cause or failure)
        with open(run.recording.path, encoding="utf-8", errors="replace") as file:
            own = json.dumps([file.read(), run.log_tail, working_folder])
        with self._or_alone():
            # The rest of a real job may go on for days without this node.
            texts = self._exchange(own, 3 * _GRACE_SECONDS if self._is_real_run and failure else None)
            parts, logs = zip(*(_unpacked(text, scratch, working_folder) for text in texts.values()), strict=True)
            if self._are_one_job(parts):
                whole = dataclasses.replace(joined(parts), path=run.recording.path)
                assert whole.ending and whole.node
                lacking = {"FileNotFoundError" in part.node.cause for part in parts if part.node}
                remark = _NOT_SHARED if len(lacking) > 1 and not self._is_real_run else ""
                return Run(whole, whole.ending, logs[whole.node.number], remark=remark)
            self._why_alone = "The other tasks train by themselves, and each has its own report."
            self._leave(None)
        return run

    def _are_one_job(self, recordings: Sequence[Recording]) -> bool:
        """srun also starts the tasks of a sweep."""
        sizes = {setup.world_size for part in recordings for process in part.processes for setup in process.all(Setup)}
        return not repeated_ranks(recordings) and not (self._job and self._job.shares_hosts and sizes == {1})

    def _meet(self, job: Job, seconds: float) -> None:
        if self._refusal:
            raise UsageError(
                f"This command is one of a job's {job.nodes} nodes. {self._refusal} If it is no part of such a job, "
                f"set {COUNT_VARIABLE}=1."
            )
        with self._or_alone(), self.all_or_none():
            key = users_key(self._environment)
            tell = (lambda _: None) if self._is_real_run else say
            self._link = Meeting(job, key, _REAL_RUN_SECONDS if self._is_real_run else seconds, tell).hold()
            self._job, self._rounds = job, 0
            names = [text.split() for text in self._exchange(f"{socket.gethostname()} {secrets.token_hex(8)}").values()]
            self._hosts, self._token = dict(enumerate(name[0] for name in names)), names[0][-1]
            self._may_find_job = False

    def _find_job(self, command_pid: int, is_last_try: bool) -> None:
        """A launcher starts its workers once every node's is up. So this also finds those that started late."""
        if time.monotonic() - self._scanned_at < _SCAN_SECONDS and not is_last_try:
            return
        self._scanned_at, found = time.monotonic(), None
        for process in process_tree(command_pid):
            with contextlib.suppress(psutil.Error, OSError):
                found = found or job_of_worker(process.environ())
        self._may_find_job = not (found or is_last_try)
        if not self._may_find_job and (job := self._job or found) and job.nodes > 1:
            self._meet(job, _LATE_SECONDS)
            if self._link:
                with self._or_alone():
                    self._agree(self._choice)

    def _agree(self, choice: Mapping[str, object]) -> None:
        own = json.dumps({"checkpoint-doctor's version": __version__, **choice}, sort_keys=True)
        first, *others = (json.loads(text) for text in self._exchange(own).values())
        for number, other in enumerate(others, 1):
            if names := [name for name in {**first, **other} if first.get(name) != other.get(name)]:
                name = "next" if "next" in names else names[0]
                values = [clip(str(each.get(name)), 100) for each in (first, other)]
                raise RunError(
                    f"The nodes disagree on what to do: `{name}` is {values[0]} on {self._name(0)}, and {values[1]} on "
                    f"{self._name(number)}. Give each the same options, source files and environment."
                )

    def _exchange(self, text: str, seconds: float | None = None) -> dict[int, str]:
        """What each node says in this round."""
        link, topic, began = self._link, self._topic("says"), time.monotonic()
        assert link is not None
        link.say(topic, text)

        def have_all_spoken() -> bool:
            awaited = set(range(link.nodes)) - set(link.heard(topic))
            self._raise_if_one_left(awaited)
            if awaited and seconds and time.monotonic() - began > seconds:
                raise RunError(f"The command failed here, and was still running on {self._name(min(awaited))}.")
            return not awaited

        link.wait_until(have_all_spoken)
        self._rounds += 1
        return dict(sorted(link.take(topic).items()))

    def _raise_if_one_left(self, awaited: set[int]) -> None:
        """Once the first or this one has left, nothing more can be heard from any."""
        assert self._link is not None
        left = self._link.heard(LEFT)
        if awaited and left.keys() & {0, self._link.node, *awaited}:
            # The earliest is the cause, and the others left because of it.
            number, reason = next(iter(left.items()))
            raise _AnotherLeftError(reason or f"ckpt-doctor was killed on {self._name(number)}, or cannot be reached.")

    def _reason(self, error: BaseException | None) -> str:
        """For the other nodes."""
        if isinstance(error, _AnotherLeftError):
            return str(error)
        where = self._name(self._link.node if self._link else 0)
        if isinstance(error, Exception):
            return hide_in_log(f"On {where}: {error if isinstance(error, CheckpointError) else repr(error)}")
        return f"ckpt-doctor {'was interrupted' if error else 'has finished'} on {where}."

    @contextlib.contextmanager
    def _or_alone(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            if not self._is_real_run:
                raise
            self._why_alone = f"{error} {_REPORT_THEM}"
            self._leave(error)

    def _leave(self, error: BaseException | None) -> None:
        if self._link:
            self._link.close(self._reason(error))
        self._link = None

    def _topic(self, name: str) -> str:
        return f"{self._rounds} {name}"

    def _name(self, number: int) -> str:
        return f"node {number}" + (f" ({self._hosts[number]})" if self._hosts else "")


def _unpacked(text: str, scratch: str, working_folder: str) -> tuple[Recording, str]:
    """A node's recording and log. Paths in its working folder become those in ours, where our copies are."""
    events, log, folder = json.loads(text)
    theirs, ours = (json.dumps(os.path.join(path, ""))[:-1] for path in (folder, working_folder))
    with tempfile.TemporaryDirectory(dir=scratch) as place:
        with open(path := os.path.join(place, "node.jsonl"), "w", encoding="utf-8") as file:
            file.write(events.replace(theirs, ours))
        return read_recording(path), log
