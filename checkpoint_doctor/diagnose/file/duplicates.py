"""Optimizer state that a checkpoint holds more than once."""

import re
from collections import Counter
from collections.abc import Iterator

from ...core.finding import Finding, finding
from ...core.index import Index, Placeholder, Section, dotted, key_text
from ...core.text import counted, format_size, listing
from ...core.tree import storages, walk
from ...formats.sections.pairing import distinct_weights, moments, parameter_shape
from ...formats.sections.state_dicts import optimizer_state
from .evidence import REPAIR, Check, Evidence

_PAST = re.compile(r"(?<![a-z])(history|old|older|prev|previous|past|stale|backups?|snapshots)(?![a-z])")


def optimizer_in_scheduler(evidence: Evidence) -> Iterator[Finding]:
    index = evidence.index
    for section in index.with_role("scheduler"):
        dragged = [node for _, node in walk(section.node) if isinstance(node, Placeholder) and optimizer_state(node)]
        if dragged and index.with_role("optimizer"):
            nbytes = sum(storage.nbytes for storage in storages(dragged))
            yield finding(
                "duplicate-state",
                f"{section.key} holds a whole pickled {dragged[0].name}, with {format_size(nbytes)} of parameters "
                "and state. Loading it gives the scheduler a second optimizer, which keeps those tensors alive.",
                "Leave the optimizer out of the scheduler's state_dict(). safe_resume() keeps the scheduler's own. "
                f"{REPAIR} writes a copy without it.",
                nbytes,
            )


def stale_optimizers(index: Index) -> Iterator[tuple[list[Section], list[Section]]]:
    """For each optimizer that has them: its stale states, and those in use.

    Optimizers that look alike are ordinary: twin networks, two losses, one for each rank. A history is not.
    """
    alike: dict[object, list[Section]] = {}
    for optimizer in _every_optimizer(index):
        alike.setdefault(_layout(optimizer), []).append(optimizer)
    for copies in alike.values():
        stale = _stale_among(copies, index) if len(copies) > 1 else []
        in_use = [copy for copy in copies if copy not in stale]
        if _wasted_bytes(stale, in_use):
            yield stale, in_use


def _wasted_bytes(stale: list[Section], in_use: list[Section]) -> int:
    wasted = storages([copy.node for copy in stale]).keys() - storages([copy.node for copy in in_use]).keys()
    return sum(storage.nbytes for storage in wasted)


def stale_copies(evidence: Evidence) -> Iterator[Finding]:
    for stale, in_use in stale_optimizers(evidence.index):
        nbytes = _wasted_bytes(stale, in_use)
        yield finding(
            "duplicate-state",
            f"Beside {in_use[-1].key}, it holds {counted(len(stale), 'stale state')} of the same optimizer, "
            f"{format_size(nbytes)} in all: {listing((copy.key for copy in stale), 3)}. torch.load loads every "
            "one, and a resume needs only the latest.",
            "Save only the latest optimizer state. Do not carry the loaded one into the next checkpoint. "
            f"{REPAIR} writes a copy without the rest.",
            nbytes,
        )


def _every_optimizer(index: Index) -> Iterator[Section]:
    """Also those in save_checkpoint's extras, which are not searched for sections."""
    yield from index.with_role("optimizer")
    for section in index.with_role("other") if index.header else []:
        for path, node in walk(section.node):
            if isinstance(node, dict) and (state := optimizer_state(node)):
                yield Section("optimizer", (*section.path, *path), node, state)


def _layout(optimizer: Section) -> object:
    return tuple(
        frozenset((key_text(key), moment.shape) for key, moment in moments(entry).items())
        for entry in optimizer.state["state"].values()
    )


def _stale_among(copies: list[Section], index: Index) -> list[Section]:
    named_as_past = [copy for copy in copies if _PAST.search(copy.key.lower())]
    if len(named_as_past) == len(copies):
        return copies[:-1]
    if named_as_past:
        return named_as_past
    if _are_records_of_one_list(copies) and _fit_one_model_only(copies[0], index):
        return copies[:-1]
    return []


def _are_records_of_one_list(copies: list[Section]) -> bool:
    """As in log[0]["optimizer"] and log[1]["optimizer"]. A bare list of optimizers is how several are saved."""
    patterns = {dotted(tuple("#" if type(key) is int else key for key in copy.path)) for copy in copies}
    pattern = patterns.pop()
    return not patterns and "#." in pattern and not re.search(r"rank|shard|worker|client|optimizers", pattern.lower())


def _fit_one_model_only(optimizer: Section, index: Index) -> bool:
    """The saved weights account for one such optimizer, and not for two."""
    weights = Counter(weight.shape for model in index.with_role("model") for weight in distinct_weights(model).values())
    shapes = (parameter_shape(entry) for entry in optimizer.state["state"].values())
    needed = Counter(shape for shape in shapes if shape is not None)
    return needed <= weights and not needed + needed <= weights


CHECKS: list[Check] = [optimizer_in_scheduler, stale_copies]
