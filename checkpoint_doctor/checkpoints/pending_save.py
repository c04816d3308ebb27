"""The one save that may be under way in the background, and seeing to it that its failure is never missed."""

import atexit

# Its hook at exit turns off thread pools, which storage drivers use. Imported first, it runs after the hook here.
import concurrent.futures.thread  # noqa: F401
import gc
import io
import multiprocessing
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress

from ..base.errors import CheckpointError
from ..base.warn import warn
from .storage.paths import is_same_place
from .threads import THREAD_NAME

_FAILED = "The last save in the background failed:"


class _Write(Future[None]):
    """Knows whether the caller has been told how it ended."""

    was_asked = False
    # A Checkpointer looks after its own, so their failure is not raised by other saves.
    has_owner = False
    # Its path or URL. None for an open file.
    path: str | None = None

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_asked = True
        return error


class _State:
    def __init__(self) -> None:
        self.turn = threading.RLock()
        self.saves_under_way = 0
        self.write: _Write | None = None
        self.owned: list[_Write] = []


_state = _State()


_waits_at_exit = False


def _forget_the_parents_save() -> None:
    global _state
    _state = _State()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_save)


@contextmanager
def turn_to_save() -> Iterator[bool]:
    """Other threads wait their turn. Yields whether this call interrupted another, as a signal handler can."""
    state = _state
    with state.turn:
        state.saves_under_way += 1
        try:
            yield state.saves_under_way > 1
        finally:
            state.saves_under_way -= 1


def own_turn() -> "threading.RLock":
    """While it is held, no other thread saves."""
    return _state.turn


def take_failure() -> CheckpointError | None:
    """Wait for the pending save, if there is one. If it failed, returns the error to raise, to one caller only."""
    if (write := _state.write) is None:
        return None
    wait([write])
    if _state.write is write:
        _state.write = None
    return None if write.has_owner else failure_of(write)


def wait_for_pending_save() -> None:
    """Before a checkpoint is looked for or read. A failure stays with the save."""
    if _state.write is not None and threading.current_thread().name != THREAD_NAME:
        wait([_state.write])


def report_failed_save(about_to_read: str | None = None) -> None:
    """What the last save would have replaced is refused until the caller knows of the failure. Others only warn."""
    write = _state.write
    if write is None or not write.done() or (error := Future.exception(write)) is None:
        return
    is_stale = about_to_read is not None and write.path is not None and is_same_place(about_to_read, write.path)
    if is_stale and not write.was_asked:
        write.was_asked = True
        raise CheckpointError(
            f"{_FAILED} {error} Nothing was changed. To resume from that earlier checkpoint, make this call again."
        ) from error
    if is_stale or not write.was_asked:
        warn(f"{_FAILED} {error}")


def failure_of(write: Future[None]) -> CheckpointError | None:
    """It waits for the write."""
    if (error := write.exception()) is None:
        return None
    failure = CheckpointError(f"{_FAILED} {error}")
    failure.__cause__ = error
    return failure


def is_exiting() -> bool:
    """A thread that is started from an exit handler would not be waited for."""
    return not threading.main_thread().is_alive()


def finished() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


def start(write: Callable[[], None], path: str | None, has_owner: bool) -> Future[None]:
    global _waits_at_exit
    future = _Write()
    future.path, future.has_owner = path, has_owner
    # It cannot be cancelled: the other ranks count on it.
    future.set_running_or_notify_cancel()

    # A thread that set to work at once would hold the GIL, and keep the caller in Thread.start().
    may_begin = threading.Event()

    def run() -> None:
        may_begin.wait()
        try:
            write()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    if not _waits_at_exit:
        # Unlike atexit's hooks, this runs while threads still work, and also in a child of multiprocessing.
        threading._register_atexit(_wait_at_exit)  # type: ignore[attr-defined]
        _waits_at_exit = True
    thread = threading.Thread(target=run, name=THREAD_NAME, daemon=False)
    try:
        thread.start()
    finally:
        # Ctrl-C may come while start() waits for a thread that does run.
        if thread in threading.enumerate():
            _state.write = future
            _state.owned = [item for item in (*_state.owned, future) if item.has_owner and not item.was_asked]
        may_begin.set()
    return future


def _wait_at_exit() -> None:
    was_handled = _state.write is not None and _state.write.was_asked
    last = take_failure()
    missed = [failure for write in _state.owned if not write.was_asked and (failure := failure_of(write))]
    for failure in filter(None, [*missed, last]):
        traceback.print_exception(failure)
    if not missed and (last is None or was_handled):
        return
    if multiprocessing.parent_process() is None:
        atexit.register(_run_exit_handlers_and_fail)
    else:
        _exit_with_failure()


def _run_exit_handlers_and_fail() -> None:
    atexit.unregister(_run_exit_handlers_and_fail)
    atexit._run_exitfuncs()
    _exit_with_failure()


def _exit_with_failure() -> None:
    """Python has chosen its exit status by now, and ignores an error in a hook. Only os._exit can change it."""
    # It flushes no file. Those that gc.freeze() has hidden must be found too.
    gc.unfreeze()
    for item in gc.get_objects():
        if issubclass(type(item), io.IOBase):
            with suppress(Exception):
                item.flush()
    os._exit(1)
