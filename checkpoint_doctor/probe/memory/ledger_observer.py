"""Writes a watched run's ledgers: of start-up and the first steps, and whenever memory runs out."""

from collections.abc import Iterable

import torch

from ...base.memory import in_cuda_blocks
from ...recording.memory_events import (
    CHECKPOINT,
    EVALUATION,
    FIRST_STEP,
    GRADIENTS,
    OPTIMIZER_STATE,
    STARTUP,
    TRAINING,
    Entry,
    Ledger,
    library_line,
)
from ...recording.places import Origin
from ...recording.plan import FIRST_STEPS
from .. import budgets
from ..objects.models import gradients_of, parameters_of, state_storages
from ..objects.storages import Label, StorageTable
from ..recorder.observer import Observer, Target
from ..recorder.recorder import Recorder
from ..tensors import Storages
from .allocator_history import last_step_with_history
from .ledger_labels import ledger_table
from .peaks import Block, CpuHistory, CudaHistory, span_of

# A later ledger is written only when this much more stays between steps.
_GROWTH = 1.1


class LedgerObserver(Observer):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._last_step = last_step_with_history(recorder.plan)
        # Which device trains is not known until the first forward pass. Empty once the first steps are done.
        self._histories: dict[str, CpuHistory | CudaHistory] = {
            "cpu": CpuHistory(recorder.phases.counter),
            "cuda": CudaHistory(recorder.snapshots),
        }
        self._phase = STARTUP
        self._other_searches = 0
        self._has_run_out = False
        self._allocated_at_ledger = 0

    def entered(self, phase: str) -> None:
        left, self._phase = self._phase, phase
        self._enter_histories()
        if left in (STARTUP, EVALUATION):
            self._search_if_allowed()

    def _enter_histories(self) -> None:
        for history in self._histories.values():
            history.enter(self._phase, is_first_step=self._recorder.steps == 0)

    def load_ended(self, number: int) -> None:
        """No variable holds it yet, and it may be gone before the next search."""
        for file in self._recorder.loads.files.all[number - 1 : number] if self._histories else ():
            if file.is_checkpoint:
                self._label_as(CHECKPOINT, file.alive())

    def state_loading(self, target: Target) -> None:
        if self._histories and isinstance(target, torch.optim.Optimizer):
            self._label_as(OPTIMIZER_STATE, state_storages(target))

    def state_loaded(self, target: Target, state: object) -> None:
        # Half are left for the end of start-up and for evaluations.
        if self._other_searches < budgets.LEDGER_SEARCHES // 2:
            self._search_if_allowed()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._histories:
            self._label_as(GRADIENTS, gradients_of(parameters_of(optimizer)))

    def stepped(self, steps: int) -> None:
        if steps == 1:
            self._enter_histories()
        if not self._histories:
            self._follow_growth(steps)
        elif steps >= self._last_step:
            self._close()
        elif steps < FIRST_STEPS or steps == self._last_step - 1:
            self._label(self._table())

    def ran_out_of_memory(self) -> None:
        if not self._has_run_out:
            self._has_run_out = True
            self._write(span_of(self._phase))

    def finish(self) -> None:
        """For a run that ends within its first steps. Its variables may be gone, but their labels are not."""
        if self._histories and self._recorder.steps and not self._has_run_out:
            self._write_peaks()
            self._end_histories()

    def _close(self) -> None:
        self._write(TRAINING)
        self._end_histories()

    def _end_histories(self) -> None:
        for history in self._histories.values():
            history.end()
        self._histories.clear()

    def _follow_growth(self, steps: int) -> None:
        is_due = steps == self._recorder.plan.steps or steps.bit_count() == 1
        if is_due and (self._recorder.phases.last.allocated or 0) > _GROWTH * self._allocated_at_ledger:
            self._write(TRAINING)

    def _search_if_allowed(self) -> None:
        if self._histories and self._other_searches < budgets.LEDGER_SEARCHES:
            self._other_searches += 1
            self._label(self._table())

    def _table(self) -> StorageTable:
        recorder = self._recorder
        return ledger_table(recorder.training, recorder.loads.files.all, recorder.graphs)

    def _label_as(self, category: str, storages: Storages) -> None:
        table = StorageTable(self._recorder.loads.files.all if category == CHECKPOINT else ())
        table.claim(storages, Label(category))
        self._label(table)

    def _label(self, table: StorageTable) -> None:
        for history in self._histories.values():
            history.label(table)

    def _device(self) -> torch.device:
        if self._recorder.phases.device is not None:
            return self._recorder.phases.device
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")

    def _write(self, span: str) -> None:
        """The ledgers of the peaks, or without a history one for `span` of what is alive now."""
        table, allocated = self._table(), self._recorder.phases.last.allocated
        self._label(table)
        self._allocated_at_ledger = allocated or 0
        if not self._write_peaks():
            self._recorder.write(_ledger_between_steps(table, self._device(), span, self._recorder.steps, allocated))

    def _write_peaks(self) -> bool:
        device = self._device()
        history = self._histories.get(device.type)
        peaks = (history.peaks(device) if history else None) or {}
        first = peaks.pop(FIRST_STEP, [])
        if _size(first) > _size(peaks.get(TRAINING, [])):
            has_later_steps = self._recorder.steps > 1 and not self._has_run_out
            peaks[FIRST_STEP if has_later_steps else TRAINING] = first
        for span, blocks in peaks.items():
            self._recorder.write(
                Ledger(span=span, step=self._recorder.steps, at_peak=True, entries=_entries_of(blocks))
            )
        return bool(peaks)


def _entries_of(blocks: Iterable[Block]) -> list[Entry]:
    """Largest first. Past a few hundred, the rest are summed by category."""
    entries: dict[object, Entry] = {}
    for block in blocks:
        # A whole trainer can be beneath one line of the user's, so its own lines tell blocks apart too.
        key = (block.label, block.origin.location, library_line(block.origin.library), block.lasts)
        if key not in entries:
            entries[key] = Entry(bytes=0, count=0, lasts=block.lasts, **block.label._asdict())
            entries[key].location, entries[key].library = block.origin.location, list(block.origin.library)
        entries[key].bytes += block.nbytes
        entries[key].count += 1
    ranked = sorted(entries.values(), key=lambda entry: -entry.bytes)
    rest: dict[object, Entry] = {}
    for entry in ranked[budgets.LEDGER_ENTRIES :]:
        empty = Entry(category=entry.category, bytes=0, count=0, lasts=entry.lasts)
        total = rest.setdefault((entry.category, entry.lasts), empty)
        total.bytes += entry.bytes
        total.count += entry.count
    return [*ranked[: budgets.LEDGER_ENTRIES], *rest.values()]


def _ledger_between_steps(
    table: StorageTable, device: torch.device, span: str, step: int, allocated_bytes: int | None
) -> Ledger:
    """For where there is no history of allocations. `allocated_bytes` is what the device's meter shows now."""
    size = in_cuda_blocks if device.type == "cuda" else int
    blocks = [
        Block(size(storage.nbytes()), label, Origin())
        for storage, label in table.labelled()
        if storage.device == device
    ]
    unowned = 0 if allocated_bytes is None else allocated_bytes - sum(block.nbytes for block in blocks)
    return Ledger(span=span, step=step, at_peak=False, entries=_entries_of(blocks), unowned_bytes=unowned)


def _size(blocks: list[Block]) -> int:
    return sum(block.nbytes for block in blocks)
