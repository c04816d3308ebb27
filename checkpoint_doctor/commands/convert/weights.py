"""convert's --dtype and --rename."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from ...base.dtypes import dtype_text, is_floating
from ...base.errors import UsageError
from ...base.results import Change, Mended
from ...base.text import counted, listing
from ...checkpoints.formats.readers.distributed_folder import FlatOptimizer
from ...checkpoints.index import CompoundTensor, DenseTensor, KeyPath, SavedTensor, Section, dotted
from ...checkpoints.rewrite.casting import CAST_DTYPES
from ...checkpoints.rewrite.trees import edited, values_by_path
from ...checkpoints.rewrite.values import Values, tie_of, values_of
from ...checkpoints.tree import as_mapping, rebuilt

_SHORT_NAMES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def checked_dtype(dtype: object) -> str:
    name = dtype_text(dtype).lower()
    if _SHORT_NAMES.get(name, name) not in CAST_DTYPES:
        raise UsageError(f"{dtype_text(dtype)!r} is not a dtype to cast to. Choose from: {', '.join(CAST_DTYPES)}.")
    return _SHORT_NAMES.get(name, name)


class Caster:
    """Casts the floating-point tensors of one section after another. Tied ones stay tied, across sections too."""

    def __init__(self, dtype: str, result: Mended) -> None:
        self._dtype, self._result = dtype, result
        self._cast: dict[Hashable, Values] = {}

    def cast(self, section: Section, state: Any) -> Any:
        edits: dict[KeyPath, Any] = {}
        counts: Counter[str] = Counter()
        left = []
        for path, tensor in values_by_path(state):
            if not isinstance(tensor, SavedTensor) or not is_floating(tensor.dtype) or tensor.dtype == self._dtype:
                continue
            name = dotted((*section.path, *path))
            if tensor.dtype in CAST_DTYPES and (values := _values(tensor, name)):
                edits[path] = self._cast.setdefault(tie_of(tensor), replace(values, dtype=self._dtype))
                counts[tensor.dtype] += 1
            else:
                left.append(name)
        for dtype, count in counts.items():
            change = f"{counted(count, 'tensor')} of {dtype} became {self._dtype}."
            self._result.changed.append(Change(section.key, change, noticed=True))
        if left:
            self._result.notes.append(f"Sparse, meta and 8-bit or smaller tensors are not cast: {listing(left, 3)}.")
        return edited(state, edits)


def _values(tensor: SavedTensor, name: str) -> Values | None:
    if isinstance(tensor, Values) or (isinstance(tensor, DenseTensor) and tensor.storage):
        return values_of(tensor, name)
    if isinstance(tensor, CompoundTensor) and tensor.kind == "chunked":
        return Values(tensor.dtype, tensor.shape, name, tensor.parts["chunks"])
    return None


class Renamer:
    """Changes the start of parameters' names. The first rule that fits a name applies."""

    def __init__(self, rules: Mapping[str, str], result: Mended) -> None:
        self._rules, self._result = dict(rules), result
        self._unused = dict(rules)
        self._some_keys: list[str] = []

    def weights(self, section: Section, state: Any) -> Any:
        mapping = as_mapping(state)
        if mapping is None:
            return state
        renamed = rebuilt(mapping, ((self.name(key), value) for key, value in mapping.items()))
        if len(renamed) < len(mapping):
            ((name, _),) = Counter(map(self.name, mapping)).most_common(1)
            raise UsageError(f"renaming would give two of its tensors the name {name!r}")
        self._some_keys += list(mapping)[:3]
        for old, count in Counter(map(self._rule_for, mapping)).items():
            if old is not None:
                self._unused.pop(old, None)
                change = f"{old!r} became {self._rules[old]!r} at the start of {counted(count, 'key')}."
                self._result.changed.append(Change(section.key, change, noticed=True))
        if versions := as_mapping(getattr(mapping, "_metadata", None)):
            # Its keys are the modules' names. A renamed one wins over a wrapper's that it comes to share a name with.
            in_order = sorted(versions, key=lambda module: self._rule_for(f"{module}.") is not None)
            vars(renamed)["_metadata"] = rebuilt(
                versions, ((self.name(f"{module}.".lstrip(".")).rstrip("."), versions[module]) for module in in_order)
            )
        return renamed

    def optimizer(self, section: Section) -> Any:
        """Some name their parameters, and must go on naming the same ones."""
        if isinstance(section.node, FlatOptimizer):
            split = ((key.partition("."), value) for key, value in section.node.flat.items())
            return {f"{table}.{self.name(name)}": value for (table, _, name), value in split}
        if as_mapping(section.node) is None or section.is_partitioned:
            return section.node
        groups = [
            group | {key: self.names(group[key]) for key in ("params", "param_names") if key in group}
            for group in section.state["param_groups"]
        ]
        state = {self.name(key): entry for key, entry in section.state["state"].items()}
        return section.state | {"state": state, "param_groups": groups}

    def names(self, names: Any) -> Any:
        """Of lists and dicts of names, at any depth."""
        if isinstance(names, dict):
            return {key: self.names(value) for key, value in names.items()}
        return [self.names(name) for name in names] if isinstance(names, list) else self.name(names)

    def name(self, key: Any) -> Any:
        old = self._rule_for(key)
        return key if old is None else self._rules[old] + key[len(old) :]

    def _rule_for(self, key: object) -> str | None:
        return next((old for old in self._rules if isinstance(key, str) and key.startswith(old)), None)

    def check_all_used(self) -> None:
        for old in self._unused:
            keys = listing(self._some_keys, 3)
            raise UsageError(f"no key of its weights begins with {old!r}. They are like: {keys}")
