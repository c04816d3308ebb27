"""Making a script's own saves safe from a kill: each is written beside the earlier file, and then takes its place.

torch and safetensors still write every byte. A script that opens the file itself has emptied it before it calls
either, so `open` is replaced too. It does something else only for "wb" on a file that holds a checkpoint.
"""

import contextlib
import functools
import io
import itertools
import os
import re
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ...base.patches import Function, Patches
from ...checkpoints.formats.names import RESUMABLE_NAME
from ...checkpoints.storage.atomic import Replacement
from .containers import leaves
from .journal import Journal
from .new_files import NO_ROOM, NO_ROOM_ERRORS, NewFile
from .survey import is_checkpoint_key

# From this release, safetensors writes another file and renames it by itself.
_FIRST_SAFE_SAFETENSORS = (0, 8)
_LEGACY_MAGIC = bytes.fromhex("6cfc9c46f9206aa85019")
_EMPTYING_MODES = ("wb", "bw", "wb+", "w+b")
# The script may rename such a file before it closes it. What a kill left under that name is worth nothing.
_SCRIPTS_OWN_TEMPORARY = re.compile(r"^\.|(?<![a-z])(te?mp|part|partial|incomplete)(?![a-z])", re.IGNORECASE)
_MOST_LEAVES = 10_000


@dataclass
class _Save:
    """A call that is under way, and what it has written to."""

    # Whether it is worth protecting where it replaces nothing. A script may write a million samples.
    is_checkpoint: bool
    by_path: list[NewFile] = field(default_factory=list)
    open_files: set["_OpenFile"] = field(default_factory=set)


class _Current(threading.local):
    save: _Save | None = None


_current = _Current()
# The checkpoints that the script has emptied in place. One that is cut must not look as if there had been none.
_overwritten: set[str] = set()


def cure_saves(patches: Patches, journal: Journal) -> None:
    patches.add("torch.serialization:save", functools.partial(_cured_save, journal))
    for name in ("_open_zipfile_writer", "_open_file_like"):
        patches.add(f"torch.serialization:{name}", functools.partial(_cured_opener, journal))
    patches.add("safetensors:serialize_file", functools.partial(_cured_serialize_file, journal))
    patches.add("builtins:open", functools.partial(_Open, journal))
    # Python 3.10's pathlib keeps an `open` of its own.
    patches.add("pathlib:_NormalAccessor.open", functools.partial(_Open, journal), optional=True)


def _run(save: _Save, write: Function) -> object:
    """What it wrote takes its place only if it returns."""
    outer, _current.save = _current.save, save
    try:
        try:
            result = write()
        finally:
            _current.save = outer
        for file in save.open_files:
            file.is_unfinished = False
            file.flush()
        for new in save.by_path:
            new.put_in_place()
        return result
    except Exception:
        if not (full := [new for new in save.by_path if new.needs_earlier_files_room()]):
            raise
        for new in full:
            new.give_room_back()
            new.warn(NO_ROOM)
    finally:
        for new in save.by_path:
            new.discard()
    return write()


def _begin(path: object, journal: Journal) -> NewFile | None:
    if (save := _current.save) is None or not isinstance(path, str | os.PathLike):
        return None
    if not save.is_checkpoint and not os.path.exists(path):
        return None
    new = NewFile(os.fsdecode(path), journal)
    if not new.begin(stays_open=False):
        return None
    save.by_path.append(new)
    return new


def _cured_save(journal: Journal, plain: Function) -> Function:
    @functools.wraps(plain)
    def save(obj: object, f: object, *args: object, **options: object) -> object:
        if not journal.is_active or isinstance(f, io.BytesIO):
            return plain(obj, f, *args, **options)
        is_checkpoint = any(
            issubclass(type(leaf), torch.nn.Module) or (type(leaf) is str and is_checkpoint_key(leaf))
            for leaf in itertools.islice(leaves(obj, subclasses=True), _MOST_LEAVES)
        )
        with _out_of_sight(f) if is_checkpoint else contextlib.nullcontext():
            return _run(_Save(is_checkpoint), lambda: plain(obj, f, *args, **options))

    return save


def _cured_opener(journal: Journal, plain: Function) -> Function:
    """Below torch.save, so that whoever else has wrapped that sees the script's own path."""

    @functools.wraps(plain)
    def opener(name_or_buffer: object, *args: object, **options: object) -> object:
        if (args or tuple(options.values())) not in ((), ("wb",)) or (new := _begin(name_or_buffer, journal)) is None:
            return plain(name_or_buffer, *args, **options)
        with new.link_of_its_name() as link:
            return plain(link, *args, **options)

    return opener


def _cured_serialize_file(journal: Journal, plain: Function) -> Function:
    if tuple(map(int, sys.modules["safetensors"].__version__.split(".")[:2])) >= _FIRST_SAFE_SAFETENSORS:
        return plain

    @functools.wraps(plain)
    def serialize_file(tensor_dict: Any, filename: object, *args: object, **options: object) -> object:
        def write() -> object:
            new = _begin(filename, journal) if journal.is_active else None
            return plain(tensor_dict, new.place if new else filename, *args, **options)

        return _run(_Save(any(map(is_checkpoint_key, tensor_dict))), write)

    return serialize_file


@contextlib.contextmanager
def _out_of_sight(file: Any) -> Iterator[None]:
    """A new file that the script has opened loses its name meanwhile, so that no restart finds it cut."""
    hidden = None
    with contextlib.suppress(OSError, ValueError):
        if type(file) is io.BufferedWriter and isinstance(file.name, str) and not file.tell():
            new = Replacement(file.name)
            is_new = new.final not in _overwritten and os.path.samestat(os.stat(new.final), os.fstat(file.fileno()))
            if is_new and not new.is_on_bucket:
                os.rename(new.final, new.temporary)
                hidden = new
    try:
        yield
    finally:
        if hidden:
            os.rename(hidden.temporary, hidden.final)


class _Open:
    """Like the built-in, and unlike a function, it is no method in a class. It is pickled by name as that is."""

    def __init__(self, journal: Journal, plain: Function) -> None:
        functools.update_wrapper(self, plain, updated=())
        self._journal, self._plain = journal, plain

    def __reduce__(self) -> str:
        return str(vars(self)["__name__"])

    def __call__(self, file: Any, mode: str = "r", *args: Any, **options: Any) -> object:
        if mode in _EMPTYING_MODES and self._journal.is_active and self._holds_checkpoint(file):
            new = NewFile(os.fsdecode(file), self._journal)
            buffering, *rest = args or [options.get("buffering", -1)]
            if "+" in mode or not buffering or any(rest) or options.keys() - {"buffering"}:
                new.warn("it is not opened with a plain 'wb'")
            elif new.begin(stays_open=True):
                return _OpenFile(_RawFile(new, os.fspath(file)))
            _overwritten.add(new.final)
        return self._plain(file, mode, *args, **options)

    def _holds_checkpoint(self, path: object) -> bool:
        try:
            if not isinstance(path, str | os.PathLike) or not os.path.isfile(path) or not os.path.getsize(path):
                return False
            if _SCRIPTS_OWN_TEMPORARY.search(os.path.basename(os.fsdecode(path))):
                return False
            if RESUMABLE_NAME.fullmatch(os.fsdecode(path)):
                return True
            with self._plain(path, "rb") as file:
                head = file.read(512)
        except OSError:
            return False
        is_archive = head.startswith(b"PK") and b"/data.pkl" in head
        return is_archive or _LEGACY_MAGIC in head or head[5:10] == b'\0\0\0{"'


class _RawFile(io.FileIO):
    def __init__(self, new: NewFile, name: str) -> None:
        assert new.descriptor is not None
        super().__init__(new.descriptor, "w")
        self.name = name
        # None once it has taken its place.
        self.new: NewFile | None = new

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in NO_ROOM_ERRORS or self.new is None:
                raise
            self.new.warn(NO_ROOM)
        self.settle(keep=True)
        return super().write(data)

    def settle(self, keep: bool) -> None:
        new, self.new = self.new, None
        if new is None:
            return
        try:
            if keep:
                new.put_in_place()
        finally:
            new.descriptor = None
            new.discard()


class _OpenFile(io.BufferedWriter):
    """It takes its place when it is first flushed, since the script may then expect to find its bytes at the path."""

    raw: _RawFile

    def __init__(self, raw: _RawFile) -> None:
        super().__init__(raw)
        # While a save writes to it, and after one has failed.
        self.is_unfinished = False
        self._opened_during = _current.save

    def write(self, data: Any, /) -> int:
        save = _current.save
        self.is_unfinished = save is not None and save is not self._opened_during
        if save and self.is_unfinished:
            save.open_files.add(self)
        return super().write(data)

    def flush(self) -> None:
        super().flush()
        if not self.is_unfinished:
            self.raw.settle(keep=True)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.raw.settle(keep=False)

    def __exit__(self, kind: object, *_: object) -> None:
        self.is_unfinished |= kind is not None
        self.close()
