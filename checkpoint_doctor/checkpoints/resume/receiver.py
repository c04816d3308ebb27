"""The live object that loaded values are meant for. It is never given a placeholder."""

import copyreg
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ...base.errors import MismatchError
from ...base.text import listing
from ..index import Global, Placeholder, SavedTensor
from ..live.known_objects import REBUILDERS, allowed_globals
from ..live.rebuilding import classes_held_by, is_code, qualified_name, saved_name
from ..tree import walk

# OmegaConf's link from a value to the whole configuration, the rest of which may well differ.
_BACK_REFERENCES = ("_parent",)


class Receiver:
    def __init__(
        self,
        name: str,
        saved: object,
        held: Callable[[], Iterable[object]],
        warn: Callable[[str], None],
        note: Callable[[str], None],
    ) -> None:
        """`saved` is the object's part of the file.

        `held` gives the object and its present state. It is called only if the file names a class.
        """
        self._saved = saved
        self.name, self._held, self._warn, self._note = name, held, warn, note
        # A scheduler only refers to its optimizer, which is restored by itself.
        self.links_to_optimizer = False

    @functools.cached_property
    def classes(self) -> dict[str, type]:
        """The only classes that a file can have rebuilt for this object, apart from those that the caller allowed."""
        return classes_held_by(self._held())

    def keeps_own(self, path: str, saved: Placeholder | Global, own: object) -> bool:
        """Whether `own`, which the object has in the saved value's place, is code or a link, and so stays."""
        if self.links_to_optimizer and isinstance(own, torch.optim.Optimizer):
            self._note(f"{self.name} keeps its own {path}: the file holds a pickled copy there.")
        elif not is_code(own):
            return False
        elif saved_name(saved) or not is_pickled_code(saved) or _is_other_partial(saved, own):
            if not is_same(saved, own):
                self._warn(
                    f"{self.name} keeps its own {path}, which differs from the {saved_name(saved) or saved.name} "
                    "that was saved there. Build it as it was then to continue the same run."
                )
        elif not is_same(saved, own):
            self._note(f"{self.name} keeps its own {path}: the file holds code there.")
        return True

    def refusal(self, path: str, class_name: str, why: str | None) -> MismatchError:
        problem = why or f"{self.name} has no value of that class"
        others = self._unknown_classes() - {class_name}
        also = f" The same state also names {listing(sorted(others), 10)}." if others else ""
        return MismatchError(
            f"{path or 'The checkpoint'} holds {class_name}, which cannot be rebuilt without running code that the "
            f"file names: {problem}. If you trust the file, allow it with torch.serialization.add_safe_globals.{also}"
        )

    def _unknown_classes(self) -> set[str]:
        """All of them, so that the caller need not learn of them one error at a time."""
        named = {node.name for _, node in walk(self._saved) if isinstance(node, Placeholder) and not node.called}
        return named - REBUILDERS.keys() - allowed_globals().keys() - self.classes.keys()


def is_pickled_code(node: object) -> bool:
    """A function, a class, a bound method or a partial."""
    if isinstance(node, Placeholder):
        return node.name in ("builtins.getattr", "functools.partial")
    return isinstance(node, Global)


def _is_other_partial(saved: Placeholder | Global, own: object) -> bool:
    """Compares the function and those of its arguments that are numbers or text."""
    if not isinstance(saved, Placeholder) or saved.name != "functools.partial":
        return False
    if not isinstance(own, functools.partial) or not isinstance(saved.state, tuple) or len(saved.state) < 3:
        return True
    function, args, keywords = saved.state[:3]
    if not isinstance(args, tuple) or not isinstance(keywords, dict):
        return True
    if saved_name(function) not in (None, qualified_name(own.func)):
        return True
    return _simple(args, keywords) != _simple(own.args, own.keywords)


def _simple(args: tuple[object, ...], keywords: dict[str, object]) -> dict[object, object]:
    arguments = [*enumerate(args), *keywords.items()]
    return {key: value for key, value in arguments if type(value) in (bool, int, float, str)}


def is_same(saved: object, live: object) -> bool:
    """Whether pickling `live` would give `saved`. False where that cannot be told, as for tensors."""
    return _same(saved, live, set())


def _same(saved: Any, live: Any, compared: set[int]) -> bool:
    if (name := saved_name(saved)) is not None:
        return name == qualified_name(live)
    if isinstance(saved, Placeholder):
        if id(saved) in compared:
            return True
        compared.add(id(saved))
        return _same_object(saved, live, compared)
    if isinstance(saved, SavedTensor) or type(saved) is not type(live):
        return False
    if isinstance(saved, dict):
        keys = [key for key in saved if key not in _BACK_REFERENCES]
        return saved.keys() == live.keys() and all(_same(saved[key], live[key], compared) for key in keys)
    if isinstance(saved, list | tuple):
        return len(saved) == len(live) and all(_same(*pair, compared) for pair in zip(saved, live, strict=True))
    return bool(saved == live)


def _same_object(saved: Placeholder, live: object, compared: set[int]) -> bool:
    try:
        reduced: Any = live.__reduce_ex__(2)
    except Exception:
        # An object may refuse to be pickled in any way.
        return False
    if isinstance(reduced, str):
        return False
    maker, args = reduced[:2]
    state, elements, entries = (*reduced[2:], None, None, None)[:3]
    if maker is vars(copyreg)["__newobj__"]:
        maker, args = args[0], args[1:]
    ours = maker, args, state, list(elements or ()), dict(entries or ())
    theirs = Global(saved.name), saved.args, saved.state, saved.elements, saved.entries
    return _same(theirs, ours, compared)
