"""Makes a process run the plan's edited copies in place of the user's files, however Python comes to read them.

The code keeps the user's path as its name, so `__file__`, relative paths and recorded locations stay as they were.
"""

import io
import os
import sys
import tokenize
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType


class EditedFiles:
    def __init__(self, copies: dict[str, str]) -> None:
        self._copies = copies

    def install(self) -> None:
        get_code = SourceFileLoader.get_code

        def get_edited_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            return self._compiled(loader.path) or get_code(loader, name)

        # Imports and -m. Going around the loader's own method means that no bytecode is read or written.
        SourceFileLoader.get_code = get_edited_code  # type: ignore[method-assign, assignment]
        # runpy.run_path, by which a spawned process reads the main script.
        vars(io)["open_code"] = self._redirected(io.open_code)
        # Tracebacks and inspect.getsource, which TorchScript and Triton compile from.
        vars(tokenize)["open"] = self._redirected(tokenize.open)

        def run_main_script(event: str, arguments: tuple[object, ...]) -> None:
            # The interpreter opens this file from C. This event is the last moment before it does.
            if event == "cpython.run_file":
                self._run_as_main(str(arguments[0]))

        vars(run_main_script)["__cantrace__"] = True
        sys.addaudithook(run_main_script)

    def _copy_of(self, path: object) -> str | None:
        return self._copies.get(os.path.realpath(path)) if isinstance(path, str | os.PathLike) else None

    def _compiled(self, path: str) -> CodeType | None:
        copy = self._copy_of(path)
        if copy is None:
            return None
        with open(copy, "rb") as file:
            return compile(file.read(), path, "exec", dont_inherit=True)

    def _redirected(self, opener: Callable[[str], object]) -> Callable[[str], object]:
        return lambda path: opener(self._copy_of(path) or path)

    def _run_as_main(self, path: str) -> None:
        code = self._compiled(path)
        if code is not None:
            names = vars(sys.modules["__main__"])
            names.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            exec(code, names)
            raise SystemExit
