"""convert: any checkpoint as one .pt or .safetensors file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...base.collector import collector_paused
from ...base.errors import UsageError
from ...base.results import Change, Conversion, Dropped, Progress
from ...base.text import format_size, listing
from ...checkpoints.formats.reader import damage_error, read_index
from ...checkpoints.formats.readers.distributed_folder import paths_that_differ_by_rank, ranks_with_metadata
from ...checkpoints.formats.salvage import is_whole
from ...checkpoints.formats.sections.state_dicts import is_module
from ...checkpoints.index import HEADER_KEY, Index, Section, dotted, key_text
from ...checkpoints.keys import OTHER_RANKS_KEY
from ...checkpoints.rewrite import zero
from ...checkpoints.rewrite.selection import as_names, chosen_sections, content, is_inside, refuse_own_states, tree_of
from ...checkpoints.rewrite.trees import ABSENT, with_sections
from ...checkpoints.rewrite.writing import explained, is_safetensors, new_destination, write_tree
from ...checkpoints.storage.paths import PathLike, shown, split
from ...checkpoints.tree import named_children
from .weights import Caster, Renamer, checked_dtype

_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".pth.tar")
# What save_pretrained writes. The key `model` of such a folder is in none of its files.
_WEIGHTS_FOLDERS = ("sharded", "folder", "peft")
# Why the rest is left out without --only, by whether the destination is a safetensors file.
_WEIGHTS_ONLY = {
    True: "A .safetensors file holds only the model. Write a .pt to keep the rest.",
    False: "It is no part of the weights.",
}
_NOTHING_WRITTEN = "Nothing was written."


@collector_paused()
def convert_checkpoint(
    source: PathLike,
    destination: PathLike,
    *,
    only: str | Sequence[str] | None = None,
    dtype: object = None,
    rename: Mapping[str, str] | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Write any checkpoint that `inspect_checkpoint` reads as one file, with its shards merged.

    It needs no GPU, process group or model code, runs none of the checkpoint's code, and streams every tensor.

    Args:
        source: A checkpoint file or folder, as a path or a URL. It is never changed.
        destination: A new file, as a path or a URL. Its suffix gives the format: .pt or .safetensors.
        only: The sections to keep, by key or by role, such as "ema". A single one is written as a bare state dict.
        dtype: What to cast floating-point weights to, such as "bfloat16" or torch.bfloat16.
        rename: Old prefix to new prefix, for the keys of the weights, such as {"module.": ""}.
        progress: Called with a label, the bytes done and the bytes in all.

    Returns:
        What was changed and what was dropped.

    Raises:
        CheckpointError: The source is damaged, the destination exists, or a value would overflow. No file is left.
    """
    path, names = new_destination(destination, source), as_names(only)
    if not split(path)[1].lower().endswith(_SUFFIXES):
        raise UsageError(f"Cannot write {path}. End its name with {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}.")
    target = None if dtype is None else checked_dtype(dtype)
    index = read_index(source)
    result = Conversion(source=shown(index.path), destination=shown(path))
    merges = zero.can_merge(index) and names in ([], ["model"])
    if index.damage and (merges or not names):
        raise damage_error(index)
    with explained(index.path, _NOTHING_WRITTEN):
        result.notes += _rank_notes(index)
        if merges:
            index = zero.merged(index, result)
        sections = chosen_sections(index, names) if names else _default_sections(index, path)
        if not names or len(sections or ()) > 1:
            refuse_own_states(index)
    if not all(is_whole(index, section) for section in sections or ()):
        raise damage_error(index)
    if sections is not None:
        reason = "Not chosen by --only." if names else _WEIGHTS_ONLY[is_safetensors(path)]
        result.dropped += [Dropped(name, reason) for name in _left_out(index, sections)]
    with explained(index.path, _NOTHING_WRITTEN):
        write_tree(index, _tree(index, sections, target, rename or {}, result), path, result, progress)
    result.verdict = f"Wrote {result.destination} ({format_size(result.file_bytes)})."
    return result


def _default_sections(index: Index, path: str) -> list[Section] | None:
    """None for the whole tree. What loads a safetensors file expects the keys of a model."""
    is_weights = index.format in _WEIGHTS_FOLDERS and len(index.sections) == 1
    return (index.with_role("model") or None) if is_weights or is_safetensors(path) else None


def _tree(
    index: Index, sections: list[Section] | None, dtype: str | None, rename: Mapping[str, str], result: Conversion
) -> Any:
    kept = index.sections if sections is None else sections
    weights = [section for section in kept if section.role in ("model", "ema")]
    if not weights and sections:
        # The user named these, so they are what the options are for.
        weights = [section for section in kept if section.role == "other"]
    if not weights and (dtype or rename):
        raise UsageError("there are no weights to cast or rename. Name them with --only")
    states = {section: content(section) for section in weights if dtype or rename}
    if dtype:
        caster = Caster(dtype, result)
        states = {section: caster.cast(section, state) for section, state in states.items()}
        if any(section.role == "optimizer" for section in kept):
            result.notes.append("Optimizer state keeps its dtype, since a cast can round it to zero.")
    if rename:
        renamer = Renamer(rename, result)
        states = {section: renamer.weights(section, state) for section, state in states.items()}
        renamer.check_all_used()
        states |= {section: renamer.optimizer(section) for section in kept if section.role == "optimizer"}
        if "parameter_names" in index.header:
            header = index.header | {"parameter_names": renamer.names(index.header["parameter_names"])}
            index = replace(index, root=index.root | {HEADER_KEY: header})
    for section in weights:
        if is_module(section.node) and (sections or section in states):
            result.changed.append(Change(section.key, "A pickled module is now its state dict.", noticed=True))
    if sections is None:
        return with_sections(index, states | _without_partitions(index, result))
    if len(sections) == 1 and sections[0].path and index.format not in _WEIGHTS_FOLDERS:
        result.changed.append(Change(sections[0].key, "The file is this alone, with no key around it.", noticed=True))
    return tree_of(index, {section: states.get(section, content(section)) for section in sections})


def _without_partitions(index: Index, result: Conversion) -> dict[Section, Any]:
    """A folder's ZeRO partitions that were not merged. In one file with other ranks', nothing could load them."""
    partitions = zero.partitions(index) if len(index.sources) > 1 else []
    reason = "Only DeepSpeed can load a ZeRO partition. Keep the source to continue the run."
    result.dropped += [Dropped(section.key, reason) for section in partitions]
    if partitions:
        advice = "They are merged only for a model that is whole on each rank."
        if index.format != "deepspeed":
            advice = "For those, convert the folder that the file `latest` names."
        result.notes.append(f"These are the weights as they were saved, and not ZeRO's float32 ones. {advice}")
    return dict.fromkeys(partitions, ABSENT)


def _left_out(index: Index, kept: list[Section]) -> Iterator[str]:
    """The other sections, and the small values at the top."""
    for section in index.sections:
        if not any(section.path == item.path or is_inside(section, item) or is_inside(item, section) for item in kept):
            yield section.key
    taken = {HEADER_KEY}
    for section in [*index.sections, *kept]:
        taken.update(section.path[:1] or named_children(section.node))
    yield from (key_text(key) for key in named_children(index.root) if key not in taken)


def _rank_notes(index: Index) -> list[str]:
    if index.has_own_states:
        return [f"Each rank saved state of its own. The usual keys have rank 0's, and {OTHER_RANKS_KEY} has the rest."]
    if ranks_with_metadata(index) and (paths := paths_that_differ_by_rank(index.path)):
        return [f"The ranks saved different values of {listing(map(dotted, paths), 3)}. Rank 0's were written."]
    if index.format == "deepspeed" and "model" not in index.root and any("mp_rank_01" in stem for stem in index.root):
        return ["Each rank of its model parallelism keeps its own key. Only the model's code knows how they join."]
    return []
