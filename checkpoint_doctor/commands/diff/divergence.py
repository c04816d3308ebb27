"""Lines up two runs' steps, and finds where their values first differ."""

from dataclasses import dataclass, field

from ...analysis.state_diff.ranks import RankCheck, compared_names, resumed_stretch
from ...analysis.state_diff.wording import describe_difference
from ...analysis.step_diff import (
    GRADIENTS,
    INPUTS,
    LOSS,
    ORDER,
    RATE,
    RNG,
    STARTING_WEIGHTS,
    STATE,
    Difference,
    compare_fingerprints,
)
from ...analysis.training_state import first_steps, track
from ...base.findings import Finding, finding
from ...base.text import counted, listing, quoted
from ...recording.events import Fingerprint, Step
from ...recording.reader import Process
from ...recording.state_events import Save, Stretch

_ADVICE = {
    STARTING_WEIGHTS: "Build both models from the same seed, or load the same weights.",
    INPUTS: "Check the data order, the augmentation's seed, and that a resumed loader continues where it stopped.",
    RNG: "Seed both runs alike, and restore the generators when resuming, as safe_resume() does.",
    LOSS: "Look at the labels, buffers, other modules, precision, train or eval mode, and the loss scale.",
    RATE: "Check how often the scheduler steps, and that its state is restored.",
    GRADIENTS: "With the same loss, look at clipping, accumulation, loss scaling and nondeterministic kernels.",
    STATE: "With the same gradients, look at the optimizer's settings, and that its state is restored.",
}
_ASK_CHECK_RESUME = "ckpt-doctor check-resume tells where it was lost."
_FINGERPRINTS = "each step's inputs, loss and learning rate, and the first optimizer's weights and gradients"


@dataclass
class Divergence:
    sentence: str
    # How many steps of A had been done when B began.
    offset: int = 0
    steps_compared: int = 0
    step: int | None = None
    cause: str | None = None
    findings: list[Finding] = field(default_factory=list)
    # A sentence that says what was compared, and what was not.
    scope: str = ""


@dataclass
class _Found:
    """In the steps of the run that began earlier."""

    step: int
    cause: str
    # Where the state was compared, it says more than the cause does.
    words: str = ""
    findings: list[Finding] = field(default_factory=list)


def find_divergence(pairs: list[tuple[Process, Process]], versions: tuple[int, int]) -> Divergence:
    """The earliest over the ranks that both runs have. `versions` are those of the two recordings' formats."""
    if not all(_fingerprinted(process) for pair in pairs for process in pair):
        return Divergence("To find where the runs diverge, record both with watch --fingerprint.")
    if (is_old := versions[0] == 1) != (versions[1] == 1):
        older = "A" if is_old else "B"
        return _unknown(
            f"{older} was recorded by an earlier release, with other digests, so whether the runs agree is unknown.",
            f"Record {older} again with watch --fingerprint.",
        )
    checks, b_is_later = _resumes(pairs)
    if checks:
        assert checks[0].fresh.stretch is not None
        done, recorded = checks[0].fresh.stretch.steps_done, checks[0].fresh.stretch.recorded_steps
    else:
        guess = _guessed_offset(*pairs[0])
        b_is_later, done, recorded = guess >= 0, abs(guess), abs(guess)
    ordered = [(a, b) if b_is_later else (b, a) for a, b in pairs]
    shared = [_shared_steps(earlier, later, recorded) for earlier, later in ordered]
    found = [item for check in checks if (item := _in_state(check, done))]
    if not found:
        firsts = (next(compare_fingerprints(rank, after_resume=done > 0), None) for rank in shared)
        found = [_Found(done + first.step, first.what) for first in firsts if first]
    compared = len(shared[0])
    result = Divergence("", done if b_is_later else -done, compared)
    later, earlier = "BA" if b_is_later else "AB"
    lined_up = f"{later} begins after step {done:,} of {earlier}. " if done else ""
    if found:
        first = min(found, key=lambda item: (item.step, ORDER.index(item.cause)))
        result.step, result.cause = first.step, "weights" if first.cause == STATE else first.cause
        words = first.words or f"first in the {result.cause}"
        result.sentence = f"{lined_up}The runs diverge at step {first.step:,}, {words}."
        result.findings = first.findings or [finding("runs-diverge", result.sentence, _ADVICE[first.cause])]
    elif compared:
        result.sentence = (
            f"{lined_up}What was compared agrees bit for bit over the {counted(compared, 'step')} that they share."
        )
    else:
        result.sentence = f"{lined_up}They share no step, so whether they agree is unknown."
        result.findings = _unknown(result.sentence, f"Record more steps of {earlier}.").findings
    result.scope = _scope(checks)
    if is_old and checks:
        result.scope += " Both recordings are of format 1, whose digests of state miss some differences."
    return result


def _unknown(sentence: str, fix: str) -> Divergence:
    return Divergence(sentence, findings=[finding("not-comparable", sentence, fix)])


def _resumes(pairs: list[tuple[Process, Process]]) -> tuple[list[RankCheck], bool]:
    """The ranks on which one run resumed from a save of the other, and whether B is the one that did."""
    if checks := [check for a, b in pairs if (check := resume_of(a, b))]:
        return checks, True
    return [check for a, b in pairs if (check := resume_of(b, a))], False


def _scope(checks: list[RankCheck]) -> str:
    if not checks:
        return f"Compared: {_FINGERPRINTS}. Not compared: other state, such as buffers, an EMA or a scaler."
    names = quoted(compared_names(checks[0].fresh.first, checks[0].resumed.first), 12)
    ranks = (
        f" on rank {listing(check.rank for check in checks)}" if checks[0].fresh.process.setup.world_size > 1 else ""
    )
    return f"Compared: the state of {names}{ranks} in the first steps after the save, and {_FINGERPRINTS}."


def _in_state(check: RankCheck, done: int) -> _Found | None:
    difference = check.divergence
    lost = check.state_diff.lost
    if lost:
        is_in_model = lost[0].kind in ("structure", "weights", "buffers")
        cause = STARTING_WEIGHTS if is_in_model or not difference else _cause(check, difference)
        findings = [
            finding("runs-diverge", describe_difference(item), _ASK_CHECK_RESUME, holder=item.name) for item in lost
        ]
        words = f"with a difference in {quoted(item.name for item in lost)} from the start"
        return _Found(done + (difference.step if difference else 1), cause, words, findings)
    if difference is None:
        return None
    found = _Found(done + difference.step, _cause(check, difference))
    if difference.keys:
        found.words = f"first in `{''.join(difference.keys[0])}`"
        messages = [describe_difference(item) for item in check.suspects if item.holder == difference.keys[0][0]]
        message = " ".join([f"The runs diverge {found.words}.", *messages[:3]])
        found.findings = [finding("runs-diverge", message, "ckpt-doctor check-resume tells which value causes it.")]
    return found


def _cause(check: RankCheck, difference: Difference) -> str:
    return RNG if difference.what == LOSS and check.generators else difference.what


def _fingerprinted(process: Process) -> dict[int, Step]:
    return {step.step: step for step in process.all(Step) if step.fingerprint}


def _prints(step: Step) -> Fingerprint:
    return step.fingerprint or Fingerprint()


def _steps_before_training(process: Process) -> int:
    """Loaders take a step with no pass before it, to make the optimizer create its state."""
    stretch = first_steps(process)
    return stretch.recorded_steps if stretch else 0


def _guessed_offset(a: Process, b: Process) -> int:
    """B's starting weights show where in A it took over. Failing that, the optimizers' own counts do."""
    first_a, first_b = (_first_prints(process) for process in (a, b))
    if first_a.weights_before == first_b.weights_before:
        return 0
    for sign, earlier, first in ((1, a, first_b), (-1, b, first_a)):
        for number, step in _fingerprinted(earlier).items():
            if _prints(step).weights == first.weights_before:
                return sign * number
            if _prints(step).weights == first.weights:
                return sign * (number - 1)
    if a.setup.steps_done_before is None or b.setup.steps_done_before is None:
        return 0
    return b.setup.steps_done_before - a.setup.steps_done_before


def _first_prints(process: Process) -> Fingerprint:
    step = _fingerprinted(process).get(_steps_before_training(process) + 1)
    return _prints(step) if step else Fingerprint()


def _shared_steps(earlier: Process, later: Process, recorded: int) -> list[tuple[Step, Step]]:
    """`later` began after that many of the other's recorded steps."""
    ours, theirs = (list(_fingerprinted(process).values()) for process in (earlier, later))
    return list(
        zip(ours[recorded or _steps_before_training(earlier) :], theirs[_steps_before_training(later) :], strict=False)
    )


def resume_of(earlier: Process, later: Process) -> RankCheck | None:
    """None unless `later` begins with trained tensors that `earlier` saved, and both went on from there."""
    saves = {save.stretch: save for save in earlier.all(Save)}
    trained = _first_tensors(later) - _first_tensors(earlier) if saves else set()
    shared = {number: len(trained & save.contents.keys()) for number, save in saves.items()}
    if not any(shared.values()):
        return None
    number = max(shared, key=shared.__getitem__)
    fresh = track(earlier, next(stretch for stretch in earlier.all(Stretch) if stretch.number == number))
    check = RankCheck(earlier.rank, fresh, resumed_stretch(later, fresh), [saves[number]])
    return check if fresh.updates and check.resumed.updates else None


def _first_tensors(process: Process) -> set[str]:
    """The digests of the trained weights and the optimizers' state, as the run's first step begins."""
    stretch = first_steps(process)
    values = [entry.value for entry in track(process, stretch).first.values()] if stretch else []
    return {value.digest for value in values if value.shape and (value.stepped or value.kind == "optimizer-state")}
