"""repair: a copy of a checkpoint without the faults that a file can be cured of."""

from collections.abc import Collection
from typing import Any

from ...analysis.checkpoint.inspection import inspect_checkpoint, verified
from ...analysis.checkpoint.optimizer_state import stale_optimizers, unlisted_entries
from ...analysis.checkpoint.underflow import half_precision_moments
from ...base.collector import collector_paused
from ...base.errors import DamagedError, UsageError
from ...base.results import Dropped, Progress, Repair
from ...base.text import format_size, listing
from ...checkpoints import keys
from ...checkpoints.formats.reader import read_index
from ...checkpoints.formats.salvage import can_salvage, holds_all, is_whole
from ...checkpoints.index import HEADER_KEY, Index, KeyPath, Section, Storage, dotted
from ...checkpoints.rewrite import zero
from ...checkpoints.rewrite.selection import header_for, refuse_own_states
from ...checkpoints.rewrite.trees import ABSENT, with_sections
from ...checkpoints.rewrite.writing import explained, is_safetensors, new_destination, write_tree
from ...checkpoints.storage.paths import PathLike, shown
from ...checkpoints.tree import as_mapping, named_children, storage_bytes, storages

_WITHOUT = {
    "model": "A resume needs these weights from an earlier checkpoint.",
    "optimizer": (
        "Your script must skip loading it and start a new optimizer, so the resume is not exact: warm the learning "
        "rate up."
    ),
    "ema": "A resume starts its average again.",
    "scheduler": "A resume starts its schedule again, unless you step it forward.",
    "scaler": "A resume finds its loss scale again, and may skip a few steps.",
    "rng": "A resume draws other random numbers.",
    "other": "Code that reads it must do without.",
}
_FILE_FORMATS = ("torch-zip", "torch-legacy", "safetensors", "torchscript", "pickle")


@collector_paused()
def repair_checkpoint(source: PathLike, destination: PathLike, *, progress: Progress | None = None) -> Repair:
    """Write a copy of a checkpoint that `torch.load(weights_only=True)` opens, with the same keys, and mended.

    Of a cut or damaged checkpoint it keeps each section that is whole, and the small values. It also moves tensors to
    the CPU, trims oversized storages, drops stale and orphaned optimizer state, and gives pickled objects a plain
    form. It runs none of the checkpoint's code, and streams every tensor.

    Args:
        source: A checkpoint file or folder, as a path or a URL. It is never changed.
        destination: A new file, as a path or a URL.
        progress: Called with a label, the bytes done and the bytes in all.

    Returns:
        What was changed and what was dropped. Its `findings` are those that no copy can be cured of, such as NaN.

    Raises:
        CheckpointError: No section is whole, or the destination exists. No file is left.
    """
    path = new_destination(destination, source)
    index = read_index(source)
    result = Repair(source=shown(index.path), destination=shown(path))
    with explained(index.path, "Nothing was written."):
        if is_safetensors(path) and index.format != "safetensors":
            raise UsageError("repair keeps its layout, which safetensors cannot hold. Give a .pt file, or use convert")
        if zero.can_merge(index) and not index.damage:
            raise UsageError("only DeepSpeed can load its ZeRO partitions. `ckpt-doctor convert` merges its weights")
        refuse_own_states(index)
        checked = verified(index, progress)
        broken = _broken_sections(index, checked.corrupt_storages)
        write_tree(index, _mended_tree(index, broken, checked.corrupt_storages, result), path, result, progress)
    needs_data = bool(checked.with_nan or checked.trained_with_inf) or any(half_precision_moments(index))
    found = inspect_checkpoint(path, verify=needs_data, progress=progress).findings
    result.findings = [item for item in found if item.severity != "info"]
    result.notes = _notes(index, result)
    result.verdict = _verdict(index, broken, result)
    return result


def _broken_sections(index: Index, corrupt: Collection[Storage]) -> list[Section]:
    def with_other_ranks(section: Section) -> bool:
        tables = [index.header.get(name) for name in (keys.WHOLE_STATES, keys.ENTRIES)]
        return holds_all(index, [named_children(table).get(section.key) for table in tables], corrupt)

    broken = [item for item in index.sections if not (is_whole(index, item, corrupt) and with_other_ranks(item))]
    if (broken or index.damage) and not can_salvage(index, broken):
        raise DamagedError(
            "none of its weights or optimizers is whole, and a part of one cannot continue a run. Copy it again, or "
            "use an earlier checkpoint"
        )
    return broken


def _mended_tree(index: Index, broken: list[Section], corrupt: Collection[Storage], result: Repair) -> Any:
    edits: dict[KeyPath, Any] = {}
    states: dict[Section, Any] = dict.fromkeys(broken, ABSENT)

    def drop(path: KeyPath, reason: str) -> None:
        edits[path] = ABSENT
        result.dropped.append(Dropped(dotted(path), reason))

    for section in broken:
        result.dropped.append(Dropped(section.key, f"{_loss(section, corrupt)} {_WITHOUT[section.role]}"))
    if index.damage and index.format not in _FILE_FORMATS:
        for key in [key for key, tree in named_children(index.root).items() if tree is None]:
            drop((key,), "Its file cannot be read. A resume must do without it.")
    for stale, in_use in stale_optimizers(index):
        # Where the latest is lost, an earlier one is all that is left.
        if holds_all(index, in_use[-1].node, corrupt):
            for section in (section for section in stale if section not in broken):
                drop(section.path, f"It is an earlier state of {in_use[-1].key}. A resume needs only the latest.")
    for section in index.with_role("optimizer"):
        if section not in broken and section.path not in edits and (orphans := unlisted_entries(section)):
            size = format_size(storage_bytes(list(orphans.values())))
            reason = (
                f"{size} of state there, in {len(orphans)} of its entries, belongs to no parameter. No step uses it."
            )
            result.dropped.append(Dropped(dotted((*section.path, "state")), reason))
            if as_mapping(section.node):
                entries = {key: entry for key, entry in section.state["state"].items() if key not in orphans}
                edits[(*section.path, "state")] = entries
    if index.header and broken:
        header = header_for(index.header, index.root.keys() - {section.key for section in broken})
        edits[(HEADER_KEY,)] = {name: table for name, table in header.items() if holds_all(index, table, corrupt)}
        for name in header.keys() - edits[(HEADER_KEY,)].keys():
            result.dropped.append(Dropped(f"{HEADER_KEY}.{name}", "It is not whole. Every rank resumes with rank 0's."))
    return with_sections(index, states, edits)


def _loss(section: Section, corrupt: Collection[Storage]) -> str:
    every = storages(section.node)
    lost, wrong = sum(item.offset is None for item in every), sum(item in corrupt for item in every)
    if count := lost or wrong:
        data = "Its data" if count == len(every) else f"The data of {count:,} of its {len(every):,} tensors"
        return f"{data} {'is missing' if lost else 'does not match its checksum'}."
    return "A part of it is missing."


def _notes(index: Index, result: Repair) -> list[str]:
    notes = [f"The source is not whole: {listing((item.message for item in index.damage), 3)}."] if index.damage else []
    if result.bytes_without_checksum:
        notes.append(
            f"{format_size(result.bytes_without_checksum)} of what was kept has no checksum, so damage inside it "
            "cannot be ruled out."
        )
    if index.format not in _FILE_FORMATS:
        notes.append(
            "The source has several files, and the copy is one, which safe_resume and torch.load read. For a "
            "framework's own loader, repair the one file that is at fault, and put the copy in its place."
        )
    return notes


def _verdict(index: Index, broken: list[Section], result: Repair) -> str:
    wrote = f"Wrote {result.destination} ({format_size(result.file_bytes)})"
    if broken:
        kept = listing(section.key or "the weights" for section in index.sections if section not in broken)
        sentences = [f"{wrote} with {kept}, and without {listing(item.key or 'the weights' for item in broken)}."]
    elif result.changed or result.dropped or index.damage or index.format != "torch-zip":
        sentences = [f"{wrote}{', which torch.load opens' if not is_safetensors(result.destination) else ''}."]
    else:
        sentences = [f"{wrote}. There was nothing to mend."]
    if result.findings:
        sentences.append(f"No copy can be cured of {listing(dict.fromkeys(item.code for item in result.findings))}.")
    return " ".join(sentences)
