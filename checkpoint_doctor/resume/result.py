"""What safe_resume tells its caller."""

from dataclasses import dataclass, field
from typing import Any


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
