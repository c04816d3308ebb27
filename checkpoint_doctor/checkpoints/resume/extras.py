"""The rest of the file: small entries come back as extras, and the caller is told of state that nobody restores."""

from typing import Any

from ...base.text import listing
from ..formats.salvage import holds_all
from ..index import HEADER_KEY, SMALL_BYTES, DenseTensor, Index, KeyPath, SavedTensor, Section, dotted
from ..live.targets import Target
from ..tree import named_children, storage_bytes, tensors
from .allocation import Views
from .job import Job

_ABSENT = object()
_CONSEQUENCES = {
    "scheduler": "the learning rate will not follow the saved schedule. Pass scheduler=",
    "ema": "the average will start over. Pass it in others=",
    "scaler": "the loss scale will start over. Pass scaler=",
}
# For each path, the keys that calls without an optimizer have restored. The call with the optimizer uses them up.
_restored_earlier: dict[str, set[str]] = {}


def load_extras(job: Job, taken: list[Section]) -> list[str]:
    """Returns the keys of those that damage has taken."""
    index, result = job.index, job.result
    used = {section.path for section in taken}
    if (declared := index.declared_roles) is not None:
        result.skipped = [key for key in declared if (key,) not in used and key != "rng"]
        entries = {key: node for key, node in index.root.items() if key not in declared and key != HEADER_KEY}
    else:
        large = [section for section in index.sections if section.role in ("model", "optimizer", "ema")]
        result.skipped = [section.key for section in large if not is_used(section.path, used)]
        left_out = used | {section.path for section in large}
        for section in large:
            if not section.path and section.node is not index.root:
                left_out = left_out - {()} | {(key,) for key in section.state}
        entries = _small_parts(index.root, (), left_out, result.skipped)
    if not isinstance(entries, dict):
        return []
    lost = [key for key, node in entries.items() if index.damage and _is_lost(index, node)]
    result.extras = _load_together(job, {key: node for key, node in entries.items() if key not in lost})
    return [dotted((key,)) for key in lost]


def _is_lost(index: Index, node: object) -> bool:
    """A file of a folder that cannot be read at all is None in the tree."""
    is_one_file = [source.path for source in index.sources] == [index.path]
    return (node is None and not is_one_file) or not holds_all(index, node)


def _load_together(job: Job, entries: dict[object, object]) -> dict[object, object]:
    """Entries that shared an object or a storage when they were saved share it again."""
    loader = job.loader()
    loader.views = Views(entries)
    made: dict[int, object] = {}
    extras = {loader.begin("", key): loader.begin(dotted((key,)), node, made=made) for key, node in entries.items()}
    loader.finish()
    if loader.stand_ins:
        job.note(f"In extras, {listing(sorted(loader.stand_ins))}.")
    return extras


def is_used(path: KeyPath, used: set[KeyPath]) -> bool:
    return any(path[: len(other)] == other or other[: len(path)] == path for other in used)


def _small_parts(node: object, path: KeyPath, left_out: set[KeyPath], skipped: list[str]) -> Any:
    if path in left_out:
        return _ABSENT
    if not path or any(other[: len(path)] == path for other in left_out):
        parts = {
            key: _small_parts(value, (*path, key), left_out, skipped) for key, value in named_children(node).items()
        }
        return {key: part for key, part in parts.items() if part is not _ABSENT} or _ABSENT
    if sum(_loaded_bytes(tensor) for _, tensor in tensors(node)) <= SMALL_BYTES:
        return node
    skipped.append(dotted(path))
    return _ABSENT


def _loaded_bytes(tensor: SavedTensor) -> int:
    return min(tensor.nbytes, tensor.span_bytes) if isinstance(tensor, DenseTensor) else storage_bytes(tensor)


def report_left_out(job: Job, targets: list[Target], taken: list[Section], skip: frozenset[str]) -> None:
    """Only a call that restores an optimizer is about to train, so no other call says anything.

    With the model too it looks like the whole resume, and warns. Without, it is one call of several, and leaves a note.
    """
    restored_roles = {target.role for target in targets if target.name in job.result.restored}
    if "optimizer" not in restored_roles:
        _restored_earlier.setdefault(job.index.path, set()).update(section.key for section in taken)
        return
    handled = skip | _restored_earlier.pop(job.index.path, set())
    if any(target.role == "scaler" for target in targets):
        # A disabled scaler takes no section.
        handled |= {"scaler"}
    used = {section.path for section in taken}
    for section in job.index.with_role("scheduler", "ema", "scaler"):
        if not section.state or is_used(section.path, used) or handled & {section.role, section.key}:
            continue
        text = (
            f"{section.label} was not restored, so {_CONSEQUENCES[section.role]}, or say "
            f"skip=[{section.key!r}] if you restore it yourself or do not want it."
        )
        if "model" in restored_roles:
            job.warn(text)
        else:
            job.result.notes.append(text)
