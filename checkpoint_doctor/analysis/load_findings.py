"""What a run's way of loading its checkpoint costs, beyond what a baseline shows too.

compare-resume sets the run against a fresh start. watch has one run, and sets it against an empty baseline.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..base.findings import Finding, finding
from ..base.text import capitalised, format_size, listing
from ..recording.events import CheckpointHolder, Load, OutOfMemory, Setup, Split, Startup, StateLoad, Step
from ..recording.memory_events import CHECKPOINT, GRADIENTS, OTHER, STARTUP, TRAINING, TrainingConfig
from ..recording.reader import Process
from .advice import COUNTERS_FIX, RUN_FIX, STATE_TWICE_FIX
from .arrivals.rank import Arrivals
from .config_diff import RunPair, changes_between
from .load_misfits import is_explained, misfit_findings
from .memory_diff.shares import Share
from .memory_diff.start_up import gone_after_startup, replaced_state, second_state, state_beside_loaded, state_twice
from .memory_diff.subtraction import entries_of, ledger_of
from .memory_diff.wording import itemise, where_loaded
from .processes import (
    checkpoint_loads,
    device_of,
    is_on_gpu,
    last_retained,
    noticeable_bytes,
    over_ranks,
    settings_of,
    steps_done,
    steps_peak,
)
from .state_diff.causes import NEVER_SAVED


@dataclass(frozen=True)
class Resume:
    """One rank of a run, with what a comparison has shown of it."""

    pair: RunPair
    # Of the difference between the two peaks.
    shares: Sequence[Share] = ()
    # Whether it takes more memory than the baseline.
    has_gap: bool = False
    # Whether edits are tried afterwards. One that was not tried is then never spelled out.
    tries_edits: bool = False
    # Whether the user says that the command resumes. Otherwise weights without an optimizer may be pretrained ones.
    is_declared: bool = False

    @property
    def has_baseline(self) -> bool:
        return bool(self.pair.baseline.all(Step))

    def is_extra(self, item: Finding, location: str | None = None) -> bool:
        """Whether a fair part of its bytes is left once the baseline is subtracted."""
        if not self.has_baseline or item.severity == "info":
            return True
        own = (share for share in self.shares if share.code == item.code and location in (None, share.location))
        return 4 * sum(share.bytes for share in own if share.bytes > 0) >= (item.bytes or 0)


def load_findings(ranks: list[Resume]) -> list[Finding]:
    # One line can change several things about a model, each with a fix of its own.
    processes = [resume.pair.run for resume in ranks]
    return over_ranks([(resume.pair.run.rank, _of_rank(resume, processes)) for resume in ranks], by_fix=True)


def _of_rank(resume: Resume, ranks: list[Process]) -> Iterator[Finding]:
    process, baseline = resume.pair.run, Resume(RunPair(resume.pair.baseline))
    has_loaded = checkpoint_loads(process) or process.last(StateLoad)
    changes = list(change_findings(resume.pair, resume.shares)) if has_loaded or resume.has_baseline else []
    misfits = misfit_findings(process, resume.pair.baseline, resume.is_declared)
    yield from misfits
    yield from changes
    if not any(item.code == "state-detached" for item in changes):
        yield from _state_lost(resume, ranks, [*misfits, *changes])
    for item in _checkpoint_retained(resume):
        if resume.is_extra(item, item.location):
            yield item
        elif any(other.holder == item.holder for other in _checkpoint_retained(baseline)):
            yield _as_shared(item)
        # Otherwise the baseline made the same tensors itself. They are live state, such as an EMA's weights.
    for item in _load_peak(resume):
        yield item if resume.is_extra(item) or not any(_load_peak(baseline)) else _as_shared(item)
    yield from _foreign_device(process)
    yield from _state_cast(process, changes)
    yield from _step_on_device(process)


def _state_lost(resume: Resume, ranks: list[Process], known: list[Finding]) -> Iterator[Finding]:
    pretrained = {load.path for load in checkpoint_loads(resume.pair.baseline) if load.path}
    arrivals = Arrivals(resume.pair.run, ranks, pretrained)
    if not (resume.is_declared or arrivals.is_resume):
        return
    swapped = [outcome for outcome in arrivals.outcomes if outcome.is_suspect and outcome.kind == "optimizer-state"]
    for outcome in (outcome for outcome in (*arrivals.lost, *swapped) if not is_explained(outcome, known)):
        # What the file lacks is the save's doing, and for check-resume to judge. Weights alone are no resume at all.
        is_of_the_save = outcome.cause == NEVER_SAVED and outcome.kind != "optimizer-state"
        item = outcome.finding("info" if is_of_the_save else "warning")
        if resume.is_declared or arrivals.restores_optimizer:
            yield item
        elif outcome.cause != NEVER_SAVED:
            yield dataclasses.replace(item, fix=f"{item.fix} A new run that only takes these weights needs no change.")


def _as_shared(item: Finding) -> Finding:
    return dataclasses.replace(item, severity="info", message=f"{item.message} The fresh run does this too.")


def change_findings(pair: RunPair, shares: Sequence[Share]) -> Iterator[Finding]:
    """Each change of set-up, with what it does to the peak."""
    for change in changes_between(pair):
        cost = sum(share.bytes for share in shares if share.change == change)
        cost = cost if abs(cost) > noticeable_bytes(pair.baseline) else 0
        is_harmless = change.is_doubtful and cost <= 0
        # A setting that a load replaced is worth knowing of even where it may be meant.
        if is_harmless and not (change.code == "settings-overwritten" and change.location):
            continue
        sentences = [capitalised(change.what), change.details]
        if cost > 0:
            sentences.append(f"That adds {format_size(cost)} to the peak")
        elif cost < 0:
            sentences.append(f"That takes {format_size(-cost)} off the peak")
        message = " ".join(f"{sentence}." for sentence in sentences if sentence)
        nbytes = cost if cost > 0 else change.bytes
        yield finding(change.code, message, change.fix, nbytes, change.location, change.holder, harmless=is_harmless)


@dataclass
class Retention:
    load: Load
    on_device: int
    elsewhere: int
    holders: list[CheckpointHolder]
    # Where the last load_state_dict that used it is.
    last_use: str | None

    @property
    def main_holders(self) -> list[CheckpointHolder]:
        return [holder for holder in self.holders if 20 * holder.bytes >= self.holders[0].bytes]

    @property
    def is_kept_by_library(self) -> bool:
        return bool(self.load.via) and not any(holder.is_variable for holder in self.main_holders)

    @property
    def release_code(self) -> str:
        variables = [holder.name for holder in self.main_holders if holder.is_variable]
        lines = [f"del {', '.join(dict.fromkeys(variables))}"] if variables else []
        lines += [f"{holder.name} = None" for holder in self.main_holders if not holder.is_variable]
        return "\n".join(dict.fromkeys(lines))


def _retentions(process: Process) -> list[Retention]:
    """What was still alive when last looked at, once training was under way or had failed."""
    if not process.all(Step) and not process.all(OutOfMemory):
        return []
    found = []
    for load in checkpoint_loads(process):
        if (event := last_retained(process, load)) and event.bytes:
            on_device = event.bytes.get(device_of(process) or "", 0)
            uses = [use.location for use in process.all(StateLoad) if load.number in use.loads]
            elsewhere = sum(event.bytes.values()) - on_device
            found.append(Retention(load, on_device, elsewhere, event.holders, uses[-1] if uses else None))
    return found


def _who_loaded(process: Process, load: Load) -> str:
    return f"The checkpoint loaded {where_loaded(process, load)}"


def _checkpoint_retained(resume: Resume) -> Iterator[Finding]:
    process = resume.pair.run
    least = noticeable_bytes(process)
    config = process.last(TrainingConfig)
    optimizers = len(config.optimizers) if config else 1
    for kept in _retentions(process):
        entries = [entry for entry in entries_of(process, TRAINING) if entry.load == kept.load.number]
        # Tensors that the script writes to, such as an EMA's, are live state that came from the file.
        in_use = sum(entry.bytes for entry in entries if entry.category == OTHER and entry.lasts)
        left_over = sum(entry.bytes for entry in entries if entry.category == CHECKPOINT)
        if in_use and left_over < least and kept.elsewhere < least:
            continue
        costs_device = kept.on_device >= least
        if not costs_device and kept.elsewhere < least:
            continue
        nbytes, where = kept.on_device, "of GPU memory" if is_on_gpu(process) else "of tensors"
        if not costs_device:
            nbytes, where = kept.elsewhere, "of host memory, not GPU memory"
        by = " and ".join(holder.description for holder in kept.main_holders)
        by = by or "something that no variable leads to, such as a reference cycle or compiled code"
        message = f"{_who_loaded(process, kept.load)} is still held by {by}: {format_size(nbytes)} {where}."
        fix = _release_suggestion(kept)
        stale = [entry for entry in entries if entry.category == CHECKPOINT and entry.optimizer_states > 1]
        if stale and stale[0].optimizer_states > optimizers:
            message += f" `{stale[0].holder}` has {stale[0].optimizer_states} optimizer states in it."
            fix = f"If they are stale states of earlier runs, keep and save only the latest. {fix}"
        holder = kept.holders[0].name if kept.holders else None
        if resume.tries_edits and not kept.is_kept_by_library:
            fix = let_go_of(holder)
        yield finding(
            "checkpoint-retained", message, fix, nbytes, kept.load.location, holder, harmless=not costs_device
        )


def let_go_of(holder: str | None) -> str:
    name = f"`{holder}`" if holder else "the checkpoint"
    return f"Let go of {name} once nothing reads it any more, or start with ckpt-doctor run."


def _release_suggestion(kept: Retention) -> str:
    """It names no line to put the edit on: the script may read the dict again after the last use that was seen."""
    if kept.is_kept_by_library:
        # ultralytics, for one, starts from epoch 0 without a word if its model's `ckpt` has been cleared.
        return f"{RUN_FIX} Do not release it yourself, since {kept.load.via} may still read it."
    edit = "; ".join(f"`{line}`" for line in kept.release_code.splitlines()) or "`gc.collect()`"
    seen = f", which is {kept.last_use} or a later one" if kept.last_use else ""
    other = "resume with safe_resume(), which never makes the dict"
    if kept.load.path and kept.load.kind in ("torch.load", "safetensors"):
        other = "start the command with ckpt-doctor run, which needs no edit"
    return (
        f"If training does not need it, try {edit} after the last line that reads it{seen}. Of a part that it "
        f"needs, keep a clone. Or {other}."
    )


def _load_peak(resume: Resume) -> Iterator[Finding]:
    process = resume.pair.run
    startup, device = process.last(Startup), device_of(process) or ""
    training = steps_peak(process)
    if steps_done(process) < 2 or startup is None or startup.peak_allocated_bytes is None or training is None:
        return
    excess, least = startup.peak_allocated_bytes - training, noticeable_bytes(process)
    replaced = replaced_state(process)
    if replaced and replaced.replaced_bytes > least and 2 * replaced.replaced_bytes >= excess:
        message = f"{capitalised(state_twice(process, replaced))}."
        if excess > least:
            message += f" Start-up peaks {format_size(excess)} above training."
        nbytes = excess if excess > least else replaced.replaced_bytes
        # State that existed twice leaves holes in the allocator's memory, even where it sets no peak.
        is_harmless = excess <= least and not resume.has_gap
        yield finding("load-peak", message, STATE_TWICE_FIX, nbytes, replaced.location, harmless=is_harmless)
        return
    loads = [load for load in checkpoint_loads(process) if load.bytes.get(device)]
    loaded = sum(load.bytes[device] for load in loads)
    passing = gone_after_startup(process)
    if ledger_of(process, STARTUP):
        loaded = sum(entry.bytes for entry in passing if entry.load in {load.number for load in loads})
    # More than was loaded, and then released, cannot be the load's doing.
    if least < excess <= 2 * loaded:
        message = (
            f"Start-up, with the load at {listing(dict.fromkeys(load.location for load in loads))}, peaks "
            f"{format_size(excess)} above training."
        )
        if passing:
            message += f" That peak has {itemise(passing, process)}."
        if copies := state_beside_loaded(process):
            message += f" {capitalised(second_state(copies, process))}."
        how = 'Try map_location="cpu", or' if is_on_gpu(process) else "Try"
        fix = f"{how} safe_resume(), which streams into the existing tensors."
        fix = RUN_FIX if all(load.via for load in loads) else fix
        is_plain = not copies and _is_plain_cpu_load(process)
        if is_plain:
            message += " On the CPU, every torch.load holds one copy of the state like this."
        yield finding("load-peak", message, fix, excess, loads[0].location, harmless=is_plain)


def _is_plain_cpu_load(process: Process) -> bool:
    """Whether all that start-up's peak has beyond training is one file, no larger than the state that it restores."""
    training, passing = ledger_of(process, TRAINING), gone_after_startup(process)
    if is_on_gpu(process) or training is None or not passing:
        return False
    least = noticeable_bytes(process)
    state = sum(entry.bytes for entry in training.entries if entry.lasts and entry.category != GRADIENTS)
    copies = sum(entry.bytes for entry in passing if entry.load is None)
    return copies <= least and sum(entry.bytes for entry in passing) <= state + least


def _foreign_device(process: Process) -> Iterator[Finding]:
    setup, split = process.last(Setup), process.last(Split)
    if setup is None or not setup.devices:
        return
    own, who = setup.devices, f"{process.rank} trains on {setup.device}"
    blamed: set[str] = set()
    for load in checkpoint_loads(process):
        if foreign := {
            device: nbytes for device, nbytes in load.bytes.items() if device != "cpu" and device not in own
        }:
            blamed.update(foreign)
            nbytes = sum(foreign.values())
            yield finding(
                "foreign-device",
                f"{_who_loaded(process, load)} put {format_size(nbytes)} on {listing(foreign)}, but rank {who}. "
                "The CUDA context that this made there stays until the process ends.",
                'Pass map_location="cpu", or use safe_resume(), which touches only the parameters\' own device.',
                nbytes,
                load.location,
            )
            if load.map_location is None:
                yield finding(
                    "saved-on-gpu",
                    f"The file was saved from {listing(foreign)}, and is loaded with no map_location.",
                    'Pass map_location="cpu".',
                    nbytes,
                    load.location,
                )
    others = {
        device: nbytes
        for device, nbytes in ((split and split.gpus) or {}).items()
        if device not in own and device not in blamed
    }
    if others and setup.world_size > 1 and is_on_gpu(process):
        yield finding(
            "foreign-device",
            f"Rank {who}, but also has a CUDA context on {listing(others)}, with "
            f"{format_size(sum(others.values()))} reserved there.",
            "Call torch.cuda.set_device(local_rank) before anything else uses CUDA.",
            sum(others.values()) or None,
        )


def _state_cast(process: Process, changes: list[Finding]) -> Iterator[Finding]:
    """A change of set-up says more of a cast, since it knows the dtype that the baseline has."""
    known = {item.location for item in changes if item.code == "optimizer-state-cast"}
    for event in process.all(StateLoad):
        if event.cast_bytes and event.location not in known:
            yield finding(
                "optimizer-state-cast",
                f"load_state_dict at {event.location} cast {format_size(event.cast_bytes)} of optimizer "
                "state to the parameters' dtype. Both copies exist while the dict lives.",
                "safe_resume() casts as it streams, keeps the dtypes of an optimizer that has its own, and "
                "reports any cast.",
                event.cast_bytes,
                event.location,
            )


def misplaced_counters(process: Process) -> int:
    settings = settings_of(process)
    on_purpose = any(
        value for key, value in settings.items() if key.startswith(("optimizer.fused", "optimizer.capturable"))
    )
    is_loaded = any(event.target == "optimizer" for event in process.all(StateLoad))
    split = process.last(Split)
    if split is None or on_purpose or not is_loaded or settings.get("optimizer") == "ASGD":
        return 0
    return split.counters_on_gpu


def _step_on_device(process: Process) -> Iterator[Finding]:
    if (count := misplaced_counters(process)) and (loads := checkpoint_loads(process)):
        yield finding(
            "step-on-device",
            f"{count:,} of the optimizer's step counters are on the GPU, so each step waits for it to read them.",
            COUNTERS_FIX,
            location=loads[-1].location,
        )
