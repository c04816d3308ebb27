"""The loaded files, divided into parts such as an optimizer or a model's weights."""

import functools
import os
import re
from collections.abc import Container
from dataclasses import dataclass, field

from ...checkpoints.keys import WRAPPER_PARTS
from ...recording.resume_events import UNREAD, FileState, SavedValue, mark_of
from ...recording.state_events import GENERATOR, OPTIMIZER, SCALER, SCHEDULER, Value
from ..values import is_telling, is_tensor

# The other roles of a part.
TENSORS, COUNTER, OTHER = "tensors", "counter", "other"
COUNTER_NAME = re.compile(r"epoch|step|iter|update", re.IGNORECASE)
_GENERATOR_NAME = re.compile(r"rng|random", re.IGNORECASE)
# Such as `max_epochs`, `args.epochs` and `steps_per_epoch`.
SETTING_NAME = re.compile(
    r"(?<![a-z])(max|min|per|every|warmup|save|log|eval|best|args?|config|cfg|opts?|hyper)(?![a-z])|epochs|accum",
    re.IGNORECASE,
)
_GENERATOR_FILE = re.compile(r"(rng|random)_?states?")
_TORCH_GENERATOR = [5056]
# A script may call its own count `last_epoch`, but has none of these beside it.
_OF_A_SCHEDULER = ("base_lrs", "_last_lr", "_step_count", "num_bad_epochs", "_milestones")

Words = tuple[str, ...]


def words_of(name: str) -> Words:
    """The same for a state dict's `module.layers.0.weight` and the attribute `layers[0].weight`."""
    return tuple(word for word in re.findall(r"[^.\[\]']+", name) if word not in WRAPPER_PARTS)


@dataclass(eq=False)
class Part:
    file: FileState
    # Its key in the file. It is empty where the part is all of the file.
    key: str
    role: str
    values: list["Saved"] = field(default_factory=list)

    def value(self, *words: str) -> Value | None:
        """The least deep whose name ends with these."""
        return next((saved.value for saved in self.values if saved.words[-len(words) :] == words), None)

    @functools.cached_property
    def tensors(self) -> list["Saved"]:
        return [saved for saved in self.values if is_tensor(saved.value)]

    @functools.cached_property
    def state(self) -> list["Saved"]:
        """An optimizer's, apart from its counts."""
        found = (saved for saved in self.values if "param_groups" not in saved.words and saved.words[-1] != "step")
        return [saved for saved in found if saved.is_unread or is_telling(saved.value)]


@dataclass(eq=False)
class Saved:
    part: Part
    words: Words
    # The words of its own key, which in a state dict is the whole name of a parameter.
    key: Words
    value: Value

    @property
    def is_unread(self) -> bool:
        return self.value.digest == UNREAD


def parts_of(file: FileState, marks: Container[str] = ()) -> list[Part]:
    """`marks` are those of the live tensors. A tensor counts as its shard where they have that."""
    named = [(words_of(".".join(saved.path)) or ("",), saved) for saved in file.values]
    roles = _roles_by_prefix({words for words, _ in named})
    state_dicts = {tuple(saved.path[:-1]) for saved in file.values if is_tensor(saved.value)}
    is_of_generators = bool(_GENERATOR_FILE.match(os.path.basename(file.path or "")))
    parts: dict[tuple[str, str], Part] = {}
    for words, saved in named:
        key, role = _by_structure(words, roles) or _by_name(saved, state_dicts)
        key, role = ("", GENERATOR) if is_of_generators else (key, role)
        part = parts.setdefault((key, role), Part(file, key, role))
        value = (
            saved.shard
            if saved.shard and mark_of(saved.shard) in marks and mark_of(saved.value) not in marks
            else saved.value
        )
        part.values.append(Saved(part, words, words_of(saved.path[-1]) if saved.path else (), value))
    return list(parts.values())


def _roles_by_prefix(names: set[Words]) -> dict[Words, str]:
    roles = {}
    for words in names:
        prefix = words[:-1]
        if "param_groups" in words:
            roles[words[: words.index("param_groups")]] = OPTIMIZER
        elif words[-1] == "last_epoch" and any((*prefix, name) in names for name in _OF_A_SCHEDULER):
            roles[prefix] = SCHEDULER
        elif words[-1] == "_growth_tracker":
            roles[prefix] = SCALER
    return roles


def _by_structure(words: Words, roles: dict[Words, str]) -> tuple[str, str] | None:
    found = [(words[:end], roles[words[:end]]) for end in range(len(words)) if words[:end] in roles]
    # A pickled scheduler has its optimizer inside it.
    for prefix, role in sorted(found, key=lambda item: item[1] != OPTIMIZER):
        if role != OPTIMIZER or words[len(prefix)] in ("state", "param_groups"):
            return ".".join(prefix), role
    return None


def _by_name(saved: SavedValue, state_dicts: set[Words]) -> tuple[str, str]:
    """The key and the role of its part. `state_dicts` are the paths of the containers that have tensors."""
    path, value, name = saved.path, saved.value, ".".join(saved.path)
    named = [at for at, key in enumerate(path) if _GENERATOR_NAME.search(key)]
    if named and (value.dtype in ("uint8", "uint32") or (value.shape is None and value.digest.startswith("#"))):
        return ".".join(path[: named[0] + 1]), GENERATOR
    if value.dtype == "uint8" and value.shape == _TORCH_GENERATOR:
        return ".".join(path[:3]), GENERATOR
    is_alone = len(path) == 1 and "." not in name and name not in ("weight", "bias")
    is_among_tensors = value.shape is not None and tuple(path[:-1]) in state_dicts and not is_alone
    if is_tensor(value) or is_among_tensors or value.digest == UNREAD:
        return name if is_alone else ".".join(path[:-1][:3]), TENSORS
    if (
        value.digest.isdecimal()
        and 0 < len(path) <= 2
        and COUNTER_NAME.search(path[-1])
        and not SETTING_NAME.search(name)
    ):
        return name, COUNTER
    return "", OTHER
