"""Puts each loss into words: what differs, why, and the fix."""

from dataclasses import dataclass

from ...base.findings import Finding, finding
from ...base.results import Lost
from ...base.text import counted, quoted
from ...recording.events import Place
from ...recording.state_events import MODULE, OPTIMIZER, SCALER, SCHEDULER, Value
from ..training_state import differs_in
from . import causes, state
from .causes import Cause, CauseFinder
from .state import Mismatch, ValuePair

_HAS_STATE_DICT = (MODULE, OPTIMIZER, SCHEDULER, SCALER)
_NAMED_OTHERS = 3
_STRUCTURE = {
    state.DETACHED: (
        "No optimizer steps {name} in the resumed run",
        "The optimizer holds the tensors that the model had earlier, so these never train.",
        "Build the optimizer after that line, or load by copying: load_state_dict without assign=True.",
    ),
    state.OTHER_OPTIMIZER: (
        "In the resumed run, {name} is an optimizer that never steps",
        "The scheduler sets the rates of that optimizer, so training no longer follows the schedule.",
        "Point the scheduler at the optimizer that trains. One that is unpickled, or that is inside a wrapper's "
        "state dict, brings a copy of its optimizer along: save and load its own state_dict() instead.",
    ),
    state.TIES: (
        "The resume changed whether {name} is tied to another parameter",
        "Parameters that are not one tensor get different updates, and drift apart.",
        "Load by copying, without assign=True. Or tie the weights again after the load, and then build the optimizer.",
    ),
    state.TRAINABLE: (
        "The resume changed whether {name} trains",
        "The two runs train different parameters. No checkpoint holds requires_grad.",
        "Freeze and unfreeze the same parameters when resuming, before building the optimizer.",
    ),
    state.DTYPE: (
        "The resume changed the dtype of {name}",
        "The resumed run trains in another precision.",
        "Build the model in the same dtype, and load by copying, without assign=True.",
    ),
    state.REWRAPPED: (
        "The resumed run has {name} inside other wrappers",
        "A model that is wrapped twice has other names for its weights, and may have a second set of adapters.",
        "Wrap the model once on both paths. What is unpickled, or loaded with its adapter, is wrapped already.",
    ),
    state.NOT_STEPPED: (
        "The resumed run has {name}, and never steps it",
        "The parameters of that optimizer do not train.",
        "Step it as the fresh run does. Look for a condition that differs when resuming, or for a list or a wrapper "
        "that has another optimizer in its place.",
    ),
    state.SHAPE: (
        "The resumed run does not have {name} as the fresh run had it",
        "The two runs train different models.",
        "Build the same model when resuming, with any change that was made to it during training.",
    ),
}


@dataclass
class Explained:
    lost: Lost
    findings: list[Finding]

    @classmethod
    def of(cls, lost: Lost, code: str, message: str, fix: str) -> "Explained":
        return cls(lost, []).also(code, message, fix)

    def also(self, code: str, message: str, fix: str) -> "Explained":
        self.findings.append(finding(code, message, fix, None, self.lost.location, self.lost.name))
        return self


def shown(pair: ValuePair) -> tuple[str, str]:
    """The fresh value and the resumed one, each in a way that shows how it differs from the other."""
    fresh, resumed = pair.fresh.value, pair.resumed_value
    return _shown_beside(fresh, resumed), _shown_beside(resumed, fresh) if resumed else "missing"


def _sample_texts(value: Value) -> list[str]:
    return [f"{number:.6g}" for number in value.sample or ()]


def _shown_beside(value: Value, other: Value | None) -> str:
    if not value.digest.startswith("#"):
        return value.digest
    if value.shape is None:
        return value.text or value.digest
    if value.kind == "rng":
        return f"state {value.digest[1:9]}"
    numbers = _sample_texts(value)
    if other and other.shape == value.shape and other.digest != value.digest:
        numbers = [ours for ours, theirs in zip(numbers, _sample_texts(other), strict=False) if ours != theirs]
    contents = f"{', '.join(numbers[:2])}, ..." if numbers else f"checksum {value.digest[1:9]}"
    device = "" if value.device in (None, "cpu") else f" on {value.device}"
    return f"{value.dtype}{value.shape}{device} ({contents})"


def _at(place: Place | None) -> str:
    return f" at {place.location}" if place and place.location else ""


def contrast(mismatch: Mismatch, pair: ValuePair) -> str:
    others = [other.fresh.name for other in mismatch.pairs if other is not pair]
    more = f" The same goes for {quoted(others)}." if others else ""
    if len(others) > _NAMED_OTHERS:
        more = f" {counted(len(mismatch.pairs), 'value')} differ in all."
    if pair.resumed is None:
        return f"The resumed run has no `{pair.fresh.name}`.{more}"
    fresh, resumed = shown(pair)
    return f"`{pair.fresh.name}` is {resumed} in the resumed run, and {fresh} in the fresh one.{more}"


def describe_difference(mismatch: Mismatch) -> str:
    """With no word of a cause."""
    pair = mismatch.pairs[0]
    if mismatch.change and mismatch.change != state.STALE:
        return _STRUCTURE[mismatch.change][0].format(name=f"`{pair.fresh.name}`") + "."
    return contrast(mismatch, pair)


def _structure_text(value: Value | None, change: str, holder: str) -> str:
    if value is None:
        return "missing"
    texts = {
        state.DETACHED: "stepped" if value.stepped else "in no optimizer",
        state.OTHER_OPTIMIZER: f"`{value.digest}`",
        state.TIES: f"tied to {holder}{value.tied_to}" if value.tied_to else "not tied",
        state.TRAINABLE: "trains" if value.trainable else "frozen",
    }
    return texts.get(change, f"{value.dtype}{value.shape}")


def _explain_stale(stale: str, current: str, place: Place, how: str) -> Explained:
    message = f"`{stale}` is stale. {how}{f' That came about{_at(place)}.' if place.location else ''}"
    fix = f"Fill the module that is there with load_state_dict, or set `{stale}` again once `{current}` is replaced."
    lost = Lost(stale, "structure", place.location, f"the same as `{current}`", "another module", state.STALE)
    return Explained.of(lost, "state-lost", message, fix)


def _steps_other_tensors(finder: CauseFinder) -> bool:
    """Whether an optimizer of the resumed run has tensors that the fresh run's have not."""
    return any(
        key not in finder.fresh.first and (entry.value.stepped or entry.holder.role == OPTIMIZER)
        for key, entry in finder.resumed.first.items()
        if entry.value.kind == "weights"
    )


def explain_structure(mismatch: Mismatch, finder: CauseFinder) -> Explained:
    pair = mismatch.pairs[0]
    if mismatch.change == state.STALE and pair.resumed:
        stale, current = pair.resumed.holder.name, pair.fresh.holder.name
        how = f"It is `{current}` itself in the fresh run, and in the resumed run another module, with other weights."
        return _explain_stale(stale, current, finder.first_seen(pair.key), how)
    holder = pair.fresh.holder.name
    changed_at = finder.last_change(pair.key, lambda value: _structure_text(value, mismatch.change, holder))
    place = changed_at or Place()
    before, after = (
        _structure_text(value, mismatch.change, holder) for value in (pair.fresh.value, pair.resumed_value)
    )
    what, consequence, fix = _STRUCTURE[mismatch.change]
    names = quoted((pair.fresh.name for pair in mismatch.pairs), 2)
    message = f"{what.format(name=names)}. Fresh: {before}. Resumed: {after}."
    if mismatch.change == state.OTHER_OPTIMIZER:
        message = f"{what.format(name=names)}. In the fresh run it is {before}."
        before, after = "steps", "never steps"
    elif mismatch.change == state.NOT_STEPPED:
        message = f"{what.format(name=names)} in {counted(finder.resumed.steps, 'step')}. The fresh run does."
        before, after = "steps", "never steps"
    elif mismatch.change == state.REWRAPPED and pair.resumed:
        before, after = pair.fresh.name, pair.resumed.name
        message = f"{what.format(name=names)}: the first is `{after}` there."
    elif mismatch.change == state.DETACHED and not _steps_other_tensors(finder):
        consequence, fix = "These never train.", "Give them to an optimizer, as the fresh run does."
    if place.location:
        message += f" That came about{_at(place)}."
    is_idle = mismatch.change in (state.DETACHED, state.OTHER_OPTIMIZER, state.NOT_STEPPED)
    code = "state-detached" if is_idle else "model-changed"
    lost = Lost(mismatch.name, "structure", place.location, before, after, mismatch.change)
    return Explained.of(lost, "state-lost", message, fix).also(code, consequence, fix)


def _how_to_keep(mismatch: Mismatch) -> tuple[str, str]:
    """What to save, and how to restore it."""
    first = mismatch.pairs[0].fresh
    # An optimizer's state dict does not hold the tensors that it steps.
    is_loose = first.value.incidental or (first.holder.role == OPTIMIZER and mismatch.kind == "weights")
    if first.holder.role in _HAS_STATE_DICT and (mismatch.kind == "scheduler" or not is_loose):
        return f"`{first.holder.name}.state_dict()`", f"pass it to `{first.holder.name}.load_state_dict`"
    return f"`{mismatch.name}`", "set it again"


def _had_nothing_to_fill(mismatch: Mismatch, finder: CauseFinder) -> bool:
    is_distributed = any(file.endswith(".distcp") for save in finder.saves for file in save.files)
    return is_distributed and mismatch.kind == "optimizer-state" and not any(pair.resumed for pair in mismatch.pairs)


def cause_and_fix(mismatch: Mismatch, cause: Cause, finder: CauseFinder) -> tuple[str, str]:
    """A sentence for each. Inside a framework, the fix is that framework's own."""
    sentence, fix = _in_plain_torch(mismatch, cause, finder)
    framework, entry = finder.framework, cause.pair.fresh
    if framework is None or entry.last_word == "training":
        return sentence, fix
    names = (entry.holder.name, *entry.holder.aliases)
    is_late = "Plateau" in entry.holder.class_name and any(f".{framework.late_schedulers}[" in name for name in names)
    if cause.name == causes.CHANGED_AFTER_SAVE and is_late:
        return (
            f"`{mismatch.name}` is a step behind, through no fault of the script: {framework.name} steps a scheduler "
            f"that follows a metric only after it has saved{_at(finder.save_place)}, and a resume omits that step.",
            f"It misses one epoch's metric at each resume. To accept that, pass `--ignore '{mismatch.name}'`.",
        )
    if cause.name == causes.NEVER_LOADED and not cause.detail and finder.bypasses_framework:
        line = f", in place of `{finder.load_place.source}`" if finder.load_place.source else ""
        return sentence, f"Resume with {framework.resume}{line}. That restores all that {framework.name} saved."
    is_left_out = cause.name in (causes.NEVER_SAVED, causes.NOT_RESTORED)
    if is_left_out and mismatch.kind != "optimizer-state" and not entry.value.stepped:
        return sentence, framework.keep
    is_reset = cause.name == causes.OVERWRITTEN and entry.is_count and not entry.holder.is_users
    return sentence, (is_reset and framework.resets) or fix


def _in_plain_torch(mismatch: Mismatch, cause: Cause, finder: CauseFinder) -> tuple[str, str]:
    name, where = f"`{mismatch.name}`", _at(cause.place)
    if cause.name in (causes.NEVER_SAVED, causes.NEVER_LOADED) and finder.is_partly_restored(mismatch):
        name = f"Part of {name}"
    what, restore = _how_to_keep(mismatch)
    instead = f" It has the values of `{cause.detail}`." if cause.detail else ""
    match cause.name:
        case causes.NEVER_SAVED if cause.pair.fresh.last_word == "training":
            return (
                f"{name} was not restored: no checkpoint holds the mode.",
                "Call train() or eval() as the fresh run does.",
            )
        case causes.NOT_RESTORED:
            return (
                f"{name} was not restored. Whether a pickle in the save{_at(finder.save_place)} holds it was not seen.",
                f"Save {what} if it is not there, and {restore} when resuming.",
            )
        case causes.NEVER_SAVED:
            return (
                f"{name} was never saved: the save{where} does not hold it.{instead}",
                f"Save {what}, and {restore} when resuming.",
            )
        case causes.NEVER_LOADED if _had_nothing_to_fill(mismatch, finder):
            return (
                f"{name} was saved{_at(finder.save_place)}, but never loaded.",
                "torch.distributed.checkpoint fills only tensors that exist, and a new optimizer has none. Use its "
                "get_state_dict before the load, and set_state_dict after it.",
            )
        case causes.NEVER_LOADED if cause.detail:
            return (
                f"{name} was saved, but the load{where} put its values into `{cause.detail}` instead.",
                "Load them into the object that trains. Where a wrapper shares its state with the optimizer inside it, "
                "share it again after load_state_dict, which replaces `state` and `param_groups`.",
            )
        case causes.NEVER_LOADED:
            is_in_module = cause.pair.fresh.holder.role == MODULE and not cause.pair.fresh.value.incidental
            keys = " With strict=False, it silently skips keys that do not match." if is_in_module else ""
            return (
                f"{name} was saved{_at(finder.save_place)}, but never loaded.",
                f"Read the saved {what}, and {restore}.{keys}",
            )
        case causes.NOT_SEEN:
            return (
                f"{name} does not have the value that was saved. Whether it was never loaded, or loaded and then "
                "changed, was not seen: not every line of the resume could be followed.",
                f"Print `{cause.pair.fresh.name}` after the load and before the first step, to see which it is.",
            )
        case causes.SAVED_NARROW:
            return (
                f"{name} was saved as {cause.detail}{where}, which rounded it.",
                f"Save {what} without converting it.",
            )
        case causes.LOADED_NARROW:
            fix = "Keep the saved dtype. An optimizer's load_state_dict converts state to each parameter's dtype."
            return f"{name} was saved whole, but rounded as it was loaded{where}.", fix
        case causes.SAVED_WRONGLY:
            return f"{name} was saved wrongly{where}.{instead}", f"Save {what} as training has it at that moment."
        case causes.LOADED_WRONGLY:
            fix = "Load the entry that was saved for it, unconverted, and keep the parameters in the same order."
            return f"{name} got something other than its saved value{where}.{instead}", fix
        case causes.MADE_DIFFERENTLY:
            return (
                f"Training never changes {name}, but the resumed run makes it differently{where}.{instead}",
                "Make it as the fresh run does: before the load, not from anything that was loaded, and with the same "
                "arguments. Or save and restore it too. If it is meant to differ, training must not depend on it.",
            )
        case causes.CONVERTED:
            fix = "Move and convert the model first, then build the optimizer, and then load its state as it was saved."
            return f"{name} has its saved values, but was left in another dtype or on another device{where}.", fix
        case causes.CHANGED_AFTER_SAVE:
            loaded = (
                f"The load{_at(cause.loaded_at)} set {name} as it was" if cause.loaded_at else f"{name} is as it was"
            )
            return (
                f"{loaded} at the save{_at(finder.save_place)}. The fresh run changed it after saving, and the "
                "resumed run does not.",
                "After the load, repeat what the script does after its save, such as optimizer.train() or "
                "scheduler.step(). Or save after that call.",
            )
    if cause.place.location:
        how = f"{where} by `{cause.place.source}`" if cause.place.source else where
    else:
        how = " within the first step" if finder.changed_in_the_step(cause.pair) else ", at a line that was not seen"
    if mismatch.kind == "optimizer-settings":
        before = f"was loaded{_at(cause.loaded_at)}" if cause.loaded_at else "was right"
        return (
            f"{name} {before}, and then overwritten{how}.",
            "Build schedulers before the load. If the script works the value out as it trains, restore the count of "
            "steps that it uses, and give both commands the same schedule.",
        )
    if cause.loaded_at is None:
        return f"{name} was right until the resume changed it{how}.", "Leave it as the fresh run has it."
    return (
        f"{name} was loaded{_at(cause.loaded_at)}, and then overwritten or replaced{how}.",
        "Build, wrap and initialise everything first, schedulers too, and load last.",
    )


def _explain_new_tensor(cause: Cause) -> Explained:
    name, location = cause.pair.fresh.name, cause.place.location
    message = (
        f"`{name}` was loaded as a new tensor{_at(cause.place)}, and `{cause.pair.fresh.holder.name}` still steps the "
        "old one."
    )
    fix = f"Copy the saved values into the tensor that is there: `{name}.data.copy_(saved)`."
    lost = Lost(name, "structure", location, "stepped", "in no optimizer", state.DETACHED)
    consequence = f"`{name}` never trains in the resumed run."
    return Explained.of(lost, "state-lost", message, fix).also("state-detached", consequence, fix)


def explain(mismatch: Mismatch, finder: CauseFinder) -> Explained:
    if mismatch.change:
        return explain_structure(mismatch, finder)
    cause = finder.cause_of(mismatch)
    passed_on = ""
    if cause.name == causes.CHANGED_AFTER_SAVE and (source := finder.spoiled_source(mismatch)):
        passed_on = f" After a save, `{mismatch.name}` gets its values from there."
        mismatch, cause = source, finder.cause_of(source)
    pair = cause.pair
    if cause.name == state.DETACHED:
        return _explain_new_tensor(cause)
    if cause.name == state.STALE:
        how = f"Its saved values went into another module, `{cause.detail}`."
        return _explain_stale(mismatch.name, cause.detail, cause.place, how)
    sentence, fix = cause_and_fix(mismatch, cause, finder)
    lost = Lost(mismatch.name, mismatch.kind, cause.place.location, *shown(pair), cause.name)
    explained = Explained.of(lost, "state-lost", f"{sentence}{passed_on} {contrast(mismatch, pair)}", fix)
    if cause.name == causes.SAVED_NARROW and causes.underflows(pair):
        message = f"Values of `{pair.fresh.name}` were too small for {cause.detail}, and the file holds zeros for them."
        fix = "Save it in float32. Converting it back cannot repair a file that is already written."
        explained.also("state-underflow", message, fix)
    if mismatch.kind == "optimizer-settings" and cause.name in (causes.OVERWRITTEN, causes.CHANGED_AFTER_SAVE):
        settings = quoted(pair.fresh.last_word for pair in mismatch.pairs)
        message = f"The first resumed update runs with another {settings} than the fresh run's."
        explained.also("settings-overwritten", message, fix)
    return explained


def explain_generator(mismatch: Mismatch, finder: CauseFinder) -> Explained:
    pair = mismatch.pairs[0]
    # A generator that is seeded anew may come by its saved state without any load.
    starts_over = not differs_in(pair.key, finder.resumed.first, finder.fresh.at_start)
    restored_at = finder.restored_at(pair)
    if restored_at and not starts_over:
        cause, place = causes.OVERWRITTEN, finder.last_change(pair.key) or restored_at
        message = (
            f"The generator `{mismatch.name}` was restored{_at(restored_at)}, but the two runs then drew from it "
            f"differently before the step began. The resumed run last changed it{_at(place)}."
        )
        fix = "Restore it last."
        if mismatch.name == "torch.default_generator":
            fix += " Starting a DataLoader draws from torch's generator, unless it has one of its own."
    elif pair.fresh.value.shape and not starts_over and (set_at := finder.set_to_other_saved_value(pair)):
        cause, place = causes.LOADED_WRONGLY, set_at
        message = f"The generator `{mismatch.name}` was set{_at(place)} to a saved state that is not its own."
        fix = "Save the state of each generator on each rank, at the moment of the save, and give each its own back."
    else:
        # Only torch's states can be recognised in a file.
        cause = causes.NOT_RESTORED
        if pair.fresh.value.shape:
            cause = causes.NEVER_SAVED
            if finder.was_saved(pair):
                cause = causes.NEVER_LOADED if finder.saw_every_line and not restored_at else causes.NOT_RESTORED
        place = finder.save_place if cause == causes.NEVER_SAVED else finder.load_place
        words = {causes.NEVER_SAVED: "never saved", causes.NEVER_LOADED: "saved, but never loaded"}
        how = words.get(cause, "not restored")
        message = f"The generator `{mismatch.name}` was {how}, so the resumed run draws other random numbers."
        fix = (
            "Save its state and set it when resuming. save_checkpoint and safe_resume do so for the global generators."
        )
        fix = (finder.framework and finder.framework.rng) or fix
    lost = Lost(mismatch.name, "rng", place.location, *shown(pair), cause)
    return Explained.of(lost, "runs-diverge", message, fix)


def explain_shared(mismatch: Mismatch, finder: CauseFinder, twin: int) -> Explained:
    pair = mismatch.pairs[0]
    place = finder.set_to_other_saved_value(pair) or finder.load_place
    message = (
        f"After the resume, the generator `{mismatch.name}` is in the state of rank {twin}'s, so the ranks draw the "
        "same random numbers. In the fresh run, each rank has its own."
    )
    fix = "Save the generator's state on each rank, and give each its own back. save_checkpoint and safe_resume do so."
    lost = Lost(mismatch.name, "rng", place.location, *shown(pair), causes.SHARED_BY_RANKS)
    return Explained.of(lost, "state-lost", message, fix)
