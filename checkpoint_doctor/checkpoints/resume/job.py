"""What the parts of one safe_resume call share, and what it tells its caller."""

from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch

from ...base.dtypes import ITEM_BYTES, is_floating
from ..index import Index
from .loader import Loader
from .receiver import Receiver

if TYPE_CHECKING:
    from .optimizers.pairing import StateMatch


@dataclass(frozen=True)
class Cast:
    """`count` tensors of `section` were saved as one dtype and restored as another."""

    section: str
    saved: str
    restored: str
    count: int


@dataclass
class Resumed:
    # The file's other small entries.
    extras: dict[Any, Any] = field(default_factory=dict)
    # The keys of sections that nobody asked for.
    skipped: list[str] = field(default_factory=list)
    # Each object's name, and the key of the section that it was restored from.
    restored: dict[str, str] = field(default_factory=dict)
    # "late" or "now". None where no optimizer was restored.
    placement: str | None = None
    placement_reason: str | None = None
    rng_restored: bool = False
    casts: list[Cast] = field(default_factory=list)
    # What strict=False let pass.
    missing_keys: list[str] = field(default_factory=list)
    unexpected_keys: list[str] = field(default_factory=list)
    mismatched_keys: list[str] = field(default_factory=list)
    # The optimizers' parameters that got their saved state, and those that start without any.
    restored_parameters: list[str] = field(default_factory=list)
    fresh_parameters: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class Job:
    index: Index
    strict: bool = True
    verify: bool = True
    placement: str = "auto"
    state_dtype: str = "auto"
    result: Resumed = field(default_factory=Resumed)
    # The names of the model's parameters, for matching optimizer state.
    parameter_names: dict[torch.Tensor, str] = field(default_factory=dict)
    buffer_names: set[str] = field(default_factory=set)
    # How each optimizer, by its id, was matched to its saved state.
    matches: "dict[int, StateMatch]" = field(default_factory=dict)
    # The shapes that lazy parameters will have once the weights are restored.
    lazy_shapes: dict[torch.Tensor, tuple[int, ...]] = field(default_factory=dict)
    # The settings that stay as the live objects have them, and those of them that some object turned out to have.
    keep: frozenset[str] = frozenset()
    kept: set[str] = field(default_factory=set)
    # Raised once everything is restored.
    warnings: dict[str, type[UserWarning]] = field(default_factory=dict)

    def warn(self, text: str, category: type[UserWarning] = UserWarning) -> None:
        """Adds a note that says how training will differ from what the caller expects."""
        self.note(text)
        self.warnings[text] = category

    def note(self, text: str) -> None:
        if text not in self.result.notes:
            self.result.notes.append(text)

    def loader(self, receiver: Receiver | None = None) -> Loader:
        """Whatever goes to a live object is loaded with that object's receiver."""
        return Loader(self.verify, bool(self.index.header), receiver)

    def receiver(self, name: str, saved: object, held: Callable[[], Iterable[object]]) -> Receiver:
        return Receiver(name, saved, held, self.warn, self.note)

    def report_casts(self, section: str, pairs: Counter[tuple[str, str]], exact: Container[object] = ()) -> None:
        """`exact` has the pairs of dtypes between which every value was seen to survive."""
        for (old, new), count in pairs.items():
            if old == new:
                continue
            self.result.casts.append(Cast(section, old, new, count))
            is_wider = ITEM_BYTES[new] > ITEM_BYTES[old] and (is_floating(new) or not is_floating(old))
            if not is_wider and (old, new) not in exact:
                text = f"{count} tensors of {section} were cast from {old} to {new}, which loses precision."
                self.warnings[text] = UserWarning


class Step(Protocol):
    """Restoring one object. Making a step checks that it fits. Only `apply` changes the object."""

    def prepare(self) -> None: ...

    def apply(self) -> None: ...
