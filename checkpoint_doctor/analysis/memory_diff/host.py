"""The host memory that a resumed run keeps beyond a fresh one, and who holds it."""

from collections.abc import Iterator
from dataclasses import replace

from ...base.findings import Finding, finding
from ...base.text import MIB, format_size
from ...recording.events import Census, Holding, Load, Step
from ...recording.memory_events import CHECKPOINT, OTHER, Entry
from ...recording.reader import Process
from ..advice import PLAN_FOR_IT
from ..config_diff import NEEDED_LATER, RunPair
from ..processes import checkpoint_loads, device_of, host_peak, is_on_gpu, last_retained, took_host_memory
from .subtraction import is_collected_by_then, subtract
from .wording import where_loaded

EXTRA_HOST_MEMORY = "extra-host-memory"
# Left out of the advice once that has been tried.
OR_RUN = ", or start with ckpt-doctor run"
_LEAST_BYTES, _LEAST_SHARE = 32 * MIB, 0.02
# Without a holder there is only the process's own figure, which malloc and the loader's queues move about.
_LEAST_UNHELD_BYTES, _LEAST_UNHELD_SHARE = 128 * MIB, 0.25
_READ_ONCE = "Look for two places that read them, such as a constructor and load_state_dict. Clear it in the second."


def extra_host_memory(pair: RunPair) -> Iterator[Finding]:
    """A batch comes and goes, so a holder counts with its least in the run, and with its most in the baseline."""
    mine = _entries(pair.run, _holdings(pair.run, least=True))
    left = subtract(mine, _entries(pair.baseline, _holdings(pair.baseline, least=False)))
    held, least = sum(entry.bytes for entry in left), _least_bytes(pair.baseline)
    for entry in left if held >= least else ():
        if entry.bytes >= least:
            yield _kept_checkpoint(entry, pair.run) if entry.category == CHECKPOINT else _held(entry, pair)
    yield from _unheld(pair, max(0, held))


def host_memory_of_loads(process: Process, loads: list[Load]) -> Iterator[Finding]:
    """What a run shows without a baseline. An attribute may have adopted its tensors, so only a variable counts."""
    least = _least_bytes(process)
    for entry in _checkpoints(process, loads, only_variables=True):
        if entry.bytes >= least:
            yield _kept_checkpoint(entry, process)
    for description, holding in _holdings(process, least=True).items():
        if (repeated := _repeated_bytes(process, description)) >= least:
            yield finding(
                EXTRA_HOST_MEMORY,
                f"{format_size(repeated)} of host memory goes to arrays that {description} has more than once, "
                "which a fresh start may have too.",
                _READ_ONCE,
                repeated,
                holder=holding.name,
                harmless=True,
            )


def _least_bytes(process: Process) -> int:
    return max(_LEAST_BYTES, int(_LEAST_SHARE * (host_peak(process) or 0)))


def _holdings(process: Process, least: bool) -> dict[str, Holding]:
    """By description. A census that lacks a holder says that it had nothing only if its search was complete."""
    censuses, found = process.all(Census), {}
    for description in dict.fromkeys(name for census in censuses for name in census.holders):
        asked = [census for census in censuses if census.search_complete or description in census.holders]
        rows = [census.holders.get(description, Holding(name="")) for census in asked]
        found[description] = (min if least else max)(rows, key=lambda row: row.host_bytes)
    return {description: row for description, row in found.items() if row.host_bytes}


def _repeated_bytes(process: Process, description: str) -> int:
    rows = [census.holders[description] for census in process.all(Census) if description in census.holders]
    return max((row.repeated_bytes or 0 for row in rows), default=0)


def _entries(process: Process, holdings: dict[str, Holding]) -> list[Entry]:
    entries = [
        Entry(category=OTHER, bytes=row.host_bytes, count=row.count, holder=row.name, description=description)
        for description, row in holdings.items()
    ]
    return [*entries, *_checkpoints(process, checkpoint_loads(process))]


def _checkpoints(process: Process, loads: list[Load], only_variables: bool = False) -> Iterator[Entry]:
    """What stays of them on the host, in a run that trains elsewhere."""
    for load in loads if device_of(process) != "cpu" else ():
        kept = last_retained(process, load)
        if not kept or not kept.holders or not took_host_memory(process, load, kept.bytes.get("cpu", 0)):
            continue
        if (holder := kept.holders[0]).is_variable or not only_variables:
            entry = Entry(category=CHECKPOINT, bytes=kept.bytes["cpu"], load=load.number, location=load.location)
            yield replace(entry, holder=holder.name, description=holder.description)


def _kept_checkpoint(entry: Entry, process: Process) -> Finding:
    (load,) = (load for load in process.all(Load) if load.number == entry.load)
    return finding(
        EXTRA_HOST_MEMORY,
        f"Resuming keeps {format_size(entry.bytes)} more host memory: the checkpoint loaded "
        f"{where_loaded(process, load)} is still held by {entry.description}.",
        f"Let go of `{entry.holder}` once nothing reads it any more{OR_RUN}.",
        entry.bytes,
        entry.location,
        entry.holder,
    )


def _held(entry: Entry, pair: RunPair) -> Finding:
    assert entry.description and entry.holder
    mine = _holdings(pair.run, least=True)[entry.description]
    theirs = _holdings(pair.baseline, least=False).get(entry.description)
    opening = f"Resuming keeps {format_size(entry.bytes)} more host memory"
    code, harmless = EXTRA_HOST_MEMORY, False
    fix = f"If training does not need all of `{entry.holder}`, release it after its last use."
    # A buffer of transitions has most observations twice in any run.
    usual_share = _repeated_bytes(pair.baseline, entry.description) / theirs.host_bytes if theirs else 0
    repeated = _repeated_bytes(pair.run, entry.description) - int(usual_share * mine.host_bytes)
    counts = pair.versus(f"{mine.count:,}", f"{theirs.count if theirs else 0:,}")
    if 4 * repeated >= entry.bytes:
        message = f"{opening}: {entry.description} has the same arrays more than once. They number {counts}."
        fix = _READ_ONCE
    elif theirs is None:
        message = f"{opening}, held by {entry.description}, which has none in {pair.baseline_name}."
    elif is_collected_by_then(pair.run, pair.baseline, entry.holder, entry.bytes):
        message = (
            f"Training collects arrays in {entry.description}, so any run has {format_size(entry.bytes)} more host "
            f"memory by this step. They number {counts}."
        )
        code, fix = NEEDED_LATER, PLAN_FOR_IT
    elif mine.count > theirs.count:
        message = f"The resumed run has {format_size(entry.bytes)} more host memory, in {entry.description}: {counts}."
        fix = (
            "If training collects these, an uninterrupted run has as many by that step. If not, see what the load adds."
        )
        harmless = True
    else:
        message = f"{opening}: the arrays in {entry.description} are larger than in {pair.baseline_name}."
        fix = "Check that the load gives them the dtype and the shape that they had."
    return finding(code, message, fix, entry.bytes, mine.made_at, entry.holder, harmless=harmless)


def _unheld(pair: RunPair, held_bytes: int) -> Iterator[Finding]:
    def beyond_tensors(process: Process) -> list[int]:
        steps = [step for step in process.all(Step)[1:] if step.host_bytes]
        return [
            (step.host_bytes or 0) - (0 if is_on_gpu(process) else step.peak_allocated_bytes or 0) for step in steps
        ]

    mine, theirs = beyond_tensors(pair.run), beyond_tensors(pair.baseline)
    if not mine or not theirs:
        return
    nbytes = min(mine) - max(theirs) - held_bytes
    # malloc need not give back what the loaded tensors had.
    loaded = sum(load.bytes.get("cpu", 0) for load in checkpoint_loads(pair.run))
    if nbytes - loaded >= max(_LEAST_UNHELD_BYTES, _LEAST_UNHELD_SHARE * max(theirs)):
        yield finding(
            EXTRA_HOST_MEMORY,
            f"The resumed run has {format_size(nbytes)} more host memory, for which no holder was found.",
            "It may be Python objects, or pages of a buffer that a fresh run has not yet filled. See what the load "
            "brings in besides tensors.",
            nbytes,
            harmless=True,
        )
