"""Every error that the package raises on purpose."""

from typing import Literal

DamageCode = Literal["truncated", "checksum-mismatch", "invalid-json"]


class CheckpointError(Exception):
    """The base of all our errors. The message names the cause and the next step."""


class UsageError(CheckpointError):
    """An argument that cannot be used as given."""


class UnguardedError(UsageError):
    """A trial could change the user's files, and they have not agreed to that."""


class UnreadableError(CheckpointError):
    """An input that is no checkpoint, or one past the reader's limits."""


class TooNewError(UnreadableError):
    """An input in a format that only a later release reads. Nothing is wrong with it."""


class DamagedError(CheckpointError):
    """A checkpoint whose bytes are not the ones that were written."""

    code: DamageCode = "checksum-mismatch"


class TruncatedError(DamagedError):
    """A checkpoint that ends too early."""

    code = "truncated"


class InvalidJsonError(DamagedError):
    """A JSON file of a checkpoint that does not parse, as after a slip in an editor."""

    code = "invalid-json"


class MismatchError(CheckpointError):
    """A checkpoint that does not fit the objects it should be restored into."""


class AmbiguousError(MismatchError):
    """Several entries could restore one object. strict=False is no excuse: a guess could restore the wrong weights."""


class RunError(CheckpointError):
    """A child process that gave nothing to measure."""


class ReplacedSettingWarning(UserWarning):
    """A saved setting, such as the learning rate, replaced the one that the script gave."""


def is_failed_read(error: BaseException | None) -> bool:
    """Whether the system refused or failed a read on the way to this error, which says nothing about the bytes."""
    while error is not None:
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            return True
        error = error.__context__
    return False


class StorageError(CheckpointError):
    """Remote storage failed or refused. It says nothing about the checkpoint, so nothing may pass over it."""


def changed_while_read(path: str) -> DamagedError:
    return DamagedError(f"{path} changed while it was being read. Wait until its writer is done")
