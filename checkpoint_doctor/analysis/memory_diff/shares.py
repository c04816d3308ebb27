"""Divides the difference between two runs' peaks into shares, each with its holder, its line and its reason."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...base.findings import Finding, finding
from ...base.results import Cause
from ...base.text import capitalised, format_size
from ...recording.events import OutOfMemory, Step
from ...recording.memory_events import (
    ACTIVATIONS,
    CHECKPOINT,
    EVALUATION,
    FIRST_STEP,
    OPTIMIZER_STATE,
    OTHER,
    PARAMETERS,
    STARTUP,
    TRAINING,
    Entry,
)
from ...recording.reader import Process
from ..advice import PLAN_FOR_IT, STATE_TWICE_FIX
from ..config_diff import NEEDED_LATER, ConfigChange, RunPair, changes_between
from ..processes import checkpoint_loads, is_on_gpu, noticeable_bytes
from .start_up import replaced_state, second_state, state_beside_loaded, state_twice
from .subtraction import (
    BUCKETS,
    PASSING,
    UNOWNED,
    bytes_in,
    entries_at_peak,
    entries_of,
    is_collected_by_then,
    ledger_of,
    subtract,
    with_buckets_named,
)
from .wording import describe, itemise, load_numbered, location_of, where_loaded

# The peak allocated of each span that a run had.
Peaks = dict[str, int]

_SPANS = (TRAINING, EVALUATION, STARTUP, FIRST_STEP)

RELEASE_FIX = "Release it after its last use, or resume with safe_resume(), which never makes the dict."
LOAD_PEAK_FIX = 'Load with map_location="cpu", or use safe_resume(), which streams into the existing tensors.'
UNEXPLAINED_FIX = "Record both runs with ckpt-doctor watch --snapshot, and compare them in PyTorch's memory viewer."


@dataclass(frozen=True)
class Share:
    code: str
    # Negative for what only the baseline has.
    bytes: int
    # A phrase, without a capital and a full stop.
    what: str
    fix: str
    location: str | None = None
    holder: str | None = None
    # The change of set-up that accounts for it.
    change: ConfigChange | None = None
    category: str | None = None
    # Its holder keeps tensors from step to step in one run, and none in the other.
    is_one_sided: bool = False

    def as_cause(self) -> Cause:
        return Cause(self.code, self.bytes, self.location, self.holder, self.what)

    def as_finding(self, sizes: str | None = None) -> Finding:
        """`sizes` is said in place of its own size."""
        message = f"{capitalised(self.what)}: {sizes or format_size(self.bytes)}."
        return finding(self.code, message, self.fix, self.bytes, self.location, self.holder)


def shares_between(pair: RunPair, peaks: Peaks, baseline_peaks: Peaks) -> list[Share]:
    """They add up to the difference between the two runs' highest points."""
    tops = _highest_span(peaks), _highest_span(baseline_peaks)
    span = EVALUATION if tops == (EVALUATION, EVALUATION) and ledger_of(pair.run, EVALUATION) else TRAINING
    shares = shares_in(span, pair, peaks.get(span, 0), baseline_peaks.get(span, 0))
    above = dict.fromkeys(_SPANS, 0)
    above[tops[0]] += peaks.get(tops[0], 0) - peaks.get(span, 0)
    above[tops[1]] -= baseline_peaks.get(tops[1], 0) - baseline_peaks.get(span, 0)
    shares += [startup_share(pair, above[STARTUP]), _evaluation_share(pair, above[EVALUATION], peaks, baseline_peaks)]
    early = _early_state_bytes(pair, peaks, baseline_peaks, above[FIRST_STEP])
    shares += [_early_state(early, pair), _first_step_share(pair, above[FIRST_STEP] - early)]
    return sorted((share for share in shares if share.bytes), key=lambda share: -share.bytes)


def shares_until_failure(pair: RunPair, peaks: Peaks, baseline_peaks: Peaks) -> list[Share]:
    """What a run that ran out of memory, or raised, held beyond the baseline. It may not have reached its peak."""
    if not baseline_peaks.get(TRAINING) or not ledger_of(pair.baseline, TRAINING):
        return []
    above = {span: peak - max(baseline_peaks.values()) for span, peak in peaks.items()}
    shares = []
    if peaks.get(TRAINING) and ledger_of(pair.run, TRAINING):
        shares = shares_in(TRAINING, pair, peaks[TRAINING], baseline_peaks[TRAINING])
    failure = pair.run.last(OutOfMemory)
    stopped_in = failure.phase if failure else _highest_span(peaks)
    if stopped_in == STARTUP:
        held = sum(entry.bytes for entry in _only_at_startup(pair)) if failure else 0
        shares.append(startup_share(pair, max(above.get(STARTUP, 0), held)))
    elif stopped_in == EVALUATION:
        shares.append(_evaluation_share(pair, above.get(EVALUATION, 0), peaks, baseline_peaks))
    return [share for share in shares if share.bytes > 0 and share.code != "unexplained"]


def _only_at_startup(pair: RunPair) -> list[Entry]:
    """What the run had at its start-up's peak, and the baseline did not have at its own."""
    left = subtract(entries_of(pair.run, STARTUP), entries_of(pair.baseline, STARTUP))
    return [entry for entry in left if entry.bytes > 0]


def _highest_span(peaks: Peaks) -> str:
    return max(_SPANS, key=lambda span: peaks.get(span, 0))


def shares_in(span: str, pair: RunPair, peak: int, baseline_peak: int) -> list[Share]:
    """They add up to the difference between the peaks of one span."""
    mine, theirs = ledger_of(pair.run, span), ledger_of(pair.baseline, span)
    if mine is None or theirs is None:
        return [unexplained(peak - baseline_peak)]
    left = subtract(
        with_buckets_named(entries_at_peak(mine, peak), mine, pair.run),
        with_buckets_named(entries_at_peak(theirs, baseline_peak), theirs, pair.baseline),
    )
    groups: dict[tuple[object, ...], list[Entry]] = {}
    for entry in _by_container(left):
        groups.setdefault(_group_of(entry), []).append(entry)
    changes = changes_between(pair)
    shares = [share for entries in groups.values() for share in _shares_of(entries, pair, changes)]
    if not bytes_in(pair.baseline, span, OPTIMIZER_STATE) and bytes_in(pair.baseline, TRAINING, OPTIMIZER_STATE):
        return [_as_early_state(share, pair) for share in shares]
    return shares


def _early_state_bytes(pair: RunPair, peaks: Peaks, baseline_peaks: Peaks, nbytes: int) -> int:
    """Of the `nbytes` that a peak in the first step costs, those that come from having optimizer state by then.

    Work that both runs do once, such as compiling, is not why one of them is higher.
    """
    mine, theirs = _before_first_update(pair.run), _before_first_update(pair.baseline)
    if nbytes <= 0 or not theirs or mine != peaks.get(FIRST_STEP):
        return 0
    shared = min(bytes_in(pair.run, FIRST_STEP, OPTIMIZER_STATE), bytes_in(pair.baseline, TRAINING, OPTIMIZER_STATE))
    early = shared - bytes_in(
        pair.baseline, FIRST_STEP if ledger_of(pair.baseline, FIRST_STEP) else STARTUP, OPTIMIZER_STATE
    )
    in_every_step = peaks.get(TRAINING, 0) - baseline_peaks.get(TRAINING, 0)
    own_work = max(0, mine - theirs - early - in_every_step)
    return max(0, min(early, nbytes - own_work))


def _before_first_update(process: Process) -> int:
    phases = [item for step in process.all(Step)[:1] for item in step.phases.items()]
    return max((peak for phase, peak in phases if phase != "optimizer"), default=0)


def _as_early_state(share: Share, pair: RunPair) -> Share:
    """For a baseline that peaks before its first update, and makes the same state afterwards."""
    if share.category != OPTIMIZER_STATE or share.change or share.bytes < 0:
        return share
    return replace(_early_state(share.bytes, pair), location=share.location, holder=share.holder)


def _early_state(nbytes: int, pair: RunPair) -> Share:
    what = (
        f"{pair.run_name} already has its optimizer state at the peak, and {pair.baseline_name} peaks before its "
        "first update makes any"
    )
    fix = "Load the optimizer's state after that work, or use ckpt-doctor run, which brings it in at the first update."
    return Share("extra-tensors", nbytes, what, fix, category=OPTIMIZER_STATE)


def _by_container(entries: list[Entry]) -> Iterator[Entry]:
    """Several items of one container, such as the modules in an unpickled dict, go by the container's name."""

    def key(entry: Entry) -> tuple[str, str | None, bool]:
        return (entry.holder or "").partition("[")[0], entry.location, entry.bytes > 0

    holders: dict[object, set[str | None]] = {}
    for entry in entries:
        holders.setdefault(key(entry), set()).add(entry.holder)
    for entry in entries:
        container = key(entry)[0]
        if entry.category == OTHER and container and len(holders[key(entry)]) > 1:
            yield replace(entry, holder=container, description=f"`{container}`")
        else:
            yield entry


def unexplained(nbytes: int) -> Share:
    return Share("unexplained", nbytes, "memory that belongs to no tensor that was found", UNEXPLAINED_FIX)


def _rest(nbytes: int, pair: RunPair) -> Share:
    """For what the measured peaks have beyond their ledgers."""
    process, name = (pair.run, pair.run_name) if nbytes > 0 else (pair.baseline, pair.baseline_name)
    if step := _later_peak(process):
        what = f"{name} peaks at step {step}, after the first steps that its ledger covers"
        fix = "Look at what that step does differently. With --steps up to 20, the ledger covers every step."
        return Share("extra-tensors", nbytes, what, fix, category=ACTIVATIONS)
    for process in (pair.run, pair.baseline):
        ledger = ledger_of(process, TRAINING)
        if not (is_on_gpu(process) and ledger and ledger.at_peak):
            return unexplained(nbytes)
    # A history of CUDA's allocator has every request, and lacks only what the allocator added to them.
    return Share("allocator-layout", nbytes, "the allocator rounds the tensors up to other blocks", "")


def _later_peak(process: Process) -> int | None:
    """The step of the training peak, if that is well above the peak that the ledger is of."""
    ledger, steps = ledger_of(process, TRAINING), process.all(Step)
    if ledger is None or not ledger.at_peak or not steps:
        return None
    highest = max(steps, key=lambda step: step.peak_allocated_bytes or 0)
    covered = max((step.peak_allocated_bytes or 0 for step in steps if step.step <= ledger.step), default=0)
    return highest.step if (highest.peak_allocated_bytes or 0) - covered > noticeable_bytes(process) else None


def _group_of(entry: Entry) -> tuple[object, ...]:
    if entry.category in (PARAMETERS, OPTIMIZER_STATE, BUCKETS, UNOWNED):
        return (entry.category,)
    # Two runs can peak at different moments of a step, so only the sum of what a step makes can be compared.
    if entry.category in PASSING or (entry.category == OTHER and not entry.lasts):
        return ("passing",)
    return (entry.category, entry.load, entry.holder or entry.location, entry.bytes > 0)


def _shares_of(entries: list[Entry], pair: RunPair, changes: list[ConfigChange]) -> Iterator[Share]:
    nbytes = sum(entry.bytes for entry in entries)
    main = max(entries, key=lambda entry: entry.bytes if nbytes > 0 else -entry.bytes)
    if main.category == UNOWNED:
        yield _rest(nbytes, pair)
        return
    if main.category == BUCKETS and not any(change.code == NEEDED_LATER for change in changes):
        yield _bucket_share(nbytes, pair)
        return
    for change in changes:
        if _accounts_for(change, main, pair) and nbytes:
            # Orphaned state is only so large, and the rest then has another reason.
            part = min(nbytes, change.bytes) if change.code == "orphan-state" and change.bytes else nbytes
            what = f"{_noun(main)}, because {change.what}"
            holder = change.holder or main.holder
            yield Share(change.code, part, what, change.fix, change.location, holder, change, main.category)
            nbytes -= part
    if nbytes:
        yield _plain_share(main, nbytes, pair)


def _bucket_share(nbytes: int, pair: RunPair) -> Share:
    what = f"{pair.run_name if nbytes > 0 else pair.baseline_name} has more in DDP's gradient buckets"
    fix = "They are as large as the trained parameters. Check that both runs use DDP, and train the same parameters."
    return Share("ddp-buckets", nbytes, what, fix, category=BUCKETS)


def _accounts_for(change: ConfigChange, entry: Entry, pair: RunPair) -> bool:
    if change.code == "orphan-state" and entry.bytes < 0:
        return False
    # Without a history, all that a step makes is one entry.
    is_whole_step = entry.category in PASSING and not any(
        ledger and ledger.at_peak for ledger in (ledger_of(pair.run, TRAINING), ledger_of(pair.baseline, TRAINING))
    )
    if entry.category == BUCKETS:
        return change.code == NEEDED_LATER
    return entry.category in change.explains or (is_whole_step and bool(set(change.explains) & set(PASSING)))


def _noun(entry: Entry) -> str:
    if entry.category in PASSING:
        return "memory within a step"
    return entry.category.replace("_", " ")


def _plain_share(main: Entry, nbytes: int, pair: RunPair) -> Share:
    """For bytes that no change of set-up accounts for. `main` is the largest of their entries."""
    process, name = (pair.run, pair.run_name) if nbytes > 0 else (pair.baseline, pair.baseline_name)
    location = location_of(main, process)
    is_shared = _has_holder(pair.baseline if nbytes > 0 else pair.run, main.holder)
    load = load_numbered(process, main.load)
    if nbytes > 0 and is_shared and is_collected_by_then(pair.run, pair.baseline, main.holder, nbytes):
        what = f"training collects tensors in `{main.holder}`, so any run has this much more by then"
        return Share(NEEDED_LATER, nbytes, what, PLAN_FOR_IT, None, main.holder, category=main.category)
    if main.category == CHECKPOINT and nbytes > 0:
        held = f"by `{main.holder}`" if main.holder else "by something that no variable leads to"
        # A strategy's lines are in no file of the user's.
        subject = "the loaded checkpoint"
        if load and not (load.location or "").startswith("<"):
            subject = f"the checkpoint loaded {where_loaded(process, load)}"
        what = f"{subject} is still held {held}"
        if main.optimizer_states > 1:
            what += f", which has {main.optimizer_states} optimizer states in it"
        return Share("checkpoint-retained", nbytes, what, RELEASE_FIX, location, main.holder, category=CHECKPOINT)
    is_one_sided = False
    if main.category in PASSING and not main.location:
        what = f"{name}'s steps make more gradients, activations and temporaries"
    elif main.category in PASSING or not main.lasts:
        what = f"{name}'s steps make more, above all {describe(main, process)}"
    elif main.category in (PARAMETERS, OPTIMIZER_STATE) or is_shared:
        what = f"{name} has more {describe(main, process)}"
    else:
        what = f"only {name} has {describe(main, process)}"
        what += "" if main.holder else ", which no variable leads to"
        is_one_sided = bool(main.holder)
    fix = _fix_for(main)
    return Share("extra-tensors", nbytes, what, fix, location, main.holder, None, main.category, is_one_sided)


def _has_holder(process: Process, holder: str | None) -> bool:
    return bool(holder) and any(entry.holder == holder for entry in entries_of(process, TRAINING))


def _fix_for(entry: Entry) -> str:
    if entry.category in PASSING or not entry.lasts:
        return "Check what that line does differently: it may depend on a setting, or on the step or the epoch."
    if entry.category in (PARAMETERS, OPTIMIZER_STATE):
        return "Check that both runs build the same models and optimizers, and that each of them is in use."
    if not entry.holder:
        return "Look for what keeps that line's result: a reference cycle, a hook, or a library's own cache."
    return f"If training does not need `{entry.holder}`, release it after its last use, or keep it on the CPU."


def startup_share(pair: RunPair, nbytes: int) -> Share:
    """For the bytes by which start-up peaks above training."""
    if nbytes < 0:
        return Share("load-peak", nbytes, f"{pair.baseline_name}'s start-up peaks higher than its training", "")
    if (replaced := replaced_state(pair.run)) and 2 * replaced.replaced_bytes >= nbytes:
        return Share("load-peak", nbytes, state_twice(pair.run, replaced), STATE_TWICE_FIX, replaced.location)
    what, fix = "loading peaks higher than training does", LOAD_PEAK_FIX
    loads = checkpoint_loads(pair.run)
    left = _only_at_startup(pair)
    passing = [entry for entry in left if not entry.lasts] or left
    if not passing:
        return Share("load-peak", nbytes, what, fix, loads[0].location if loads else None)
    main = passing[0]
    if main.load is None:
        fix = "Make fewer copies at once while loading, or make them on the CPU. safe_resume() makes none."
    what = f"start-up peaks higher than training does, with {itemise(passing, pair.run)}"
    if copies := state_beside_loaded(pair.run):
        what += f"; and {second_state(copies, pair.run)}"
    return Share("load-peak", nbytes, what, fix, location_of(main, pair.run), main.holder)


def _first_step_share(pair: RunPair, nbytes: int) -> Share:
    """For the bytes by which a run peaks above its later steps, between its first forward pass and its first update."""
    process, name = (pair.run, pair.run_name) if nbytes > 0 else (pair.baseline, pair.baseline_name)
    first, later = ledger_of(process, FIRST_STEP), ledger_of(process, TRAINING)
    left = [entry for entry in subtract(first.entries, later.entries) if entry.bytes > 0] if first and later else []
    what = f"before its first update, {name} peaks higher than its later steps do"
    fix = "That is work which is done once, such as a trial forward pass. Do it under torch.no_grad(), or earlier."
    if not left:
        return Share("extra-tensors", nbytes, what, fix)
    what += f", with {itemise(left, process)}"
    if 2 * sum(entry.bytes for entry in left if entry.load is not None) >= abs(nbytes):
        main = next((entry for entry in left if entry.load is not None), left[0])
        return Share("load-peak", nbytes, what, LOAD_PEAK_FIX, location_of(main, process), main.holder)
    return Share("extra-tensors", nbytes, what, fix, location_of(left[0], process), left[0].holder)


def _evaluation_share(pair: RunPair, nbytes: int, peaks: Peaks, baseline_peaks: Peaks) -> Share:
    """For the bytes by which an evaluation peaks above training."""
    process, name = (pair.run, pair.run_name) if nbytes > 0 else (pair.baseline, pair.baseline_name)
    what = f"{name}'s evaluation peaks higher than its training"
    if not (baseline_peaks if nbytes > 0 else peaks).get(EVALUATION):
        what = f"only {name} evaluates within the measured steps, and that peaks higher than training"
    passing = entries_of(process, EVALUATION, *PASSING, OTHER)
    main = max(passing, key=lambda entry: entry.bytes, default=None)
    if main is None:
        return Share("evaluation-peak", nbytes, what, _EVALUATION_FIX)
    what += f", with {itemise(passing, process, 2)}"
    return Share("evaluation-peak", nbytes, what, _EVALUATION_FIX, main.location, main.holder)


_EVALUATION_FIX = (
    "This is other work, and not a cost of the load: the other run will reach it too when it evaluates. To lower it, "
    "evaluate in smaller batches."
)
