"""Compiled code opens files out of reach of Python's guards. These calls are given the overlay's path instead."""

import functools
import os
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, unquote

from ...base.patches import Function, Layer, Patches
from .file_calls import Guard

Use = Literal["reads", "writes", "updates"]


class _Call(NamedTuple):
    # Where it is within its module. Not every release has all of them.
    name: str
    position: int
    keyword: str
    use: Use
    # The keyword of the next argument, where that is a mode which overrides `use`.
    mode: str = ""
    # Otherwise "s3://bucket/name" is a path in a local folder named "s3:".
    takes_urls: bool = True


_CALLS = {
    "torch": (
        # With mmap=True, it opens the file in C++.
        _Call("load", 0, "f", "reads", takes_urls=False),
        _Call("_C.PyTorchFileWriter.__init__", 1, "", "writes", takes_urls=False),
        _Call("_C.ScriptModule.save", 1, "filename", "writes", takes_urls=False),
        _Call("_C.ScriptFunction.save", 1, "filename", "writes", takes_urls=False),
        _Call("_C._autograd._ProfilerResult.save", 1, "", "writes"),
        _Call("_C.ScriptModule._save_for_mobile", 1, "filename", "writes"),
        _Call("_C._save_jit_module", 1, "", "writes"),
        _Call("_C._CUDAGraph.debug_dump", 1, "debug_path", "writes"),
        _Call("_C._profiler._add_execution_trace_observer", 0, "", "writes"),
        _Call("_C.import_ir_module", 1, "", "reads"),
        _Call("_C.PyTorchFileReader.__init__", 1, "", "reads"),
    ),
    "safetensors": (_Call("serialize_file", 1, "filename", "writes"), _Call("safe_open", 0, "filename", "reads")),
    "tokenizers": (_Call("Tokenizer.save", 1, "path", "writes"), _Call("Tokenizer.from_file", 0, "path", "reads")),
    "h5py": (_Call("File.__init__", 1, "name", "reads", "mode"),),
    "cv2": (_Call("imwrite", 0, "filename", "writes"), _Call("imread", 0, "filename", "reads")),
    "pyarrow": (_Call("memory_map", 0, "path", "reads", "mode"),),
    "pyarrow.parquet": (
        _Call("ParquetWriter.__init__", 1, "where", "writes"),
        _Call("ParquetFile.__init__", 1, "source", "reads"),
        _Call("read_table", 0, "source", "reads"),
    ),
}


def install(guard: Guard) -> None:
    add = functools.partial(Patches(Layer.GUARD).add, optional=True)
    for module, calls in _CALLS.items():
        for call in calls:
            add(f"{module}:{call.name}", functools.partial(_redirected, guard, call))
    for name in ("from_file", "UntypedStorage.from_file"):
        add(f"torch:{name}", functools.partial(_mapping, guard))
    add("sqlite3:connect", functools.partial(_sqlite, guard))
    add("lmdb:open", functools.partial(_lmdb, guard))
    add("tokenizers:models.Model.save", functools.partial(_vocabulary, guard))


def _place(guard: Guard, path: object, use: Use, takes_urls: bool = True) -> object:
    if takes_urls and isinstance(path, str) and "://" in path:
        return path
    return guard.for_reading(path) if use == "reads" else guard.for_writing(path, keep_content=use == "updates")


def _redirected(guard: Guard, call: _Call, original: Function) -> Function:
    @functools.wraps(original, updated=())
    def redirect(*args: object, **options: object) -> object:
        use, at = call.use, call.position
        if call.mode and (mode := str(args[at + 1] if len(args) > at + 1 else options.get(call.mode, "r"))) not in "rb":
            use = "writes" if mode in ("w", "wb") else "updates"
        if len(args) > at:
            args = (*args[:at], _place(guard, args[at], use, call.takes_urls), *args[at + 1 :])
        elif call.keyword in options:
            options[call.keyword] = _place(guard, options[call.keyword], use, call.takes_urls)
        return original(*args, **options)

    return redirect


def _mapping(guard: Guard, original: Function) -> Function:
    def from_file(filename: object, shared: bool = False, *args: object, **options: object) -> object:
        # Writes to a shared mapping reach its file.
        return original(_place(guard, filename, "updates" if shared else "reads"), shared, *args, **options)

    # A partial does not become a method when a class holds it.
    return functools.partial(from_file)


def _vocabulary(guard: Guard, original: Function) -> Function:
    """It makes several files in a folder, and gives their paths."""

    def save(model: object, folder: str, *args: object, **options: object) -> list[str]:
        written: Any = original(model, guard.for_writing(folder), *args, **options)
        paths = [os.path.join(folder, os.path.basename(path)) for path in written]
        for path in paths:
            guard.for_writing(path, keep_content=True)
        return paths

    return save


def _sqlite(guard: Guard, original: Function) -> Function:
    @functools.wraps(original)
    def connect(database: Any, *args: object, **options: object) -> object:
        name, separator, query = os.fsdecode(database), "", ""
        if is_uri := bool(options.get("uri")) and name.startswith("file:"):
            name, separator, query = unquote(name.removeprefix("file:").removeprefix("//")).partition("?")
        if name in ("", ":memory:") or "mode=memory" in query:
            return original(database, *args, **options)
        use: Use = "reads" if "mode=ro" in query else "updates"
        # They may hold its latest changes.
        for journal in filter(os.path.exists, (f"{name}-wal", f"{name}-journal")):
            _place(guard, journal, use)
        place = str(_place(guard, name, use))
        return original(f"file:{quote(place)}{separator}{query}" if is_uri else place, *args, **options)

    return connect


def _lmdb(guard: Guard, original: Function) -> Function:
    def open_environment(path: Any, *args: object, **options: object) -> object:
        data = os.path.join(path, "data.mdb") if options.get("subdir", True) else path
        if options.get("readonly"):
            # Even a reader writes to the lock file.
            place, options["lock"] = guard.for_reading(data), False
        else:
            if data is not path:
                os.makedirs(path, exist_ok=True)
            place = guard.for_writing(data, keep_content=True)
        return original(os.fspath(place) if data is path else os.path.dirname(place), *args, **options)

    return open_environment
