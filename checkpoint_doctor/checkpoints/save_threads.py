"""Waiting for this process's save in the background, before its checkpoint is looked for or read."""

import threading

THREAD_NAME = "checkpoint-doctor"


def wait_for_pending_save() -> None:
    """A failure stays with the save, which reports it."""
    if threading.current_thread().name == THREAD_NAME:
        return
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME and thread.is_alive():
            thread.join()
