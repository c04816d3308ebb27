"""The float32 weights of a DeepSpeed checkpoint, out of the flat partitions of ZeRO's stages 1 to 3.

Under stages 1 and 2, each group's parameters lie end to end, and each rank has one stretch of that. Under stage 3 each
parameter is padded and cut evenly, and a rank's pieces lie end to end.
"""

import re
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...base.errors import DamagedError, UnreadableError
from ...base.memory import rounded_up
from ...base.results import Change, Dropped, Mended
from ..formats.pickles.tensor_calls import sizes
from ..index import DenseTensor, Index, SavedTensor, Section
from ..tree import as_mapping
from .casting import CAST_DTYPES
from .values import Shape, Values, values_of

_MODEL_FILE = re.compile(r"(zero_pp_rank_\d+_)?mp_rank_00_model_states")
_EXPERT_KEYS = ("ds_autoep_layers", "autoep_layers")


def partitions(index: Index) -> list[Section]:
    """In the order of the ranks."""
    return [section for section in index.with_role("optimizer") if section.is_partitioned]


def can_merge(index: Index) -> bool:
    """Whether it is a DeepSpeed folder of one model, which no pipeline or tensor parallelism cut, under ZeRO."""
    if index.format != "deepspeed" or "model" in index.root:
        return False
    stems = [stem for stem in index.root if stem.endswith("_states")]
    is_stage_3 = any(stem.startswith("zero_pp_rank") and stem.endswith("model_states") for stem in stems)
    return all("mp_rank_00_" in stem for stem in stems) and (is_stage_3 or bool(partitions(index)))


def merged(index: Index, result: Mended) -> Index:
    """An index of the one state dict that DeepSpeed's zero_to_fp32.py would write."""
    files = [as_mapping(tree) or {} for stem, tree in index.root.items() if _MODEL_FILE.fullmatch(stem)]
    ranks = [as_mapping(section.node) or {} for section in partitions(index)]
    if not ranks:
        raise UnreadableError(
            "under ZeRO stage 3 the weights are in the files *_optim_states.pt, and it has none. Copy those too"
        )
    try:
        weights = _weights(files, ranks)
        left_out = [key for key in files[0]["module"] if key not in weights]
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise UnreadableError(
            f"its files are in a layout of DeepSpeed's that is not known here ({error!r}). Merge it with the "
            "zero_to_fp32.py in its folder"
        ) from None
    result.changed.append(
        Change("", f"Its float32 weights were merged from the ZeRO partitions of {len(ranks)} ranks.")
    )
    result.dropped += [Dropped(key, "It is neither a parameter nor a buffer.") for key in left_out]
    reason = "Only DeepSpeed can load it, with engine.load_checkpoint(). Keep the source to continue the run."
    result.dropped.append(Dropped("the optimizer and the engine's state", reason))
    return replace(index, root=weights, sections=[Section("model", (), weights, weights)])


def _weights(files: list[dict[Any, Any]], ranks: list[dict[Any, Any]]) -> OrderedDict[str, SavedTensor]:
    first, is_stage_3 = files[0], "fp32_flat_groups" in ranks[0]
    counts = ranks[0]["partition_count"]
    has_experts = any(first.get(key) for key in _EXPERT_KEYS)
    if has_experts or set(counts if isinstance(counts, list) else [counts]) != {len(ranks)}:
        raise UnreadableError(
            f"it has the partitions of {len(ranks)} ranks, and not all of its parameters are spread over just those. "
            "Remove any file of an earlier save. For expert parallelism, use DeepSpeed's ds_to_universal.py"
        )
    buffers = set(first["buffer_names"])
    weights: OrderedDict[str, SavedTensor] = OrderedDict(
        (name, _as_float32(name, tensor)) for name, tensor in first["module"].items() if name in buffers
    )
    for name, shape in (first.get("frozen_param_shapes") or {}).items():
        fragments = [file["frozen_param_fragments"][name] for file in files]
        frozen = _joined(name, sizes(shape), fragments, 0) if is_stage_3 else fragments[0]
        weights[name] = _as_float32(name, frozen)
    groups = [{name: sizes(shape) for name, shape in group.items()} for group in first["param_shapes"]]
    for values in _stage_3(groups, ranks) if is_stage_3 else _stages_1_and_2(groups, ranks):
        weights[values.name] = _as_float32(values.name, values)
    for name, tied_to in dict(first["shared_params"]).items():
        if tied_to in weights:
            weights[name] = weights[tied_to]
    return weights


def _stages_1_and_2(groups: list[dict[str, Shape]], ranks: list[dict[Any, Any]]) -> Iterator[Values]:
    paddings = ranks[0].get("param_alignment_paddings") or [[0] * len(group) for group in groups]
    by_group = zip(*(rank["single_partition_of_fp32_groups"] for rank in ranks), strict=True)
    for group, group_paddings, runs in zip(groups, paddings, by_group, strict=True):
        at = 0
        for (name, shape), padding in zip(group.items(), group_paddings, strict=True):
            values = _joined(name, shape, list(runs), at)
            yield values
            at += values.numel + padding
        # A group is padded to twice the number of ranks, and some releases save the padding.
        _check_all_used(*(rounded_up(count, 2 * len(ranks)) for count in (at, sum(run.numel for run in runs))))


def _stage_3(groups: list[dict[str, Shape]], ranks: list[dict[Any, Any]]) -> Iterator[Values]:
    by_rank, at = [rank["fp32_flat_groups"] for rank in ranks], 0
    for name, shape in (item for group in groups for item in group.items()):
        share = rounded_up(SavedTensor("float32", shape).numel, len(ranks)) // len(ranks)
        yield _joined(name, shape, [piece for runs in by_rank for piece in _stretch(runs, at, share)], 0)
        at += share
    for runs in by_rank:
        _check_all_used(at, sum(run.numel for run in runs))


def _check_all_used(used: int, saved: int) -> None:
    if used != saved:
        raise DamagedError(f"its parameters take {used:,} values of a partition that has {saved:,}")


def _stretch(runs: list[DenseTensor], start: int, count: int) -> Iterator[DenseTensor]:
    """Views of `count` elements from `start`, of these flat tensors end to end."""
    for run in runs:
        (size,), (step,) = run.shape, run.stride
        low, high = max(start, 0), min(start + count, size)
        if low < high:
            yield replace(run, shape=(high - low,), offset=run.offset + low * step)
        start -= size


def _joined(name: str, shape: Shape, runs: list[DenseTensor], start: int) -> Values:
    values, at = Values(runs[0].dtype if runs else "float32", shape, name, [], is_flat=True), 0
    for piece in _stretch(runs, start, values.numel):
        if piece.dtype != values.dtype:
            raise ValueError("the ranks' dtypes differ")
        values.chunks.append(((at,), piece))
        at += piece.numel
    _check_all_used(values.numel, at)
    return values


def _as_float32(name: str, tensor: Values | DenseTensor) -> SavedTensor:
    return replace(values_of(tensor, name), dtype="float32") if tensor.dtype in CAST_DTYPES else tensor
