"""diff of two checkpoints: which keys, shapes, dtypes, settings and values differ, and by how much."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...base.collector import collector_paused
from ...base.findings import finding
from ...base.results import CheckpointDiff, CheckpointDifference, Conversion, Progress
from ...base.secrets import HIDDEN, hide_secrets, hiding_secrets, is_secret
from ...base.text import clip, counted, listing
from ...checkpoints.formats.reader import read_whole_index
from ...checkpoints.index import CompoundTensor, DenseTensor, Global, Index, KeyPath, Placeholder, SavedTensor, key_text
from ...checkpoints.rewrite import zero
from ...checkpoints.rewrite.casting import as_numbers
from ...checkpoints.rewrite.plain import Plain
from ...checkpoints.rewrite.selection import as_names, chosen_sections, content, tree_of
from ...checkpoints.rewrite.trees import leaves
from ...checkpoints.rewrite.values import Block, Reader, Values, blocks, values_of
from ...checkpoints.rewrite.writing import explained
from ...checkpoints.storage.paths import PathLike, shown

_NOT_COMPARED = "Nothing was compared."
_SHOWN_CHARACTERS = 60
_KINDS = {"only-a": "only in A", "only-b": "only in B", "shape": "in shape", "dtype": "in dtype", "values": "in value"}


@hiding_secrets
@collector_paused()
def diff_checkpoints(
    a: PathLike, b: PathLike, *, only: str | Sequence[str] | None = None, progress: Progress | None = None
) -> CheckpointDiff:
    """Compare two checkpoints bit for bit, whatever their formats. It runs none of their code.

    Args:
        a: A checkpoint file or folder, as a path or a URL.
        b: Another.
        only: The sections to compare, by key or by role, such as "model".
        progress: Called with a label, the bytes done and the bytes in all.

    Returns:
        `identical`, and each difference with its name, its kind and the largest gap between two values.

    Raises:
        CheckpointError: One of them is no checkpoint, or is cut.
    """
    indexes, names = [read_whole_index(a), read_whole_index(b)], as_names(only)
    result = CheckpointDiff(paths=[shown(index.path) for index in indexes])
    # Two folders of DeepSpeed's are compared as they are, with their optimizers.
    if names == ["model"] or not (names or all(map(zero.can_merge, indexes))):
        indexes = [_merged(index, result) for index in indexes]
    ours, theirs = (_leaves(index, other, names, result) for index, other in (indexes, indexes[::-1]))
    found = {name: _compare(name, ours, theirs) for name in ours | theirs}
    pairs = [
        (name, values_of(ours[name], f"{name} in A"), values_of(theirs[name], f"{name} in B"))
        for name in ours
        if _has_data(ours[name]) and _has_data(theirs.get(name)) and ours[name].shape == theirs[name].shape
    ]
    with explained(f"{indexes[0].path} and {indexes[1].path}", _NOT_COMPARED), Reader(*indexes) as reader:
        for name, largest in _compare_data(reader, pairs, progress).items():
            kind = "values" if ours[name].dtype == theirs[name].dtype else "dtype"
            found[name] = CheckpointDifference(name, kind, largest, _text(name, ours[name]), _text(name, theirs[name]))
        corrupt = reader.corrupt()
    result.differences = [item for item in found.values() if item]
    result.identical, result.compared = not result.differences, len(found)
    result.verdict = _verdict(result)
    if corrupt:
        message = f"The data of {listing(corrupt)} does not match its checksum, so it is not what was saved."
        result.findings.append(finding("checksum-mismatch", message, "Copy the file again."))
    if result.differences:
        result.findings.append(finding("checkpoints-differ", result.verdict, "Nothing, if they are meant to."))
    return result


def _merged(index: Index, result: CheckpointDiff) -> Index:
    if not zero.can_merge(index):
        return index
    result.notes.append(f"Of {shown(index.path)}, the float32 weights in its ZeRO partitions are compared.")
    with explained(index.path, _NOT_COMPARED):
        return zero.merged(index, Conversion(source="", destination=""))


class _Comparable(Plain):
    """An object with no plain form, and a tensor that is made of others, are compared by their parts."""

    def tensor(self, path: KeyPath, node: Any) -> Any:
        if isinstance(node, CompoundTensor) and (node.kind != "chunked" or node.parts.get("one_ranks_part")):
            return self._value(path, {"dtype": node.dtype, "shape": node.shape, **node.parts})
        return super().tensor(path, node)

    def opaque(self, path: KeyPath, node: Placeholder) -> Any:
        return self._container(path, {"class": node.name, "args": node.args, "state": node.state}, node)


def _leaves(index: Index, other: Index, names: list[str], result: CheckpointDiff) -> dict[str, Any]:
    with explained(index.path, _NOT_COMPARED):
        root = index.root
        if names:
            root = tree_of(index, {section: content(section) for section in chosen_sections(index, names)})
        elif _is_bare(index) and not _is_bare(other) and len(models := other.with_role("model")) == 1:
            for key in reversed(models[0].path):
                root = {key: root}
            if models[0].path:
                result.notes.append(f"{shown(index.path)} is a bare state dict, so it is taken for {models[0].key}.")
        return leaves(_Comparable(index).of(root))


def _is_bare(index: Index) -> bool:
    return [(section.role, section.node is index.root) for section in index.sections] == [("model", True)]


def _has_data(leaf: object) -> bool:
    return isinstance(leaf, Values) or (isinstance(leaf, DenseTensor) and leaf.storage is not None)


def _compare(name: str, ours: dict[str, Any], theirs: dict[str, Any]) -> CheckpointDifference | None:
    """All but the data of tensors."""
    if name not in theirs:
        return CheckpointDifference(name, "only-a", a=_text(name, ours[name]))
    if name not in ours:
        return CheckpointDifference(name, "only-b", b=_text(name, theirs[name]))
    a, b = ours[name], theirs[name]
    if isinstance(a, SavedTensor) and isinstance(b, SavedTensor):
        kind = "shape" if a.shape != b.shape else "dtype" if a.dtype != b.dtype else "values"
        is_same = kind == "values" and _has_data(a) == _has_data(b)
    else:
        is_tensor = isinstance(a, SavedTensor) or isinstance(b, SavedTensor)
        kind, is_same = "dtype" if is_tensor else "values", not is_tensor and _spelled(a) == _spelled(b)
    return None if is_same else CheckpointDifference(name, kind, _largest_gap(a, b), _text(name, a), _text(name, b))


def _spelled(value: object) -> str:
    """Equal for equal values, NaN included."""
    if isinstance(value, Placeholder):
        return f"{value.name}({', '.join(map(_spelled, value.args))})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelled, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(sorted(f'{_spelled(key)}: {_spelled(item)}' for key, item in value.items()))}}}"
    if isinstance(value, set):
        return f"{{{', '.join(sorted(map(_spelled, value)))}}}"
    return key_text(value) if isinstance(value, Global | SavedTensor) else repr(value)


def _text(name: str, leaf: object) -> str:
    if isinstance(leaf, str) and is_secret(name, leaf):
        return HIDDEN
    if isinstance(leaf, SavedTensor):
        return f"{'' if _has_data(leaf) else 'meta '}{leaf.dtype} {'x'.join(map(str, leaf.shape)) or 'scalar'}"
    return clip(hide_secrets(_spelled(leaf)), _SHOWN_CHARACTERS)


def _largest_gap(a: Any, b: Any) -> float | None:
    """Between two numbers, or two lists of them."""
    ours, theirs = (value if isinstance(value, list | tuple) else [value] for value in (a, b))
    numbers = all(type(item) is float or (type(item) is int and item.bit_length() < 1000) for item in (*ours, *theirs))
    if not numbers or len(ours) != len(theirs):
        return None
    gaps = [abs(one - other) for one, other in zip(ours, theirs, strict=True) if repr(one) != repr(other)]
    return math.inf if any(map(math.isnan, gaps)) else float(max(gaps, default=0))


def _compare_data(
    reader: Reader, pairs: list[tuple[str, Values, Values]], progress: Progress | None
) -> dict[str, float | None]:
    """The largest gap in each pair whose bits or dtypes differ. None for a dtype that NumPy cannot read."""

    def compare(task: tuple[str, Values, Values, Block]) -> tuple[str, int, bool, float | None]:
        name, a, b, block = task
        ours, theirs = reader.read(a, block), reader.read(b, block)
        if a.dtype == b.dtype and np.array_equal(ours, theirs):
            return name, len(ours), True, None
        return name, len(ours), False, _largest_in(as_numbers(ours, a.dtype), as_numbers(theirs, b.dtype))

    largest: dict[str, float | None] = {}
    done, total = 0, sum(a.nbytes for _, a, _ in pairs)
    tasks = ((name, a, b, block) for name, a, b in pairs for block in blocks(a, b))
    for name, nbytes, is_same, gap in reader.in_order(compare, tasks):
        if not is_same:
            largest[name] = gap if gap is None else max(gap, largest.get(name) or 0.0)
        done += nbytes
        if progress:
            progress("comparing", done, total)
    return largest


def _largest_in(ours: Any, theirs: Any) -> float | None:
    """Infinite where only one of two values is NaN."""
    if ours is None or theirs is None:
        return None
    largest = 0.0
    # In short stretches, since the wide copies take up to sixteen times the bytes.
    for at in range(0, len(ours), 2**16):
        with np.errstate(all="ignore"):
            a, b = (part[at : at + 2**16].astype(np.result_type(part, np.float64)) for part in (ours, theirs))
            gaps = np.abs(a - b)
        if np.isnan(gaps).any():
            gaps[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
            gaps[np.isnan(gaps)] = math.inf
        largest = max(largest, float(gaps.max()))
    return largest


def _verdict(result: CheckpointDiff) -> str:
    compared = f"{result.compared:,} tensors and values" if result.compared != 1 else "1 entry"
    if result.identical:
        return f"They are identical: {compared}, bit for bit."
    kinds = [item.kind for item in result.differences]
    counts = ", ".join(f"{kinds.count(kind):,} {words}" for kind, words in _KINDS.items() if kind in kinds)
    return f"They have {counted(len(kinds), 'difference')} among {compared}: {counts}."
