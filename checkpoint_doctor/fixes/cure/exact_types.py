"""Making `type(t) is torch.Tensor` true of a tensor that waits.

`type(t)` runs none of the tensor's code, so it is caught where the name `type` is looked up. A module that compares
types gets one more global, whose key equals "type" only while the module is about to call `type` with one argument.
Everything else finds the builtin as before: `isinstance(x, type)`, a metaclass, an annotation, a compiler, pickle.
"""

import atexit
import functools
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from ...base.frames import frames
from ...base.imports import before_imports, module_namespaces, watch_imports
from .call_sites import type_lookups

_COMPARISON = re.compile(
    rb"is\s+(not\s+)?(type\(|[\w.]*\bTensor\b)"
    rb"|type\(.*\)\s+is\s+(?!(not\s+)?(None|bool|int|float|str|bytes|list|tuple|dict|set)\b)"
    rb"|issubclass\((type\(|.*\bTensor\b)|isinstance\(.*, type\("
)
# Torch compares many classes in code that runs at every step, and spells it out where it means a tensor's.
_COMPARISON_IN_TORCH = re.compile(rb"type\(\w+\) is (not )?(torch\.)?Tensor\b")
# The cure and the probe need the true class. Torch's own internals use a tensor, which wakes it, before they ask.
_LEFT_ALONE = (
    f"{__package__}.",
    "_ckpt_doctor_probe.",
    "checkpoint_doctor.probe.",
    "checkpoint_doctor.base.",
    "torch._",
)


class _TypeKey(str):
    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        frame = sys._getframe().f_back
        if frame is None or frame.f_lasti not in type_lookups(frame.f_code):
            return other is self
        # The module may have a `type` of its own.
        return "type" not in frame.f_globals


_KEY = _TypeKey("type")


class ExactTypes:
    """While it is on, `type(value)` gives `plain` where it would give `waiting`."""

    def __init__(self, waiting: type, plain: type) -> None:
        def type_of(value: object, /) -> type:
            return plain if type(value) is waiting else type(value)

        self._type_of: Callable[[object], type] = type_of
        # The lookup needs this module, which Python takes apart at the end.
        atexit.register(self.stop)

    def start(self) -> None:
        if self._before_import not in before_imports:
            watch_imports()
            before_imports.append(self._before_import)
            for namespace in module_namespaces():
                self._cover(namespace)
        # A script can be run without being imported.
        for frame in frames():
            self._cover(frame.f_globals)

    def stop(self) -> None:
        if self._before_import in before_imports:
            before_imports.remove(self._before_import)
            for namespace in module_namespaces():
                namespace.pop(_KEY, None)

    def _before_import(self, spec: ModuleSpec) -> Callable[[dict[str, Any]], None] | None:
        return self._cover if _compares_types(spec.name, spec.origin) else None

    def _cover(self, namespace: dict[str, Any]) -> None:
        name, file = namespace.get("__name__"), namespace.get("__file__")
        if isinstance(name, str) and isinstance(file, str | None) and _compares_types(name, file):
            namespace[_KEY] = self._type_of


@functools.cache
def _compares_types(name: str, file: str | None) -> bool:
    """Whether a module may compare a tensor's class by identity. Without its source, as in a notebook, it may."""
    if name == "torch" or name.startswith(_LEFT_ALONE):
        return False
    if name != "__main__" and not (file or "").endswith((".py", ".pyc")):
        return False
    if file is None or file.endswith(".pyc"):
        return True
    try:
        with open(file, "rb") as opened:
            source = opened.read()
    except OSError:
        return True
    comparison = _COMPARISON_IN_TORCH if name.startswith("torch.") else _COMPARISON
    return b"torch" in source and b"type(" in source and comparison.search(source) is not None
