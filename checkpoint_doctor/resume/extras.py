"""The rest of the file: small entries come back as extras, and tensor sections are skipped."""

from typing import Any

from ..core.index import HEADER_KEY, SMALL_BYTES, DenseTensor, Index, KeyPath, SavedTensor, Section, dotted
from ..core.text import listing
from ..core.tree import named_children, storage_bytes, tensors
from ..formats.salvage import holds_all
from .job import Job
from .values.views import Views

_ABSENT = object()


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
