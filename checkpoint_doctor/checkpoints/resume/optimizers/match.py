"""Matching saved optimizer state to a live optimizer's parameters, with the checks that torch leaves out."""

from collections import Counter
from typing import Any

import torch

from ....base.errors import MismatchError
from ....base.text import counted, listing
from ...formats.sections.pairing import distinct_weights, may_train
from ...index import SavedTensor, Section
from ...keys import unwrapped
from ...live.targets import OUTSIDE_PARAMETERS_KEY, key_of
from ...live.torch_internals import is_stock, optimized_parameters
from ...optimizer_kinds import COUNTER_KEYS, KINDS, PARAMETER_SHAPED_KEYS, OptimizerKind, saved_kind, saved_names
from ...tree import named_children
from ..job import Job
from .pairing import Pairing, Pairs, Shape, Slot, StateMatch, by_lone_shape, by_name, label, name_from_weights
from .regrouped import merged_groups

_REBUILD = "Build the optimizer as it was when saved"
_RESCUE = "or pass strict=False to restore each parameter that can be identified"


def stock_kind(optimizer: Any) -> OptimizerKind | None:
    """The kind of an optimizer whose state is made by torch's own code."""
    makers = [getattr(type(optimizer), name, None) for name in ("step", "_init_group")]
    if not all(maker is None or is_stock(maker, "torch.optim.") for maker in makers):
        return None
    stock = [cls for cls in type(optimizer).__mro__ if cls.__module__.startswith("torch.optim")]
    return KINDS.get(stock[0].__name__) if stock else None


def match_state(job: Job, optimizer: Any, saved: dict[str, Any], section: Section) -> StateMatch:
    groups, state = saved["param_groups"], saved["state"]
    _check_kind(optimizer, groups, state)
    pairing = pair_parameters(job, optimizer, saved, section)
    if job.strict and not pairing.is_unchanged:
        differences = "; ".join(_other_sizes(optimizer.param_groups, groups) + pairing.describe())
        raise MismatchError(f"{differences}. {_REBUILD}, {_RESCUE}")
    params = optimized_parameters(optimizer)
    ids = [saved_id for group in groups for saved_id in group["params"]]
    match = StateMatch(pairing, pairing.origins(len(optimizer.param_groups)))
    match.groups = merged_groups(optimizer, groups, pairing, match.origins)
    match.saved_positions = {params[ours.position]: theirs.position for ours, theirs in pairing.pairs.items()}
    entries = {param: state.get(ids[position]) for param, position in match.saved_positions.items()}
    kind = stock_kind(optimizer)
    if kind is not None and kind.name == "LBFGS" and not pairing.is_unchanged:
        # Its state is of all parameters as one vector.
        entries = {}
    shaped = PARAMETER_SHAPED_KEYS if kind else _parameter_shaped_keys(params, entries)
    for slot, param in zip(pairing.live, params, strict=True):
        name = slot.name or label(pairing.pairs[slot] if slot in pairing.pairs and pairing.pairs[slot].name else slot)
        if param not in entries:
            match.mismatched[name] = "has no saved state"
        elif entries[param] is not None:
            if why := _misfit(entries[param], slot.shape, shaped, kind):
                match.mismatched[name] = why
            else:
                match.entries[param] = name, match.groups[slot.group], entries[param]
        (match.restored if param in match.entries else match.fresh).append(name)
    if match.mismatched and job.strict:
        faults = listing((f"{name} {why}" for name, why in match.mismatched.items()), 3)
        raise MismatchError(f"{faults}. {_REBUILD}, with its parameters in the same order, {_RESCUE}")
    owned = set(ids)
    match.loose = {key: value for key, value in state.items() if key not in owned}
    match.orphans = _orphans(match, owned)
    if not pairing.is_unchanged:
        # A number that was no parameter's may be one's now.
        match.loose = {key: value for key, value in match.loose.items() if key not in match.orphans}
    return match


def report_match(job: Job, name: str, key: str, match: StateMatch) -> None:
    result, pairing = job.result, match.pairing
    result.restored_parameters += [f"{key}[{parameter}]" for parameter in match.restored]
    result.fresh_parameters += [f"{key}[{parameter}]" for parameter in match.fresh]
    result.mismatched_keys += [f"{key}[{parameter}]" for parameter in match.mismatched]
    result.unexpected_keys += [f"{key}[{label(slot)}]" for slot in pairing.lost]
    if pairing.is_unchanged:
        return
    job.note(
        f"{name} differs from the saved one ({'; '.join(pairing.describe()) or 'its order'}). "
        f"{len(match.restored):,} of its {counted(len(pairing.live), 'parameter')} got their state, and the rest start "
        "fresh."
    )
    if own := [number for number, origin in enumerate(match.origins) if origin is None]:
        job.note(f"These groups of {name} are not among the saved ones, and keep your settings: {listing(own)}.")
    if pairing.used_order:
        job.note(
            f"The file has no names for the parameters of {name}. Its state has the shapes of its model's weights, in "
            "their order, and was named after those."
        )
    nameless = {slot.shape for slot in pairing.lost if not slot.name}
    lost = {slot.shape for slot in pairing.lost}
    if doubtful := [label(slot) for slot in pairing.gained if slot.shape in (nameless if slot.name else lost)]:
        job.warn(
            f"{listing(doubtful, 3)} of {name} start fresh. The file has state of the same shape, but does not show "
            "whose it is. To keep it, resume once with the optimizer as it was, and save with save_checkpoint, which "
            "records the names."
        )


def _other_sizes(live: list[dict[str, Any]], saved: list[dict[str, Any]]) -> list[str]:
    if len(live) != len(saved):
        return [f"it has {counted(len(saved), 'parameter group')} and this optimizer has {len(live)}"]
    sizes = [(len(theirs["params"]), len(ours["params"])) for theirs, ours in zip(saved, live, strict=True)]
    texts = [
        f"group {number} has {counted(theirs, 'parameter')} in the file and {ours} here"
        for number, (theirs, ours) in enumerate(sizes)
        if theirs != ours
    ]
    return [listing(texts, 3)] if texts else []


def _orphans(match: StateMatch, ids: set[object]) -> list[object]:
    """An optimizer may keep state of its own under a name. An orphan has a parameter's kind of key, or its entries."""
    id_types = {int, *map(type, ids)}
    layouts = {frozenset(entry) for _, _, entry in match.entries.values() if isinstance(entry, dict)}
    return [
        key
        for key, value in match.loose.items()
        if isinstance(value, dict) and value and (type(key) in id_types or frozenset(value) in layouts)
    ]


def _parameter_shaped_keys(params: list[torch.Tensor], entries: dict[torch.Tensor, Any]) -> frozenset[str]:
    """A third-party optimizer may keep a flat selection under a familiar name. Its matrices' state gives that away."""
    shapes = {param: tuple(param.shape) for param in params if not torch.nn.parameter.is_lazy(param)}
    # State in the shape of some other parameter is a sign of a changed order, and no excuse.
    known_shapes = set(shapes.values())
    irregular = {"step_size", "sum"}
    for param, entry in entries.items():
        if param not in shapes or not isinstance(entry, dict):
            continue
        for key, value in entry.items():
            is_tensor = isinstance(value, SavedTensor | torch.Tensor)
            if is_tensor and len(value.shape) == 1 < param.dim() and tuple(value.shape) not in known_shapes:
                irregular.add(key)
    return PARAMETER_SHAPED_KEYS - irregular


def _misfit(
    entry: object, shape: tuple[int, ...] | None, shaped: frozenset[str], kind: OptimizerKind | None
) -> str | None:
    if kind is not None and kind.name == "LBFGS":
        return None
    if kind is not None and not (isinstance(entry, dict) and (not entry or kind.state_keys <= set(entry))):
        return f"has saved state that lacks {listing(sorted(kind.state_keys)) or 'its entries'}"
    if shape is None:
        # A lazy parameter whose weights this call does not restore.
        return None
    expected = dict.fromkeys(shaped, shape)
    if kind is not None and len(shape) > 1:
        expected |= {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, shape[-1])}
    for key, value in entry.items() if isinstance(entry, dict) else ():
        is_tensor = isinstance(value, SavedTensor | torch.Tensor)
        if (
            kind is not None
            and key in kind.state_keys
            and not (is_tensor or (key in COUNTER_KEYS and isinstance(value, int | float)))
        ):
            return f"has a saved {key} that is not a tensor"
        if not is_tensor or tuple(value.shape) == expected.get(key, tuple(value.shape)):
            continue
        # Other optimizers may keep a norm, a factor or a flat block under a familiar name.
        if kind is not None or (len(value.shape) == len(shape) and 1 not in value.shape):
            return f"has shape {list(shape)} here, and its saved {key} has {list(value.shape)}"
    return None


def _check_kind(optimizer: Any, groups: list[dict[str, Any]], state: dict[object, object]) -> None:
    if not groups:
        return
    settings, live_settings = set(groups[0]), optimizer.param_groups[0]
    entries = (state.get(saved_id) for group in groups for saved_id in group["params"])
    keys = set(next((entry for entry in entries if isinstance(entry, dict) and entry), ()))
    theirs, ours = saved_kind(settings, keys), stock_kind(optimizer)
    if ours is not None:
        fits = ours.settings <= settings and (not keys or ours.state_keys <= keys) and theirs in (None, ours)
    else:
        defaults = set(getattr(optimizer, "defaults", ()))
        telling = theirs.settings | ({"amsgrad"} & settings) if theirs else set()
        fits = 2 * len(defaults - settings) <= len(defaults) and telling <= set(live_settings)
    name = theirs.name if theirs else "another kind of optimizer"
    # In recent versions one setting is all that tells Adam from AdamW, and loading would overwrite it.
    decoupled = groups[0].get("decoupled_weight_decay")
    if theirs is KINDS["Adam"] and decoupled is not None:
        name = "AdamW" if decoupled else "Adam"
        if any(group.get("weight_decay") for group in groups):
            fits = fits and live_settings.get("decoupled_weight_decay", decoupled) == decoupled
    if not fits:
        raise MismatchError(f"it was saved by {name}, and this is {type(optimizer).__name__}. {_REBUILD}")


def pair_parameters(job: Job, optimizer: Any, saved: dict[str, Any], section: Section) -> Pairing:
    live, theirs = _live_slots(job, optimizer), _saved_slots(job, saved, section)
    same_sizes = [len(group["params"]) for group in optimizer.param_groups] == [
        len(group["params"]) for group in saved["param_groups"]
    ]
    in_place = dict(zip(live, theirs, strict=False))
    pairs = by_name(live, theirs)
    known = {slot.name for slot in live if slot.name}
    if known:
        known |= set(map(unwrapped, job.parameter_names.values()))
    if known.isdisjoint(slot.name for slot in theirs):
        # With no name in common the model was renamed as a whole, or one side has none.
        for slot in theirs:
            slot.name = None
    has_names = any(slot.name for slot in theirs)
    stayed = same_sizes and all(in_place[ours] is other for ours, other in pairs.items())
    if stayed and not _has_shifted(job, in_place, known):
        return Pairing(live, theirs, in_place, is_unchanged=True)
    weights, used_order = _saved_weights(job), False
    if not has_names and any(slot.name in weights for slot in live):
        used_order = name_from_weights(theirs, live, weights)
        pairs = by_name(live, theirs)
    pairing = Pairing(live, theirs, pairs, False, used_order)
    pairs |= by_lone_shape(pairing.gained, pairing.lost, _rivals(job, pairing, weights))
    # Within a group only saved names may change the order. Without them, that is a misfit as it is to torch.
    pairing.is_unchanged = (
        has_names and same_sizes and len(pairs) == len(live) and all(a.group == b.group for a, b in pairs.items())
    )
    return pairing


def _has_shifted(job: Job, in_place: Pairs, live_names: set[str]) -> bool:
    """Whether groups of unchanged sizes hold other parameters than they did. A layer that was only resized does not."""
    for ours, theirs in in_place.items():
        # A strict load takes a name that the model no longer has for an old name of the same parameter.
        is_another = theirs.name in live_names or not job.strict
        if ours.name and theirs.name and ours.name != theirs.name and is_another:
            return True
    if job.strict:
        return False
    misfits = {ours: theirs for ours, theirs in in_place.items() if theirs.shape not in (None, ours.shape)}
    misfits = {ours: theirs for ours, theirs in misfits.items() if ours.shape is not None and not theirs.name}
    if not misfits:
        return False
    weights = _saved_weights(job)
    if any(ours.name in weights for ours in in_place):
        return any(weights.get(ours.name or "") != theirs.shape for ours, theirs in misfits.items())
    return not {ours.shape for ours in misfits}.isdisjoint(theirs.shape for theirs in misfits.values())


def _rivals(job: Job, pairing: Pairing, weights: dict[str, Shape]) -> set[Shape | None]:
    claimed = {slot.name for pair in pairing.pairs.items() for slot in pair}
    live_weights = {unwrapped(name): _shape_of(job, param) for param, name in job.parameter_names.items()}
    rivals: set[Shape | None] = set()
    for side in (weights, live_weights):
        counts = Counter(shape for name, shape in side.items() if name not in claimed)
        rivals |= {shape for shape, count in counts.items() if count > 1}
    if any(slot.name in weights for slot in pairing.live):
        # A weight that the file's model lacks is new.
        rivals |= {slot.shape for slot in pairing.gained if slot.name and slot.name not in weights}
    return rivals


def _live_slots(job: Job, optimizer: Any) -> list[Slot]:
    slots: list[Slot] = []
    for number, group in enumerate(optimizer.param_groups):
        names = group.get("param_names") or [job.parameter_names.get(param) for param in group["params"]]
        for param, name in zip(group["params"], names, strict=True):
            slots.append(Slot(number, len(slots), _bare(name), _shape_of(job, param)))
    return slots


def _saved_slots(job: Job, saved: dict[str, Any], section: Section) -> list[Slot]:
    recorded = job.index.parameter_names(section)
    outside = named_children(named_children(job.index.root).get(OUTSIDE_PARAMETERS_KEY))
    slots: list[Slot] = []
    for number, group in enumerate(saved["param_groups"]):
        for saved_id, name in zip(group["params"], saved_names(group, number, recorded), strict=True):
            entry = saved["state"].get(saved_id)
            like = [value for key, value in named_children(entry).items() if key in PARAMETER_SHAPED_KEYS]
            like.insert(0, outside.get(key_of(section.key, len(slots))))
            shapes = [tuple(value.shape) for value in like if isinstance(value, SavedTensor | torch.Tensor)]
            slots.append(Slot(number, len(slots), _bare(name), next(iter(shapes), None)))
    return slots


def _saved_weights(job: Job) -> dict[str, Shape]:
    """What may be a parameter in the file's model. Empty where it has several, and this call restores none of them."""
    models = job.index.with_role("model")
    if len(models) > 1:
        models = [section for section in models if section.key == job.result.restored.get("model")]
    weights = {unwrapped(key): value for section in models for key, value in distinct_weights(section).items()}
    return {
        name: item.shape for name, item in weights.items() if name not in job.buffer_names and may_train(name, item)
    }


def _bare(name: object) -> str | None:
    return unwrapped(name) if isinstance(name, str) else None


def _shape_of(job: Job, param: torch.Tensor) -> Shape | None:
    """None for a lazy parameter whose weights this call does not restore."""
    return job.lazy_shapes.get(param) if torch.nn.parameter.is_lazy(param) else tuple(param.shape)
