"""Points the resume command at what the fresh run saved, and tells that from the checkpoints of earlier runs."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator

from ...base.errors import RunError
from ...launch.recorded import Run
from ...recording.check_events import SavedAs, SaveInterval
from ...recording.guard_plan import is_within
from ...recording.saved_paths import common_folder, counterpart, numbers_in, real_path, shape_of, with_slashes
from ...recording.state_events import Save

PLACEHOLDER = "{checkpoint}"
# Such as `--resume_iters 10000`, in words that are joined by a zero byte.
_STEP_OPTION = re.compile(r"(resume|load|restore)[\w.-]*(step|iter)\w*[=\0 ](?P<step>\d+)(?![^\0 ])")


def has_placeholder(command: list[str]) -> bool:
    return any(PLACEHOLDER in word for word in command)


def named_paths(command: list[str], other: list[str]) -> list[str]:
    """What may be paths among the words of a command that the other does not have."""
    words = [] if has_placeholder(command) else _words_of(command)
    return [word for word in words if word not in _words_of(other)]


def _words_of(command: list[str]) -> list[str]:
    words = command
    if _is_for_a_shell(command):
        with contextlib.suppress(ValueError):
            words = shlex.split(command[-1])
    # A path may follow an equals sign, and have more of them.
    return list(dict.fromkeys(part.strip("'\"") for word in words for part in (word, word.partition("=")[2]) if part))


def _is_for_a_shell(command: list[str]) -> bool:
    return len(command) == 3 and command[1] == "-c" and command[0].endswith("sh")


def _files_of(fresh: Run) -> list[str]:
    return [file for save in fresh.recording.all(Save) for file in save.files]


def checkpoint_of(fresh: Run) -> str | None:
    parts = [item for process in fresh.recording.processes if (item := process.last(SavedAs))]
    paths = {item.path for item in parts if item.is_whole} or {item.path for item in parts}
    if len(paths) > 1:
        return common_folder(os.path.dirname(path) if path in _files_of(fresh) else path for path in paths)
    return paths.pop() if paths else None


def pointed_at_save(resume: list[str], fresh_command: list[str], fresh: Run) -> tuple[list[str], list[str]]:
    """The command to run, and a note if a path of the user's was replaced."""
    if has_placeholder(resume):
        if not (checkpoint := checkpoint_of(fresh)):
            raise RunError(f"It is not clear which of the saved files {PLACEHOLDER} stands for. Name it in its place.")
        return _replaced(resume, PLACEHOLDER, checkpoint), []
    found = counterpart(named_paths(resume, fresh_command), _files_of(fresh))
    if found is None:
        return _with_the_saved_step(resume, fresh)
    if found.named == found.saved:
        return resume, []
    note = f"The fresh run did not write {found.named}, so the resume command was given that run's save in its place."
    return _replaced(resume, found.named, found.saved), [note]


def _with_the_saved_step(resume: list[str], fresh: Run) -> tuple[list[str], list[str]]:
    """A command may name its checkpoint by a bare step, which a lowered interval no longer reaches."""
    is_lowered = any(item.lowered_to for item in fresh.recording.all(SaveInterval))
    names = (numbers_in(os.path.basename(path)) for path in [checkpoint_of(fresh) or "", *_files_of(fresh)])
    steps = next(filter(None, names), [])
    text = "\0".join(resume)
    options = list(_STEP_OPTION.finditer(text))
    if not is_lowered or len(steps) != 1 or len(options) != 1:
        return resume, []
    start, end = options[0].span("step")
    note = f"The resume command was given step {steps[0]:,}, which the fresh run saved, in place of {text[start:end]}."
    return f"{text[:start]}{steps[0]}{text[end:]}".split("\0"), [note]


def _replaced(command: list[str], old: str, new: str) -> list[str]:
    if not _is_for_a_shell(command):
        return [word.replace(old, new) for word in command]
    text = command[-1]
    for quote in "'\"":
        text = text.replace(f"{quote}{old}{quote}", quote + new.replace(quote, f"{quote}\\{quote}{quote}") + quote)
    return [*command[:-1], text.replace(old, shlex.quote(new))]


def later_checkpoints(fresh: Run, in_use: list[str]) -> list[str]:
    """Real ones that are named like the save, and would pass for newer. None has any of the paths `in_use`."""
    checkpoint, files = checkpoint_of(fresh), _files_of(fresh)
    if checkpoint is None or "://" in checkpoint:
        return []
    folder, name = os.path.split(checkpoint)
    # The number is in the name of the file, or of its folder.
    found = [path for path in _later_than(checkpoint) if path not in files]
    if not any(is_within(with_slashes(path), folder) for path in in_use):
        found += [path for path in _later_than(folder) if os.path.lexists(os.path.join(path, name))]
    return [path for path in found if not any(is_within(real_path(used), path) for used in in_use)]


def _later_than(path: str) -> Iterator[str]:
    """By its numbers, or as text."""
    return (other for other in named_alike(path) if numbers_in(other) > numbers_in(path) or other > path)


def named_alike(path: str) -> list[str]:
    """What really is in its folder under the same name, numbers aside."""
    folder, name = os.path.split(path)
    with contextlib.suppress(OSError):
        others = [other for other in os.listdir(folder) if shape_of(other) == shape_of(name)]
        return [with_slashes(os.path.join(folder, other)) for other in others]
    return []
