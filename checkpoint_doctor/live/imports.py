"""Waiting for the script to import torch and the like, in whichever order it does so."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# By the module's name, in the order of registration.
_callbacks: dict[str, list[Callable[[Any], None]]] = {}


def after_import(name: str, callback: Callable[[Any], None]) -> None:
    """Calls back once the module has run to its end, and before the import that asked for it returns.

    That is at once if it is imported already. For a later import, `watch_imports` must have been called.
    """
    _callbacks.setdefault(name, []).append(callback)
    module = sys.modules.get(name)
    if module is None:
        return
    spec = namespace_of(module).get("__spec__")
    if spec is not None and getattr(spec, "_initializing", False):
        _call_back_at_end(name, spec)
    else:
        _call_back(name, module)


def watch_imports() -> None:
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def replace_everywhere(old: object, new: object) -> None:
    """In every module, since `from library import name` may have run before the library was patched."""
    for namespace in module_namespaces():
        for name in [name for name, value in list(namespace.items()) if value is old]:
            namespace[name] = new


def module_namespaces() -> Iterator[dict[str, Any]]:
    return map(namespace_of, list(sys.modules.values()))


def namespace_of(module: object) -> dict[str, Any]:
    """Unlike `vars`, it does not make a lazy module import itself."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _call_back(name: str, module: ModuleType) -> None:
    # A callback may register another, which then comes last.
    while _callbacks.get(name):
        _callbacks[name].pop(0)(module)
    _callbacks.pop(name, None)


def _call_back_at_end(name: str, spec: ModuleSpec) -> None:
    """For an import that is under way. Its loader is already running, so only the spec's flag tells of its end."""
    plain_class = type(spec)

    def set_attribute(spec: ModuleSpec, attribute: str, value: object) -> None:
        if attribute != "_initializing":
            return object.__setattr__(spec, attribute, value)
        spec.__class__ = plain_class
        setattr(spec, attribute, value)
        # An import that failed has taken its module out again.
        if name in sys.modules:
            _call_back(name, sys.modules[name])

    spec.__class__ = type(plain_class.__name__, (plain_class,), {"__setattr__": set_attribute})


class _Loader:
    """Stands in for a module's loader until the module runs. The loader itself may serve other modules too."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _call_back(self._spec.name, module)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _callbacks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)
        return spec


_finder = _Finder()
