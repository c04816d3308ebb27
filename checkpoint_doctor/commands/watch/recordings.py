"""report: reads a recording or one of PyTorch's own memory snapshots, and runs nothing."""

import contextlib
import math

from ...analysis import allocator
from ...analysis.need.crash import crash_sentences, fragmentation
from ...analysis.need.replayed import view_of
from ...analysis.processes import by_rank
from ...analysis.run.verdict import diagnose_run
from ...base.errors import CheckpointError, UsageError
from ...base.findings import by_importance, finding
from ...base.results import Rank, RunReport
from ...base.secrets import hiding_secrets
from ...base.text import clip, format_size, listing, parse_size
from ...checkpoints.storage.file_bytes import opened, read_at, source_of
from ...checkpoints.storage.paths import PathLike, local_path
from ...recording.events import Setup
from ...recording.memory_events import AllocatorTrace
from ...recording.reader import Recording, joined, read_recording, repeated_ranks

_PICKLE = b"\x80"


def is_snapshot(path: PathLike) -> bool:
    """Whether it is a pickle, as PyTorch's memory snapshots are. Any error is left for the reading."""
    with contextlib.suppress(OSError, CheckpointError), opened(source_of(local_path(path))) as file:
        return read_at(file, 0, 1) == _PICKLE
    return False


@hiding_secrets
def report(path: PathLike | list[str], memory_limit: str | int | None = None) -> RunReport:
    """A list has the recordings of one job's nodes.

    `memory_limit` is the limit that a snapshot's run had, or the card against which to forecast a resume.
    """
    limit = None if memory_limit is None else parse_size(memory_limit)
    paths = path if isinstance(path, list) else [path]
    if snapshots := list(filter(is_snapshot, paths)):
        if len(paths) > 1:
            raise UsageError(f"{snapshots[0]} is a memory snapshot, which is of one process. Give it alone.")
        return diagnose_snapshot(allocator.read_snapshot(local_path(paths[0]), limit_bytes=limit))
    recordings = [read_recording(local_path(each)) for each in paths]
    _require_one_job(recordings)
    recording = joined(sorted(recordings, key=lambda each: min(by_rank(each), default=math.inf)))
    for event in recording.all(AllocatorTrace):
        event.capacity_bytes = limit or event.capacity_bytes
    return diagnose_job(recording)


def _require_one_job(recordings: list[Recording]) -> None:
    nodes = [each.node for each in recordings if each.node]
    sizes = {setup.world_size for each in recordings if (setup := each.last(Setup))}
    if repeated := repeated_ranks(recordings):
        reason = f"rank {repeated[0]} is in more than one"
    elif len({node.job for node in nodes}) > 1:
        reason = "they were made by different runs"
    elif len(sizes) > 1:
        reason = f"their jobs have {listing(sorted(sizes))} ranks"
    else:
        return
    raise UsageError(
        f"{listing([each.path for each in recordings], 3)} are not the nodes of one job: {reason}. To compare two "
        "runs, use ckpt-doctor diff."
    )


def diagnose_job(recording: Recording) -> RunReport:
    """Also says which node failed, and which ranks are missing."""
    result = diagnose_run(recording)
    if (node := recording.node) and result.exit_status:
        result.verdict += f" The failure was on {node.name}" + (f": {clip(node.cause, 300)}" if node.cause else ".")
    if (setup := recording.last(Setup)) and (seen := len(by_rank(recording))) < setup.world_size:
        result.notes.append(
            f"The job has {setup.world_size} ranks, and this is of {seen}. If the others trained on other nodes, give "
            "every node's recording to ckpt-doctor report."
        )
    return result


def diagnose_snapshot(trace: allocator.Trace) -> RunReport:
    found = allocator.explain(trace)
    view = view_of(trace, found.position, loads_at=[])
    rank = Rank(
        rank=0,
        steps=0,
        device="cuda",
        peak_allocated_bytes=allocator.peak(trace).tensor_bytes,
        peak_reserved_bytes=max((reserved for _, _, reserved in view.timeline), default=found.reserved_bytes),
        needed_bytes=found.needed_bytes,
        allocator=view,
    )
    result = RunReport(script=[], ranks=[rank], findings=list(fragmentation(found)))
    if found.not_replayed:
        result.notes.append(found.not_replayed)
    elif not found.failure:
        rank.replayed_reserved_bytes = allocator.replay(allocator.verify(trace)).peak_reserved_bytes
    if not found.complete:
        result.notes.append(
            "The history begins after the run did, and there are no segments, so the sizes are too low."
        )

    if failure := found.failure:
        place = f" at {failure.line}" if failure.line else ""
        caught = " The program caught the error and went on." if failure.caught else ""
        result.verdict = f"Memory ran out{place}.{caught} {crash_sentences(found)}"
        fix = "See the fragmentation finding." if result.findings else "Lower the batch size, or keep fewer tensors."
        message = f"A request for {format_size(failure.request_bytes)} failed{place}.{caught}"
        result.findings.append(
            finding("out-of-memory", message, fix, failure.request_bytes, failure.line, harmless=failure.caught)
        )
    else:
        result.verdict = (
            f"The snapshot shows no out-of-memory error. Tensors peaked at {format_size(found.tensor_bytes)}, with "
            f"{format_size(found.reserved_bytes)} reserved."
        )
        if found.needed_bytes is not None:
            result.verdict += f" By replay, the run needs {format_size(found.needed_bytes)}."
    result.findings = by_importance(result.findings)
    return result
