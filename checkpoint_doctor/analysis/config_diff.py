"""How one run's model and optimizers are set up differently from another's, and what each change costs."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..base.text import counted, format_size, listing
from ..recording.events import Setting, Setup, StateLoad
from ..recording.memory_events import (
    ACTIVATIONS,
    GRADIENTS,
    OPTIMIZER_STATE,
    PARAMETERS,
    TEMPORARIES,
    TRAINING,
    ModelMakeup,
    OptimizerLoad,
    OptimizerMakeup,
    SavePeak,
    TrainingConfig,
    UnusedState,
)
from ..recording.reader import Process
from .advice import DETACHED_FIX, MOVE_FIRST_FIX, PLAN_FOR_IT, SAVE_FIX, TIES_FIX
from .memory_diff.subtraction import bytes_in, costly_save
from .processes import checkpoint_loads, noticeable_bytes

NEEDED_LATER = "needed-later"

_EVERYTHING = (PARAMETERS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, TEMPORARIES)
_STEP = (GRADIENTS, ACTIVATIONS, TEMPORARIES)
_SAME_PATH = "Set the model up by the same code on both paths, and load the state into it last."
_RATES = ("lr", "initial_lr")
Group = dict[str, Setting]


@dataclass(frozen=True)
class ConfigChange:
    code: str
    # A sentence, without its capital and its full stop.
    what: str
    fix: str
    location: str | None = None
    # The categories of a ledger whose difference it accounts for.
    explains: tuple[str, ...] = ()
    # Its own size, where the set-up alone shows that.
    bytes: int | None = None
    # It may well be meant, so it matters only where it costs memory.
    is_doubtful: bool = False
    holder: str | None = None
    # Further sentences, without the last full stop. A cause in a table has only `what`.
    details: str = ""


@dataclass(frozen=True)
class RunPair:
    """A run, and the baseline that it is set against. A run that is judged by itself has an empty one."""

    run: Process
    baseline: Process = field(default_factory=Process)
    run_name: str = "the resumed run"
    baseline_name: str = "the fresh run"

    def versus(self, in_run: object, in_baseline: object) -> str:
        return f"{in_run} in {self.run_name}, and {in_baseline} in {self.baseline_name}"

    def models(self) -> list[ModelMakeup]:
        configs = self.run.last(TrainingConfig), self.baseline.last(TrainingConfig)
        return [config.model for config in configs if config and config.model]

    def optimizers(self) -> list[tuple[OptimizerMakeup, OptimizerMakeup]]:
        """Each of the run's that has a like one in the baseline, with that one."""
        mine, theirs = self.run.last(TrainingConfig), self.baseline.last(TrainingConfig)
        if mine is None or theirs is None:
            return []
        pairs, others = [], [item for item in theirs.optimizers if item.has_stepped]
        for optimizer in mine.optimizers:
            alike = [other for other in others if (other.kind, other.elements) == (optimizer.kind, optimizer.elements)]
            if not alike and len(mine.optimizers) == 1:
                alike = [other for other in others if other.kind == optimizer.kind]
            if alike:
                pairs.append((optimizer, alike[0]))
                others.remove(alike[0])
        return pairs


def changes_between(pair: RunPair) -> list[ConfigChange]:
    """Where several could account for the same bytes, the likeliest comes first."""
    in_baseline = {replace(change, location=None) for change in broken_optimizers(pair.baseline)}
    broken = [change for change in broken_optimizers(pair.run) if replace(change, location=None) not in in_baseline]
    settings = list(overwritten_settings(pair))
    if not any(change.explains for change in settings):
        settings += _other_settings(pair)
    later = [] if broken else list(_trained_later(pair))
    changes = [*broken, *_model_changes(pair, bool(later)), *_state_changes(pair, bool(later)), *settings]
    return [*later, *_save_in_one_run(pair), *sorted(changes, key=lambda change: change.is_doubtful)]


def _trained_later(pair: RunPair) -> Iterator[ConfigChange]:
    """More of the same parameters get updates, as where a head, a backbone or a discriminator joins in later.

    A resume that forgets to freeze looks the same. So where the baseline froze them or kept them from its optimizer,
    the checkpoint must show that they trained before it was saved.
    """
    if len(pair.models()) < 2:
        return
    mine, theirs = pair.models()
    if not mine.updated_elements or theirs.updated_elements is None or mine.updated_elements <= theirs.updated_elements:
        return
    is_same_model = (mine.elements, mine.dtypes) == (theirs.elements, theirs.dtypes)
    more_weights = bytes_in(pair.run, TRAINING, PARAMETERS) - bytes_in(pair.baseline, TRAINING, PARAMETERS)
    if not is_same_model and abs(more_weights) > noticeable_bytes(pair.baseline):
        return
    is_thawed = mine.elements - mine.trained_elements < theirs.elements - theirs.trained_elements
    is_set_up_otherwise = is_thawed or any(own.elements != other.elements for own, other in pair.optimizers())
    if is_set_up_otherwise and not _loaded_all_its_state(pair.run):
        return
    names = [name for name in theirs.not_updated if name not in mine.not_updated] if is_same_model else []
    such_as = f", such as `{names[0]}`," if names else ""
    yield ConfigChange(
        NEEDED_LATER,
        f"{mine.updated_elements - theirs.updated_elements:,} parameters{such_as} train in {pair.run_name}, and not "
        f"yet in {pair.baseline_name}'s first steps",
        PLAN_FOR_IT,
        explains=_EVERYTHING[1:],
        is_doubtful=True,
        details="The checkpoint has their state, so they trained before it was saved" if is_set_up_otherwise else "",
    )


def _loaded_all_its_state(process: Process) -> bool:
    def state_bytes(config: TrainingConfig) -> int:
        return sum(sum(places.values()) for item in config.optimizers for places in item.state_places.values())

    configs = process.all(TrainingConfig)
    at_first = max((state_bytes(config) for config in configs if config.step == 0), default=0)
    return bool(process.all(OptimizerLoad)) and at_first >= state_bytes(configs[-1]) > 0


def _save_in_one_run(pair: RunPair) -> Iterator[ConfigChange]:
    if pair.baseline.last(TrainingConfig) and not pair.baseline.last(SavePeak) and (found := costly_save(pair.run)):
        save = found[0]
        what = f"only {pair.run_name} saves within the measured steps, and the save at {save.location} copies the state"
        yield ConfigChange("save-peak", what, SAVE_FIX, save.made_at or save.location, _STEP, is_doubtful=True)


def _last_state_load(process: Process, target: str) -> str | None:
    """The line of the last load_state_dict of a "model" or an "optimizer", or else of the last load."""
    places = [use.location for use in process.all(StateLoad) if use.target == target]
    places = places or [load.location for load in checkpoint_loads(process)]
    return places[-1] if places else None


def broken_optimizers(process: Process) -> Iterator[ConfigChange]:
    """What one run shows by itself."""
    yield from map(_unused_state, process.all(UnusedState))
    config = process.last(TrainingConfig)
    for optimizer in config.optimizers if config else ():
        if optimizer.orphan_bytes:
            yield ConfigChange(
                "orphan-state",
                f"{optimizer.kind} holds {format_size(optimizer.orphan_bytes)} of state that belongs to none of its "
                f"parameters ({counted(optimizer.orphan_entries, 'key')} of `state`), and that no step will use",
                'Before loading, drop the entries of the saved "state" whose keys are in none of its "param_groups". '
                "If parameters were replaced after the load, build the optimizer after that.",
                _last_state_load(process, "optimizer"),
                (OPTIMIZER_STATE,),
                optimizer.orphan_bytes,
            )
        if optimizer.detached_bytes and config and config.model and config.model.unstepped_bytes:
            yield ConfigChange(
                "state-detached",
                f"{optimizer.kind} steps {format_size(optimizer.detached_bytes)} of tensors that the model no longer "
                "uses",
                DETACHED_FIX,
                _last_state_load(process, "model"),
                _EVERYTHING,
                details=f"{format_size(config.model.unstepped_bytes)} of the model's parameters get gradients but are "
                "in no optimizer, so they do not train",
            )


def _unused_state(unused: UnusedState) -> ConfigChange:
    where = f" in `{unused.holder}`" if unused.holder else ""
    fate = f"stays unused{where}" if unused.kept_bytes else "is dropped before the first step"
    return ConfigChange(
        "state-lost",
        f"the optimizer state loaded at {unused.location} {fate}",
        "Load into the optimizer that steps, after it is built. load_state_dict replaces `state`, so a wrapper must "
        "give the new one to its inner optimizer.",
        unused.location,
        (OPTIMIZER_STATE,) if unused.kept_bytes else (),
        unused.kept_bytes or None,
        holder=unused.holder,
        details=f"Another optimizer, {unused.built_by}, began with none and built {format_size(unused.built_bytes)} "
        "anew for the same parameters, so the saved state is lost",
    )


def _state_changes(pair: RunPair, trains_later: bool) -> Iterator[ConfigChange]:
    location = _last_state_load(pair.run, "optimizer")
    # State that only follows its parameters is part of that change.
    same_devices = len({frozenset(model.devices) for model in pair.models()}) < 2
    same_dtypes = len({frozenset(model.dtypes) for model in pair.models()}) < 2
    for mine, theirs in pair.optimizers():
        if mine.elements != theirs.elements and not (trains_later or _trains_other_parameters(pair)):
            yield ConfigChange(
                "model-changed",
                f"{mine.kind} has {pair.versus(f'{mine.elements:,} parameters', f'{theirs.elements:,}')}",
                "Build the model, freeze its parts and build the optimizer by the same code on both paths.",
                location,
                (OPTIMIZER_STATE, TEMPORARIES),
                # Frozen parameters in an optimizer cost nothing, but they make a load raise.
                is_doubtful=mine.has_stepped or _is_loaded(pair.run, mine),
            )
        if same_devices and (moved := _keys_that_differ(mine.state_places, theirs.state_places)):
            places = ["on " + listing(side.state_places[moved[0]]) for side in (mine, theirs)]
            yield ConfigChange(
                "state-moved",
                f"{mine.kind}'s state ({listing(moved)}) is {pair.versus(*places)}",
                f"{MOVE_FIRST_FIX} For state that is offloaded on purpose, copy the saved values into the offloaded "
                "buffers instead.",
                location,
                (OPTIMIZER_STATE, TEMPORARIES),
                sum(sum(mine.state_places[key].values()) for key in moved),
            )
        if same_dtypes and (cast := _keys_that_differ(mine.state_dtypes, theirs.state_dtypes)):
            dtypes = [listing(side.state_dtypes[cast[0]]) for side in (mine, theirs)]
            yield ConfigChange(
                "optimizer-state-cast",
                f"{mine.kind}'s state ({listing(cast)}) is {pair.versus(*dtypes)}",
                "load_state_dict casts state to its parameter's dtype. Cast it back after the load, or use "
                "safe_resume(), which keeps the dtypes of an optimizer that has its own.",
                location,
                (OPTIMIZER_STATE, TEMPORARIES),
            )
        if (idle := mine.idle_bytes - theirs.idle_bytes) > noticeable_bytes(pair.baseline):
            yield ConfigChange(
                "orphan-state",
                f"{mine.kind} holds {format_size(idle)} of state for parameters that got no gradient in the measured "
                f"steps, which {pair.baseline_name} does not",
                "If those parameters are now frozen, drop their entries from the saved state before loading it.",
                location,
                (OPTIMIZER_STATE,),
                idle,
                is_doubtful=True,
            )


def _trains_other_parameters(pair: RunPair) -> bool:
    return len({(model.elements, model.trained_elements) for model in pair.models()}) > 1


def _is_loaded(process: Process, optimizer: OptimizerMakeup) -> bool:
    return any(load.identity == optimizer.identity for load in process.all(OptimizerLoad))


def _keys_that_differ(mine: dict[str, dict[str, int]], theirs: dict[str, dict[str, int]]) -> list[str]:
    return [key for key in mine if key in theirs and mine[key].keys() != theirs[key].keys()]


def _model_changes(pair: RunPair, trains_later: bool) -> Iterator[ConfigChange]:
    if len(pair.models()) < 2:
        return
    mine, theirs = pair.models()
    location = _last_state_load(pair.run, "model")
    for what, details, fix in () if trains_later else _parameter_changes(pair, mine, theirs):
        yield ConfigChange("model-changed", what, fix, location, _EVERYTHING, details=details)
    setups = pair.run.last(Setup), pair.baseline.last(Setup)
    for name, explains in (("optimizer", _EVERYTHING[2:]), ("autocast", _STEP), ("mode", _STEP), ("parallel", _STEP)):
        values = [setup.settings.get(name) if setup else None for setup in setups]
        if values[0] != values[1] and None not in values:
            subject = {"mode": "the model's mode", "parallel": "the parallel wrapper"}.get(name, name)
            yield ConfigChange("model-changed", f"{subject} is {pair.versus(*values)}", _SAME_PATH, location, explains)
    switches = mine.switches, theirs.switches
    if flipped := sorted((switches[0].keys() ^ switches[1].keys()) - {"training"}):
        states = ["on" if flipped[0] in side else "off" for side in switches]
        what = f"the modules' `{flipped[0]}` is {pair.versus(*states)}"
        if flipped[1:]:
            what += f", and they also differ in {listing(flipped[1:])}"
        yield ConfigChange("model-changed", what, _SAME_PATH, location, (ACTIVATIONS,), is_doubtful=True)


def _parameter_changes(pair: RunPair, mine: ModelMakeup, theirs: ModelMakeup) -> Iterator[tuple[str, str, str]]:
    """Each in words, with its details and its fix."""
    if len(mine.ties) < len(theirs.ties):
        names = next((names for names in theirs.ties if names not in mine.ties), theirs.ties[-1])
        yield (
            f"{' and '.join(f'`{name}`' for name in names[:3])} are one parameter in {pair.baseline_name}, but not in "
            f"{pair.run_name}",
            "",
            TIES_FIX,
        )
    elif mine.elements != theirs.elements:
        added = sorted({*mine.trained, *mine.frozen} - {*theirs.trained, *theirs.frozen})
        yield (
            f"the model has {pair.versus(f'{mine.elements:,} parameters', f'{theirs.elements:,}')}",
            f"Only {pair.run_name} has {listing(added, 3)}" if added else "",
            "Check that the resume path does not build a part twice, such as an adapter, or another size of model.",
        )
    elif mine.trained_elements != theirs.trained_elements:
        thawed = [name for name in mine.trained if name in theirs.frozen]
        frozen = [name for name in mine.frozen if name in theirs.trained]
        only = {pair.run_name: thawed, pair.baseline_name: frozen}
        yield (
            pair.versus(f"{mine.trained_elements:,} parameters train", f"{theirs.trained_elements:,}"),
            ". ".join(f"Only {run} trains {listing(names, 3)}" for run, names in only.items() if names),
            "A state dict does not say which parameters are frozen. Freeze the same ones on the resume path too, "
            "before the optimizer is built.",
        )
    is_split_otherwise = mine.elements == theirs.elements and mine.dtypes != theirs.dtypes
    if is_split_otherwise or mine.dtypes.keys() != theirs.dtypes.keys():
        yield (
            f"the parameters are {pair.versus(_sizes(mine.dtypes), _sizes(theirs.dtypes))}",
            "",
            "Give the dtype on the resume path too. assign=True and from_pretrained can take it from the file.",
        )
    if mine.devices.keys() != theirs.devices.keys():
        yield f"the parameters are on {pair.versus(listing(mine.devices), listing(theirs.devices))}", "", _SAME_PATH


def _sizes(dtypes: dict[str, int]) -> str:
    if len(dtypes) == 1:
        return next(iter(dtypes))
    return " with ".join(f"{format_size(nbytes)} of {name}" for name, nbytes in sorted(dtypes.items()))


class _Replaced(NamedTuple):
    key: str
    wanted: Setting
    saved: Setting
    is_doubtful: bool


def overwritten_settings(pair: RunPair) -> Iterator[ConfigChange]:
    """Those that the run's script chose, that its load replaced, and that its steps then used."""
    config = pair.run.last(TrainingConfig)
    partners = {mine.identity: theirs for mine, theirs in pair.optimizers()}
    for optimizer in config.optimizers if config else ():
        loads = [load for load in pair.run.all(OptimizerLoad) if load.identity == optimizer.identity]
        replaced = list(_replaced(optimizer, loads, partners.get(optimizer.identity))) if loads else []
        if not replaced:
            continue
        by_key = {item.key: item for item in reversed(replaced)}
        items = sorted(by_key.values(), key=lambda item: (item.is_doubtful, item.key))
        wanted = ", ".join(f"{item.key}={item.wanted!r}" for item in items)
        saved = ", ".join(f"{item.key}={item.saved!r}" for item in items)
        keys = ", ".join(f'"{item.key}"' for item in items)
        yield ConfigChange(
            "settings-overwritten",
            f"the load at {loads[-1].location} replaced {optimizer.kind}'s {wanted} with the saved {saved}",
            "To keep the script's values, put them into the saved param_groups before the load, or use "
            f"safe_resume(..., keep=[{keys}]).",
            loads[-1].location,
            (OPTIMIZER_STATE, TEMPORARIES) if any(map(_is_switch, items)) else (),
            is_doubtful=all(item.is_doubtful for item in items),
        )


def _is_switch(item: _Replaced) -> bool:
    """One that selects an implementation or turns state on, as fused, amsgrad and momentum=0 do."""
    return item.key not in (*_RATES, "weight_decay") and bool(item.wanted) != bool(item.saved)


def _replaced(
    optimizer: OptimizerMakeup, loads: list[OptimizerLoad], partner: OptimizerMakeup | None
) -> Iterator[_Replaced]:
    scheduled = {*optimizer.varying, *(partner.varying if partner else ())}
    groups = zip(loads[0].before, loads[-1].after, optimizer.groups, strict=False)
    for number, (before, after, used) in enumerate(groups):
        fresh = partner.groups[number] if partner and number < len(partner.groups) else None
        if fresh and "initial_lr" in fresh and "initial_lr" not in before and fresh["initial_lr"] == before.get("lr"):
            # The scheduler is built after the load, and keeps the saved initial rate.
            before = {**before, "initial_lr": fresh["initial_lr"]}
        for key, wanted in before.items():
            saved = after.get(key)
            # Under a scheduler, the saved rate is where the schedule had got to. A loop may set it before each step.
            is_scheduled = key in scheduled or (key == "lr" and ("initial_lr" in used or not optimizer.has_stepped))
            if is_scheduled or _same(wanted, saved) or not _same(saved, used.get(key)):
                continue
            is_default = key in loads[0].at_default
            if is_default and fresh is not None and _same(saved, fresh.get(key)):
                # The script leaves it to the checkpoint.
                continue
            is_doubtful = (is_default and fresh is None) or _may_be_a_schedule(key, wanted, saved, fresh)
            yield _Replaced(key, wanted, saved, is_doubtful)


def _may_be_a_schedule(key: str, wanted: Setting, saved: Setting, fresh: Group | None) -> bool:
    """A script may set its rate by hand now and then, and a plateau scheduler leaves no mark in the groups."""
    if key != "lr":
        return False
    is_higher = isinstance(saved, int | float) and isinstance(wanted, int | float) and saved > wanted
    return fresh is None or not is_higher


def _same(a: Setting, b: Setting) -> bool:
    """A switch that is None is as good as off."""
    return a == b or (a in (None, False) and b in (None, False))


def _other_settings(pair: RunPair) -> Iterator[ConfigChange]:
    """Switches that differ between the runs, whatever the reason. They can explain a difference in memory."""
    for mine, theirs in pair.optimizers():
        groups = zip(mine.groups, theirs.groups, strict=False)
        differing = {
            key: (value, other.get(key))
            for group, other in groups
            for key, value in group.items()
            if _is_switch(_Replaced(key, value, other.get(key), True))
        }
        if differing:
            sides = [listing(f"{key}={values[side]!r}" for key, values in differing.items()) for side in (0, 1)]
            yield ConfigChange(
                "settings-overwritten",
                f"{mine.kind} has {pair.versus(*sides)}",
                "Give the optimizer the same settings in both runs, and set them again after any load.",
                explains=(OPTIMIZER_STATE, TEMPORARIES),
                is_doubtful=True,
            )
