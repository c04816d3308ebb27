"""The few numbers that a checkpoint keeps in tensors or NumPy scalars, and how far they say the run had got."""

import contextlib
import math
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...base.errors import DamagedError
from ..index import CompoundTensor, DenseTensor, Index, SavedTensor, Section
from ..storage.file_bytes import expect_small_read, read_scalar
from ..tree import as_mapping, named_children, pickled_array
from .readers.distributed_folder import unpack

Number = int | float
SHOWN_GROUPS = 16
_NUMPY_CODES = {
    "f8": "d",
    "f4": "f",
    "f2": "e",
    "b1": "?",
    "i8": "q",
    "i4": "i",
    "i2": "h",
    "i1": "b",
    "u8": "Q",
    "u4": "I",
    "u2": "H",
    "u1": "B",
}
_RUN_STEP_KEYS = ("global_step", "global_steps", "num_timesteps")
_STEP_KEYS = ("step", "iter_num", "iteration", "iter", "steps", "num_updates")
_EPOCH_KEYS = ("epoch", "current_epoch", "epochs_done")
# Where the Trainer, mmengine and DeepSpeed keep them.
_FRAMEWORK_ENTRIES = (
    "trainer_state",
    "meta",
    "mp_rank_00_model_states",
    "zero_pp_rank_0_mp_rank_00_model_states",
)


@dataclass
class Scalars:
    """The values of the one-element tensors that were read. Asking for a value reads nothing more."""

    values: dict[SavedTensor, Number | None] = field(default_factory=dict)

    def number(self, node: object) -> Number | None:
        """A finite number, however it was saved. None for anything else."""
        value = self.values.get(node) if isinstance(node, SavedTensor) else plain_value(node)
        if type(value) is float and math.isfinite(value):
            return value
        if type(value) is int and value.bit_length() < 64:
            return value
        return None

    def read(self, nodes: Iterable[object]) -> None:
        for node in nodes:
            if isinstance(node, SavedTensor) and node not in self.values:
                self.values[node] = _read(node)


def _read(tensor: SavedTensor) -> Number | None:
    if tensor.numel != 1:
        return None
    if isinstance(tensor, CompoundTensor) and tensor.kind == "chunked":
        for _, chunk in tensor.parts["chunks"][:1]:
            tensor = chunk
    # Damaged data is for verify to report.
    with contextlib.suppress(DamagedError):
        if isinstance(tensor, DenseTensor):
            return read_scalar(unpack(tensor))
    return None


def plain_value(node: object) -> object:
    """A NumPy scalar, or an array of one element, as a Python number. Anything else as it is."""
    if (array := pickled_array(node)) and isinstance(array.raw, bytes | bytearray):
        with contextlib.suppress(KeyError, struct.error):
            return struct.unpack((">" if array.byte_order == ">" else "<") + _NUMPY_CODES[array.code], array.raw)[0]
    return node


def step_counters(optimizer: Section) -> list[tuple[Any, object]]:
    """Each parameter's id and step counter, in the order in which the optimizer updates them."""
    found = []
    for group in optimizer.state["param_groups"]:
        for saved_id in group["params"]:
            entry = as_mapping(optimizer.state["state"].get(saved_id)) or {}
            if "step" in entry:
                found.append((saved_id, entry["step"]))
    return found


def read_optimizer_scalars(index: Index, scalars: Scalars) -> None:
    """The settings that a report shows, and the step counters."""
    for optimizer in index.with_role("optimizer"):
        scalars.read(_settings(optimizer))
        counters = [counter for _, counter in step_counters(optimizer)]
        ends = counters[:1] + counters[-1:]
        scalars.read(ends)
        # Each counter is a read of its own, and those between matter only where the two ends disagree.
        if len({scalars.number(counter) for counter in ends}) > 1:
            for counter in counters:
                _expect(counter)
            scalars.read(counters)


def _expect(counter: object) -> None:
    if isinstance(counter, DenseTensor) and counter.storage and counter.storage.offset is not None:
        expect_small_read(counter.storage.source, counter.storage.offset, counter.nbytes)


def _settings(optimizer: Section) -> Iterator[object]:
    for group in optimizer.state["param_groups"][:SHOWN_GROUPS]:
        for value in group.values():
            yield from value[:8] if isinstance(value, list | tuple) else [value]


@dataclass(frozen=True)
class RecordedProgress:
    """Each is None where the checkpoint does not record it."""

    # Saved under a name such as global_step, so it counts from the start of the run.
    run_step: Number | None = None
    epoch: Number | None = None
    # Saved under a name such as step, so it may start again with each epoch.
    step: Number | None = None
    # The count that the optimizer keeps for its first parameter.
    optimizer_step: Number | None = None

    @property
    def shown_step(self) -> Number | None:
        return next((step for step in (self.run_step, self.step, self.optimizer_step) if step is not None), None)


def read_progress(index: Index, scalars: Scalars) -> RecordedProgress:
    top = named_children(index.root)
    entries = ("data",) if index.format == "stable-baselines3" else _FRAMEWORK_ENTRIES
    places = [top, *(named_children(top[key]) for key in entries if key in top)]
    counters = [counter for section in index.with_role("optimizer") for _, counter in step_counters(section)[:1]]

    def under(keys: tuple[str, ...]) -> list[object]:
        return [place[key] for place in places for key in keys if key in place]

    def first_number(nodes: list[object]) -> Number | None:
        scalars.read(nodes)
        for node in nodes:
            number = scalars.number(_unquoted(node))
            if number is not None:
                return int(number) if number == int(number) else number
        return None

    return RecordedProgress(
        run_step=first_number(under(_RUN_STEP_KEYS)),
        epoch=first_number(under(_EPOCH_KEYS)),
        step=first_number(under(_STEP_KEYS)),
        optimizer_step=first_number(counters),
    )


def _unquoted(node: object) -> object:
    """A count that was edited by hand, or taken from a file's name, may be text."""
    if isinstance(node, str) and re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?", node):
        return float(node)
    return node
