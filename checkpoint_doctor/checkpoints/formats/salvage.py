"""Which parts of a cut or damaged checkpoint are still whole.

To get the whole sections of a cut file, index it with `read_index`, which lists damage where `read_whole_index`
raises it, and ask about each section:

    index = read_index(path)
    usable = [section for section in index.sections if is_whole(index, section)]

A whole section is read like one of an undamaged file. `is_whole` also takes a section from `section_at`, and
`holds_all` any other node, such as an extra value or the header. A file of a folder that cannot be read at all has no
section, so do not take an absent section for one that was never saved while `index.damage` is not empty: raise
`reader.damage_error(index)`.

No tensor data is read here. Check checksums while reading as usual, or pass the storages that `verify_data` found
corrupt.
"""

from collections.abc import Collection

from ..index import CompoundTensor, DenseTensor, Index, Section, Storage
from ..tree import children_and_parts, walk


def is_whole(index: Index, section: Section, corrupt: Collection[Storage] = ()) -> bool:
    """Whether the checkpoint still has every tensor and value of this section."""
    if not index.damage and not corrupt:
        return True
    if _is_zero_partition(index, section):
        # One rank's part is of no use without all the others.
        return False
    return holds_all(index, section.node, corrupt)


def can_salvage(index: Index, broken: Collection[Section]) -> bool:
    """Whether anything of worth is whole: weights or an optimizer, or in a file that has neither, any section."""
    return any(section not in broken for section in index.with_role("model", "ema", "optimizer") or index.sections)


def holds_all(index: Index, node: object, corrupt: Collection[Storage] = ()) -> bool:
    """Whether the checkpoint still has everything under a node of its tree."""
    incomplete = {id(part) for part in index.incomplete}
    for _, part in walk(node, children_and_parts):
        if id(part) in incomplete or _lacks_a_chunk(part):
            return False
        if isinstance(part, DenseTensor) and part.storage and (part.storage.offset is None or part.storage in corrupt):
            return False
    return True


def _lacks_a_chunk(node: object) -> bool:
    if not isinstance(node, CompoundTensor) or node.kind != "chunked" or node.parts.get("one_ranks_part"):
        return False
    return bool(sum(chunk.numel for _, chunk in node.parts["chunks"]) < node.numel)


def _is_zero_partition(index: Index, section: Section) -> bool:
    if section.is_partitioned:
        return True
    # Under stage 3, each rank's file of the model has only empty tensors in the weights' places.
    return index.format == "deepspeed" and section.role == "model" and section.key.startswith("zero_pp_rank_")
