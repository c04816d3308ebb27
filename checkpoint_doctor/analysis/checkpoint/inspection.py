"""inspect: what a checkpoint holds, and what resuming it will cost."""

import fnmatch
import heapq

from ...base.collector import collector_paused
from ...base.errors import DamagedError
from ...base.results import Inspection, Progress
from ...checkpoints.formats.reader import name_of_checkpoint, read_index
from ...checkpoints.formats.scalars import Scalars, read_optimizer_scalars, read_progress
from ...checkpoints.formats.verify import Verification, verify_data
from ...checkpoints.index import Index
from ...checkpoints.storage.entries import file_size
from ...checkpoints.storage.paths import PathLike, shown
from ...checkpoints.tree import storages
from . import contents
from .contents import Evidence
from .findings import find_problems, notes, verdict
from .forecast import forecast
from .integrity import unreadable
from .optimizer_state import lacking_for_exact_resume
from .underflow import find_underflow

_LARGEST = 5


@collector_paused()
def inspect_checkpoint(
    path: PathLike,
    *,
    verify: bool = False,
    tensors: bool | str = False,
    progress: Progress | None = None,
) -> Inspection:
    """Describe a checkpoint without importing torch or running any of its code.

    Args:
        path: A checkpoint file or folder, or a zip of one. Of a URL such as "s3://bucket/last.pt", only the index
            is fetched, unless `verify` is set.
        verify: Also read all tensor data. This checks the checksums, and finds NaN, Inf and second moments that were
            rounded to zero.
        tensors: True lists every tensor in the result's `tensors`. Text lists those whose name contains it, or
            matches it as a glob.
        progress: Called with a label, the bytes done and the bytes in all, while `verify` reads.

    Returns:
        What the checkpoint holds, a forecast of what loading it costs, and the findings. Damage is a finding.

    Raises:
        CheckpointError: The path is no checkpoint, it is past the reader's limits, or its store cannot be reached.
    """
    try:
        index = read_index(path)
    except DamagedError as error:
        name = name_of_checkpoint(path)
        result = Inspection(path=shown(name), format="unknown", producer=None, file_bytes=file_size(name))
        result.findings = [unreadable(error)]
    else:
        evidence = _read_evidence(index)
        result = _describe(evidence, tensors)
        if verify:
            _verify(evidence, result, progress)
        for summary, section in zip(result.sections, index.sections, strict=True):
            summary.whole = section not in evidence.broken
        result.forecast = [] if evidence.broken else forecast(index)
        result.findings = find_problems(evidence)
        result.notes = notes(evidence, result)
    result.verdict = verdict(result)
    return result


def _read_evidence(index: Index) -> Evidence:
    scalars = Scalars()
    read_optimizer_scalars(index, scalars)
    return Evidence(index, scalars, read_progress(index, scalars))


def _describe(evidence: Evidence, listed: bool | str) -> Inspection:
    index = evidence.index
    found = storages(index.root)
    named = contents.named_tensors(index)
    result = Inspection(
        path=shown(index.path),
        format=index.format,
        producer=contents.producer(index),
        file_bytes=sum(source.size for source in index.sources),
        tensor_count=len(named),
        storage_bytes=sum(storage.nbytes for storage in found),
        step=evidence.progress.shown_step,
        epoch=evidence.progress.epoch,
        sections=contents.summarise_sections(index),
        optimizers=[contents.summarise_optimizer(item, evidence.scalars) for item in index.with_role("optimizer")],
        lacks=lacking_for_exact_resume(index),
    )
    result.dtypes, result.devices = contents.bytes_by(found)
    summaries = [contents.summarise_tensor(*item) for item in named]
    result.largest = heapq.nlargest(_LARGEST, summaries, key=lambda summary: summary.bytes)
    if listed is not False:
        pattern = "" if listed is True else listed
        result.tensors = [item for item in summaries if pattern in item.name or fnmatch.fnmatchcase(item.name, pattern)]
    return result


def verified(index: Index, progress: Progress | None) -> Verification:
    done, total = 0, sum(storage.nbytes for storage in storages(index.root) if storage.offset is not None)

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress:
            progress("verifying", done, total)

    return verify_data(index, advance=advance)


def _verify(evidence: Evidence, result: Inspection, progress: Progress | None) -> None:
    checked = evidence.verification = verified(evidence.index, progress)
    evidence.underflow = find_underflow(evidence.index, evidence.scalars)
    result.verified = {"checked_bytes": checked.checked_bytes, "bytes_without_checksum": checked.bytes_without_checksum}
