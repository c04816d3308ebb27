"""What a trial writes or deletes through fsspec goes to scratch, and that trial reads it back."""

import asyncio
import contextlib
import datetime
import errno
import functools
import hashlib
import inspect
import io
import os
import shutil
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

from fsspec import AbstractFileSystem
from fsspec.archive import AbstractArchiveFileSystem

from ...recording.guard_plan import GuardPlan, is_within
from . import accesses
from .overlay import failure

# They are local, or they go through another filesystem, which is guarded itself.
_NOT_STORES = ("local", "memory", "cached", "dirfs", "reference", "asyn_wrapper", "data", "generic")
_READS = (
    "ls walk find du glob exists lexists info checksum size sizes isdir isfile read_text read_bytes cat_file "
    "cat_ranges cat get_file get head tail expand_path ukey read_block created modified"
)
_CHANGES = (
    "mkdir makedirs rmdir write_text write_bytes pipe_file pipe put_file put cp_file copy mv mv_file rm_file rm touch"
)
_FILE, _FOLDER, _DELETED = "file", "folder", "deleted"


def install(plan: GuardPlan) -> None:
    metaclass: Any = type(AbstractFileSystem)
    make = metaclass.__call__

    def make_guarded(cls: Any, *args: object, **options: object) -> object:
        shown = make(cls, *args, **options)
        is_store = cls.__module__.removeprefix("fsspec.").removeprefix("implementations.") not in _NOT_STORES
        if is_store and not isinstance(shown, _TrialStore | AbstractArchiveFileSystem) and "_trial" not in vars(shown):
            # A driver's methods call each other, so the one that reads the real store is a second instance.
            real = make(cls, *args, **{**options, "skip_instance_cache": True, **_blocking(options)})
            _stand_in(shown, _TrialStore(real, plan.overlay))
        return shown

    metaclass.__call__ = make_guarded


def _blocking(options: dict[str, object]) -> dict[str, object]:
    return {"asynchronous": False, "loop": None} if options.get("asynchronous") else {}


def _stand_in(shown: Any, trial: "_TrialStore") -> None:
    """The script keeps an object of the driver's own class."""
    methods = {name: getattr(trial, name) for name in (*_CHANGES.split(), "open", "_open")}
    methods |= {name: functools.partial(trial.read, name) for name in _READS.split() if hasattr(shown, name)}
    for name, method in list(methods.items()):
        if inspect.iscoroutinefunction(getattr(type(shown), f"_{name}", None)) and name != "open":
            methods[f"_{name}"] = functools.partial(asyncio.to_thread, method)
    vars(shown).update(methods, invalidate_cache=trial.real.invalidate_cache, _trial=trial)


class _Upload(io.BufferedRandom):
    """As in a store, the file appears only once it is closed, or committed."""

    # As with fsspec's files, a caller may set it, so that nothing is committed.
    closed = False

    def __init__(self, place: str, on_commit: Callable[[], None], autocommit: bool) -> None:
        self._place, self._on_commit, self._autocommit = place, on_commit, autocommit
        self._partial = f"{place}.{os.urandom(4).hex()}"
        super().__init__(io.FileIO(self._partial, "w+"))

    def close(self) -> None:
        was_open = not self.closed
        super().close()
        self.closed = True
        if was_open and self._autocommit:
            self.commit()

    def commit(self) -> None:
        os.replace(self._partial, self._place)
        self._on_commit()

    def discard(self) -> None:
        os.unlink(self._partial)


class _TrialStore(AbstractFileSystem):  # type: ignore[misc]
    """fsspec builds its other methods from these. Each change is a file in scratch, so all ranks see it."""

    cachable = False

    def __init__(self, real: Any, overlay: str) -> None:
        super().__init__()
        self.real, self.protocol, self.root_marker = real, real.protocol, real.root_marker
        self._strip_protocol, self._parent = real._strip_protocol, real._parent
        self._scheme = real.protocol if isinstance(real.protocol, str) else real.protocol[0]
        self._folder = os.path.join(overlay, "remote", self._scheme)

    def _name(self, path: object) -> str:
        name: str = self._strip_protocol(path)
        return name.rstrip("/") or name

    def _place(self, name: str) -> str:
        """A key can be longer than a file's name, and can be both a file and a folder."""
        return os.path.join(self._folder, hashlib.sha1(name.encode(), usedforsecurity=False).hexdigest())

    def _changes(self) -> dict[str, str]:
        """The kind of each changed path. A link's target holds both, since a link is replaced in one step."""
        found = {}
        for entry in os.listdir(self._folder) if os.path.isdir(self._folder) else ():
            if entry.endswith(".change"):
                kind, _, name = os.readlink(os.path.join(self._folder, entry)).partition(":")
                found[unquote(name)] = kind
        return found

    def _note(self, name: str, kind: str) -> None:
        os.makedirs(self._folder, exist_ok=True)
        os.symlink(f"{kind}:{quote(name, safe='')}", partial := f"{self._place(name)}.{os.urandom(4).hex()}")
        os.replace(partial, f"{self._place(name)}.change")
        if kind == _FILE:
            accesses.tell(accesses.on_write, f"{self._scheme}://{name}")
        else:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._place(name))
            accesses.tell(accesses.on_delete, f"{self._scheme}://{name}")

    def read(self, method: str, path: Any, *args: object, **options: object) -> object:
        """The driver answers for itself about whatever the trial has not changed."""
        changed = list(self._changes())
        if method != "glob" and isinstance(path, str | os.PathLike) and "*" not in os.fspath(path):
            name = self._name(path)
            changed = [key for key in changed if is_within(key, name) or is_within(name, key) or not name]
            if not changed:
                accesses.tell(accesses.on_miss, f"{self._scheme}://{name}")
        return getattr(self if changed else self.real, method)(path, *args, **options)

    def _file_info(self, name: str) -> dict[str, object]:
        status = os.stat(self._place(name))
        written_at = datetime.datetime.fromtimestamp(status.st_mtime, datetime.timezone.utc)
        times = {"mtime": status.st_mtime, "LastModified": written_at}
        return {"name": name, "size": status.st_size, "type": "file", "ETag": str(status.st_mtime_ns), **times}

    def info(self, path: object, **options: object) -> dict[str, object]:
        name, changes = self._name(path), self._changes()
        if changes.get(name) == _FILE:
            return self._file_info(name)
        below = {kind for key, kind in changes.items() if key.startswith(f"{name}/")}
        if changes.get(name) == _FOLDER or below - {_DELETED}:
            return {"name": name, "size": 0, "type": "directory"}
        if changes.get(name) == _DELETED:
            raise failure(errno.ENOENT, name)
        info: dict[str, object] = self.real.info(path, **options)
        # In a bucket, a folder is gone with its last file.
        if below and "/" in name and self.real.async_impl and not self._entries(name, changes):
            raise failure(errno.ENOENT, name)
        return info

    def _entries(self, name: str, changes: dict[str, str]) -> list[dict[str, object]]:
        found = {}
        if changes.get(name) != _DELETED:
            with contextlib.suppress(FileNotFoundError):
                found = {info["name"].rstrip("/"): info for info in self.real.ls(name, detail=True)}
        prefix = name.rstrip("/") + "/" if name else ""
        for child in {prefix + key[len(prefix) :].partition("/")[0] for key in changes if key.startswith(prefix)}:
            found.pop(child, None)
            with contextlib.suppress(FileNotFoundError):
                found[child] = self.info(child)
        return [found[key] for key in sorted(found)]

    def ls(self, path: object, detail: bool = False, **options: object) -> list[Any]:
        info = self.info(path)
        infos = [info] if info["type"] == "file" else self._entries(self._name(path), self._changes())
        return infos if detail else [item["name"] for item in infos]

    def modified(self, path: object) -> object:
        return self.info(path).get("LastModified") or self.real.modified(path)

    created = modified

    def open(self, path: object, mode: str = "rb", *args: object, **options: Any) -> object:
        if "r" in mode and "+" not in mode and self._name(path) not in self._changes():
            accesses.tell(accesses.on_miss, f"{self._scheme}://{self._name(path)}")
            return self.real.open(path, mode, *args, **options)
        return super().open(path, mode, *args, **options)

    def _open(self, path: object, mode: str = "rb", autocommit: bool = True, **options: object) -> Any:
        name = self._name(path)
        kind = self._changes().get(name)
        if mode == "rb" and kind is None:
            return self.real._open(path, mode, **options)
        if mode == "rb" and kind != _FILE:
            raise failure(errno.ENOENT, name)
        if mode == "rb":
            accesses.tell(accesses.on_read, f"{self._scheme}://{name}")
            file = open(self._place(name), "rb")  # noqa: SIM115
            vars(file).update(details=self._file_info(name), size=os.fstat(file.fileno()).st_size, path=name)
            return file
        if "x" in mode and self.exists(name):
            raise failure(errno.EEXIST, name)
        return self._upload(name, keeps_content=mode[0] in "ar" and self.exists(name), autocommit=autocommit)

    def _upload(self, name: str, keeps_content: bool, autocommit: bool) -> "_Upload":
        os.makedirs(self._folder, exist_ok=True)
        file = _Upload(self._place(name), lambda: self._note(name, _FILE), autocommit)
        if keeps_content:
            with self._open(name) as old:
                shutil.copyfileobj(old, file)
        return file

    def pipe_file(self, path: object, value: bytes, mode: str = "overwrite", **options: object) -> None:
        with self._open(path, "xb" if mode == "create" else "wb") as file:
            file.write(value)

    def cat_file(self, path: object, start: int | None = None, end: int | None = None, **options: object) -> object:
        if self._name(path) not in self._changes():
            return self.real.cat_file(path, start=start, end=end, **options)
        return super().cat_file(path, start, end)

    def cp_file(self, source: object, target: object, **options: object) -> None:
        if self.isdir(source):
            return self.makedirs(target, exist_ok=True)
        with self._open(source) as old, self._open(target, "wb") as new:
            shutil.copyfileobj(old, new, 2**22)

    def mv_file(self, source: object, target: object, **options: object) -> None:
        self.cp_file(source, target)
        self.rm_file(source)

    def rm_file(self, path: object, **options: object) -> None:
        self._note(self._name(path), _DELETED)

    rmdir = rm_file

    def makedirs(self, path: object, *args: object, **options: object) -> None:
        if not self.exists(path):
            self._note(self._name(path), _FOLDER)

    mkdir = makedirs
