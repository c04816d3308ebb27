"""Collects what a script writes between two steps."""

import concurrent.futures
import contextlib
import importlib
import inspect
import itertools
import json
import math
import os
import sys
import threading
import time
import zipfile
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch

from ...base.frames import frames, variables_of
from ...fixes.exact import side_files
from ...recording.check_events import SavedAs
from ...recording.events import Place
from ...recording.places import here, is_users, place_at
from ...recording.saved_paths import common_folder, with_slashes
from ...recording.state_events import OPTIMIZER, OWNER_MARK, SCHEDULER, Holder
from .. import budgets
from ..guard import accesses
from ..objects.edges import attributes_of, items_of
from .values import Describer, is_numpy, is_tensor

_CLOCK_SECONDS = 0.01
_MOST_ARGUMENTS = 64
_LOGS = ("tfevents", ".wandb", ".png", ".jpg", ".db")
# The key by which a state dict is known.
_OWNERS = {"param_groups": OPTIMIZER, "last_epoch": SCHEDULER}
# How long work that began in the background may take to start writing, and then to finish.
_START_SECONDS, _FINISH_SECONDS, _POLL_SECONDS = 0.5, 600, 0.002

Background = threading.Thread | concurrent.futures.Future[Any]


@dataclass
class PendingSave:
    """What the script has written since its last pass began."""

    place: Place | None = None
    began: float = field(default_factory=time.time)
    # The state when the first file was written.
    holders: list[Holder] | None = None
    files: dict[str, None] = field(default_factory=dict)
    contents: dict[str, list[str]] = field(default_factory=dict)
    narrow: dict[str, str] = field(default_factory=dict)
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    nbytes: int = 0
    holds_optimizer: bool = False
    # Whether one call wrote both the weights and the optimizer.
    has_whole_file: bool = False
    # Noted with the first file, since the model may be gone when the script has ended.
    trained_shapes: list[tuple[int, ...]] = field(default_factory=list)
    background: list[Background] = field(default_factory=list)
    # By each other thread that has written, until when it counts as still at work.
    busy_until: dict[int, float] = field(default_factory=dict)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """A worker that serves a queue never ends. After its write it may still rename the file, or write another."""
        thread = threading.get_ident()
        if thread == threading.main_thread().ident:
            yield
            return
        self.busy_until[thread] = math.inf
        try:
            yield
        finally:
            self.busy_until[thread] = time.monotonic() + _START_SECONDS

    def add(self, saved: object, describer: Describer) -> None:
        pending: list[tuple[str, Any, int]] = [("", saved, 0)]
        seen: set[int] = set()
        entries: set[tuple[str, str]] = set()
        trained, has_optimizer, has_weights = set(self.trained_shapes), False, False
        while pending and len(self.contents) < budgets.SAVED_VALUES:
            key, value, depth = pending.pop()
            if isinstance(value, torch.storage.TypedStorage):
                # Plain pickle hands torch each tensor's storage.
                value = torch.empty(0, dtype=value.dtype, device=value._untyped_storage.device).set_(value)
            if described := describer.describe(value, ""):
                keys = self.contents.setdefault(described.digest, [])
                is_repeat = described.shape is not None and (described.digest, key) in entries
                entries.add((described.digest, key))
                if (is_repeat or key not in keys) and (described.shape is None or len(keys) < budgets.KEYS_OF_A_VALUE):
                    keys.append(key)
                if described.shape is not None:
                    self.shapes.add(tuple(value.shape))
                    has_weights |= OWNER_MARK not in key and tuple(value.shape) in trained
                    self.nbytes += value.nbytes if not is_tensor(value) else value.numel() * value.element_size()
                if is_tensor(value) and value.is_floating_point() and value.element_size() < 4:
                    self.narrow[described.digest] = described.dtype or ""
            elif id(value) not in seen and depth < budgets.SAVE_DEPTH and not isinstance(value, type):
                seen.add(id(value))
                children = _children(value)
                owner = next((_OWNERS[name] for name, _ in children if name in _OWNERS), key.rpartition(OWNER_MARK)[0])
                has_optimizer |= owner == OPTIMIZER
                prefix = owner and owner + OWNER_MARK
                pending += [(prefix + name if name else key, item, depth + 1) for name, item in children]
        self.holds_optimizer |= has_optimizer
        self.has_whole_file |= has_optimizer and has_weights

    def add_files_of_other_programs(self) -> None:
        """A script may hand its checkpoint to `mv` or `cp`."""
        # A file's time comes from a coarser clock.
        for path in (path for find in accesses.written_since for path in find(self.began - _CLOCK_SECONDS)):
            with contextlib.suppress(OSError):
                if os.path.getsize(path) >= self.nbytes / 2 and not _is_text(path):
                    self.files.setdefault(path)

    def add_side_files(self, describer: Describer) -> None:
        """Scripts often keep their counters in JSON and their arrays in NumPy's files, beside the weights."""
        for path in list(self.files):
            with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
                if path.endswith(".json"):
                    with open(path) as file:
                        self.add(json.loads(file.read(budgets.JSON_BYTES)), describer)
                elif path.endswith((".npy", ".npz")) and os.path.getsize(path) <= budgets.LOOSE_BYTES:
                    with open(path, "rb") as binary:
                        loaded = importlib.import_module("numpy").load(binary, allow_pickle=False)
                        self.add(loaded if is_numpy(loaded) else dict(loaded), describer)

    def remaining_files(self) -> list[str]:
        """Without the temporary names, which are gone by the next pass, and the folders of the other files."""
        files = [file for file in self.files if os.path.lexists(file) or "://" in file]
        # A save may be the first to import a module.
        files = [file for file in files if os.path.basename(os.path.dirname(file)) != "__pycache__"]
        folders = {os.path.dirname(file) for file in files}
        # `run --exact` keeps files of its own beside the script's.
        files = [file for file in files if not os.path.basename(file).startswith(side_files.PREFIX)]
        return [file for file in files if file not in folders]

    def checkpoint(self) -> SavedAs | None:
        """The file or the folder that a resume command would name."""
        files = self.remaining_files()
        sizes = {file: _binary_size(file) for file in files}
        parts = [file for file in files if sizes[file] and not any(word in os.path.basename(file) for word in _LOGS)]
        if not parts:
            return None
        # A model of the Hugging Face libraries is loaded by its folder.
        has_config = with_slashes(os.path.join(os.path.dirname(parts[0]), "config.json")) in files
        is_pretrained = has_config and parts[0].endswith((".safetensors", ".bin"))
        if self.has_whole_file or (len(parts) == 1 and not is_pretrained):
            whole = [file for file in parts if sizes[file] > 0.9 * max(sizes[part] for part in parts)]
            return SavedAs(path=max(whole, key=_is_latest), is_whole=self.has_whole_file)
        return SavedAs(path=common_folder(map(os.path.dirname, parts)), is_whole=False)

    @property
    def holds_weights(self) -> bool:
        """Samples and predictions are saved with the same calls as checkpoints."""
        shapes = set(self.trained_shapes)
        return (
            2 * len(shapes & self.shapes) > len(shapes) or 0 < sum(map(math.prod, self.trained_shapes)) <= self.nbytes
        )

    def wait_for_background(self) -> None:
        """A save in another thread belongs to the step after which it began."""
        began = time.monotonic()
        while any(map(_is_running, self.background)) or time.monotonic() < max([0, *self.busy_until.values()]):
            if time.monotonic() - began > (_FINISH_SECONDS if self.contents else _START_SECONDS):
                break
            time.sleep(_POLL_SECONDS)
        self.background.clear()


def place_of_save(saved: object, training_code: Container[CodeType]) -> Place:
    """The line that decides what is saved. A helper of the user's that is handed the dict only writes it."""
    place = here()
    users = itertools.dropwhile(lambda frame: not is_users(frame.f_code.co_filename), frames())
    for frame, caller in itertools.pairwise(users if issubclass(type(saved), dict) else ()):
        if frame.f_code in training_code or not is_users(caller.f_code.co_filename) or not _was_given(frame, saved):
            break
        place = place_at(caller.f_code.co_filename, caller.f_lineno, place.via)
    return place


def _was_given(frame: FrameType, value: object) -> bool:
    (names, more, by_keyword), variables = inspect.getargs(frame.f_code), variables_of(frame)
    given = [variables.get(name) for name in names]
    given += (item for name in (more, by_keyword) if name for _, item in items_of(variables.get(name), _MOST_ARGUMENTS))
    return any(item is value for item in given)


def _binary_size(path: str) -> float:
    """Zero for a text. A folder that was given its name at the end, or a remote file, is taken for the largest."""
    if "://" in path or os.path.isdir(path):
        return 0 if path.endswith((".json", ".yaml", ".txt", ".csv")) else sys.maxsize
    try:
        return 0 if _is_text(path) else os.path.getsize(path)
    except OSError:
        return 0


def _is_latest(path: str) -> tuple[bool, bool]:
    name = os.path.basename(path).lower()
    return "last" in name or "latest" in name, "best" not in name


def _is_text(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" not in file.read(512)


def _is_running(work: Background) -> bool:
    return work.is_alive() if isinstance(work, threading.Thread) else not work.done()


def _children(value: object) -> list[tuple[str, object]]:
    """A list's items have no key of their own."""
    if isinstance(value, list | tuple):
        return [("", item) for item in value]
    table = dict(value) if isinstance(value, dict) else attributes_of(value)
    return [(key if isinstance(key, str) else "", item) for key, item in table.items()]
