"""All that one rank shows of its checkpoint."""

import functools
from collections.abc import Collection, Sequence

from ...recording.reader import Process
from ...recording.resume_events import FileState
from ...recording.state_events import GENERATOR, MODULE, OBJECT, OPTIMIZER, VARIABLE
from ..advice import DETACHED_FIX
from ..processes import checkpoint_loads
from ..state_diff.state import DETACHED
from ..values import is_telling, is_tensor, number_of
from . import outcomes
from .counts import count_outcomes
from .evidence import STATE, Evidence, Live, is_trained
from .optimizers import OptimizerCheck
from .outcomes import Outcome
from .saved import COUNTER, TENSORS, Part, parts_of
from .schedules import ScheduleCheck
from .tensors import TensorCheck


class Arrivals:
    def __init__(self, process: Process, ranks: Sequence[Process] = (), pretrained: Collection[str] = ()) -> None:
        """`pretrained` are the paths that a fresh start loads too."""
        self.rank = process.rank
        self.evidence = Evidence(process, _borrowed(process, ranks), pretrained)

    @functools.cached_property
    def outcomes(self) -> list[Outcome]:
        evidence = self.evidence
        if evidence.at_update is None:
            return []
        if evidence.at_update.is_detached and (detached := self._detached()):
            return [detached, *(item for item in TensorCheck(evidence).outcomes() if item.fate == outcomes.REACHED)]
        optimizers = OptimizerCheck(evidence)
        found = [*TensorCheck(evidence).outcomes(), *optimizers.outcomes()]
        return [*found, *ScheduleCheck(evidence, optimizers.optimizers).outcomes(), *count_outcomes(evidence)]

    @property
    def lost(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.cause]

    def _detached(self) -> Outcome | None:
        live = self.evidence.live
        model = next(
            (item for item in live if item.holder.ran and item.value.trainable and not item.value.stepped), None
        )
        stale = next((item for item in live if is_trained(item) and not item.holder.ran), None)
        optimizer = next((item for item in live if item.holder.role == OPTIMIZER), None)
        if not (model and stale and optimizer):
            return None
        name = optimizer.holder.name
        message = f"`{name}` steps tensors that `{model.holder.name}` does not use, so the model does not train."
        location = self.evidence.loaded_at[model.mark].location if model.mark in self.evidence.loaded_at else None
        outcome = Outcome(name, "structure", None, outcomes.IGNORED, message, DETACHED_FIX, location)
        return outcome.lost_by(DETACHED, "stepped", "not stepped")

    @property
    def restores_optimizer(self) -> bool:
        return any(map(self.evidence.restores_optimizer, self.evidence.checkpoint))

    @property
    def looks_pretrained(self) -> bool:
        """Whether all that the run restores is a part of one model, as pretrained weights are."""
        evidence = self.evidence
        others = (item for item in self.outcomes if item.kind not in ("weights", "buffers", "structure") and item.part)
        if self.restores_optimizer or any(
            item.fate in (outcomes.REACHED, outcomes.OVERWRITTEN) and item.kind != "scheduler" for item in others
        ):
            return False
        trained = [live for live in evidence.trained if is_tensor(live.value) and is_telling(live.value)]
        given, new = (
            {live.holder.name for live in trained if bool(evidence.sources[live]) == has} for has in (True, False)
        )
        return bool(given & new) and not any(
            item.kind == "weights" and item.fate not in (outcomes.REACHED, outcomes.IGNORED)
            for item in self.outcomes
            if item.name.startswith(tuple(given))
        )

    @property
    def is_resume(self) -> bool:
        """Whether it must be one. A new run may take some of its weights from another's checkpoint."""
        evidence = self.evidence
        if self.restores_optimizer:
            return True
        parts = set(evidence.checkpoint_parts)
        trained = [
            evidence.sources[live] for live in evidence.trained if is_tensor(live.value) and is_telling(live.value)
        ]
        return bool(trained) and all(sources and sources[-1].part in parts for sources in trained)

    def has_weights(self, file: FileState) -> bool:
        loads = {load.number for load in checkpoint_loads(self.evidence.process)}
        return file.load in loads and any(part.role == TENSORS for part in self.evidence.parts_in(file))

    def fate_of(self, part: Part) -> Outcome:
        """The worst that any live object shows of it."""
        if seen := [item for item in self.outcomes if item.part is part]:
            return max(seen, key=lambda item: outcomes.FATES.index(item.fate))
        kinds = {item.kind for item in self.outcomes if item.fate == outcomes.NOT_COMPARED}
        fate = outcomes.NOT_FOUND
        if all(saved.is_unread for saved in part.values):
            fate = outcomes.IGNORED
        elif (part.file.kind == "safe_resume" and part.role != COUNTER) or self._is_copy(part):
            fate = outcomes.REACHED
        # Generators have moved on by the first step. A shard does not look like its whole.
        elif (
            part.role == GENERATOR
            or self._has_moved_on(part)
            or {OPTIMIZER: STATE, TENSORS: "weights"}.get(part.role) in kinds
        ):
            fate = outcomes.NOT_COMPARED
        return Outcome("", "", part, fate)

    def _is_copy(self, part: Part) -> bool:
        """Of weights that training has from another part."""
        return part.role == TENSORS and bool(part.tensors) and self.evidence.claimed.issuperset(part.tensors)

    def _has_moved_on(self, part: Part) -> bool:
        """Or else has nothing by which to know it."""
        named = (
            saved.part
            for live in self.evidence.sources
            if live.value.incidental
            for saved in self.evidence.namesakes(live)
        )
        return part.role == TENSORS and (not any(is_telling(saved.value) for saved in part.values) or part in named)

    @functools.cached_property
    def afresh(self) -> list[Live]:
        """What else training changes, and the checkpoint did not give. Much of it is mere bookkeeping."""
        evidence, named = self.evidence, tuple(outcome.name for outcome in self.lost)
        has_generators = any(
            part.role == GENERATOR or part.file.kind == "safe_resume" for part in evidence.checkpoint_parts
        )

        def is_afresh(live: Live) -> bool:
            if live.holder.role == GENERATOR:
                return not has_generators and live.later is not None and live.later.digest != live.value.digest
            if not (live.changes and live.value.incidental and live.early) or live.name.startswith(named):
                return False
            if live.holder.role not in (OBJECT, MODULE, VARIABLE) or not (live.holder.is_users or live.is_average):
                return False
            if is_tensor(live.first):
                return live.holder.role != VARIABLE and not (is_telling(live.first) or evidence.namesakes(live))
            return number_of(live.first) == 0 and live.holder.role != VARIABLE

        return list(filter(is_afresh, evidence.live))


def _borrowed(process: Process, ranks: Sequence[Process]) -> list[FileState]:
    """One rank may read for all, or be the only one to load what all need."""
    own = process.all(FileState)
    if not ranks or any(part.role == OPTIMIZER for file in own for part in parts_of(file)):
        return []
    paths = {file.path for file in own}
    return [file for file in ranks[0].all(FileState) if file.path not in paths]
