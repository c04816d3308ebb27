"""Replacing attributes of torch, and putting them back."""

from collections.abc import Callable

from ...base.imports import replace_everywhere


class Patches:
    def __init__(self) -> None:
        self._undoers: list[Callable[[], None]] = []

    def __bool__(self) -> bool:
        return bool(self._undoers)

    def replace(self, owner: object, name: str, ours: object) -> None:
        original = vars(owner)[name]

        def undo() -> None:
            if vars(owner).get(name) is ours:
                setattr(owner, name, original)

        self._undoers.append(undo)
        setattr(owner, name, ours)

    def replace_everywhere(self, original: object, ours: object) -> None:
        self._undoers.append(lambda: replace_everywhere(ours, original))
        replace_everywhere(original, ours)

    def undo(self) -> None:
        """Where someone has since wrapped ours, it stays, so that theirs is not lost."""
        while self._undoers:
            self._undoers.pop()()
