"""One watched process: what the hooks report, turned into recorded events."""

import math
import os
import sys
import time
import tracemalloc

import torch
from torch.utils.hooks import RemovableHandle

from ...base.secrets import hide_in_command
from ...base.text import first_sentences
from ...recording.events import (
    Evaluation,
    Event,
    Exit,
    Fingerprint,
    OutOfMemory,
    ProcessStart,
    Setting,
    Setup,
    Startup,
    Step,
    StepNotes,
)
from ...recording.memory_events import SAVE
from ...recording.places import here, rank_of_process
from ...recording.plan import TIME_IS_UP, TRAINING, ProbePlan
from ...recording.writer import Writer
from .. import budgets
from ..memory.allocator_history import Snapshots
from ..memory.cpu_meter import CpuMeter
from ..memory.devices import OtherDevices
from ..memory.evaluations import Evaluations
from ..memory.host import HostWatch
from ..memory.saves import Saves
from ..memory.unused_graphs import GraphWatch
from ..meters import environment, host_memory, is_out_of_memory
from ..objects.checkpoints import LoadedFiles
from ..objects.graph import Graphs
from ..objects.models import parameters_of
from ..objects.training import Training
from ..tensors import tensors_in
from ..torch_internals import AllocatorStats
from . import ending, settings
from .clock import StepClock
from .load_events import LoadRecorder
from .losses import PendingLoss
from .observer import Observer
from .phases import BACKWARD, EVALUATION, FORWARD, OPTIMIZER, STARTUP, Phases
from .sampling import Sampling
from .step_log import StepLog


class _MeterLoads(Observer):
    """A load is measured even where start-up has used up the meter's allowance."""

    def __init__(self, phases: Phases) -> None:
        self.phases = phases

    def load_began(self) -> None:
        self.phases.set_meter()


class Recorder:
    def __init__(self, plan: ProbePlan, stats: AllocatorStats | None) -> None:
        self.plan = plan
        self.training, self.graphs = Training(), Graphs()
        self.phases = Phases(stats, self.training, LoadedFiles(), CpuMeter(self.graphs))
        self.phases.may_meter = plan.check_resume is None
        self.host = HostWatch(self.write, self.training)
        self.observers: list[Observer] = [self.host, _MeterLoads(self.phases)]
        self.evaluations = Evaluations(self.write, self.phases, self.graphs)
        self.graph_watch = GraphWatch(self.write, self.training, self.graphs)
        self.other_devices = OtherDevices(self.write, self.phases)
        self.loads = LoadRecorder(self.write, self.phases, self.observers)
        self.sampling = Sampling(self.write, self.phases, self.graphs, self.loads, plan.steps)
        self.saves = Saves(self.write, self.phases, self.sampling)
        self.log = StepLog(self.write)
        self.snapshots = Snapshots()
        self.clock = StepClock()
        self.settings: dict[str, Setting] = {}
        self._writer: Writer | None = None
        self._awaits_backward = False
        self._times_out_of_memory = 0
        self._fingerprints = plan.fingerprint
        self._notes = StepNotes()
        self._started = 0.0

    def write(self, event: Event) -> None:
        """A process that never loads or trains, such as a launcher or a data worker, leaves nothing."""
        if self._writer is None:
            self._writer = Writer(self.plan.recording, self.plan.keeps_recording)
            self._writer.write(ProcessStart(argv=hide_in_command(sys.argv)[:50], **rank_of_process()._asdict()))
        self._writer.write(event)

    @property
    def steps(self) -> int:
        return self.clock.steps

    def is_capturing_graph(self) -> bool:
        """Whatever the probe did on the GPU would then become part of the script's CUDA graph."""
        device = self.phases.device
        return device is not None and device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _use_device(self, parameter: torch.Tensor) -> None:
        if self.phases.device != parameter.device:
            self.phases.device = parameter.device
            self.phases.set_meter()

    def _enter(self, phase: str) -> None:
        leaves_startup = self.phases.current == STARTUP
        if leaves_startup:
            self.sampling.count_variables()
        if phase != self.phases.current:
            self.phases.switch(phase)
            for observer in self.observers:
                observer.entered(phase)
        if leaves_startup:
            self.sampling.begin_training()
            self._started = time.perf_counter()
            self.write(
                Startup(
                    device=str(self.phases.device),
                    allocated_bytes=self.phases.last.allocated,
                    reserved_bytes=self.phases.last.reserved,
                    **vars(self.phases.take(STARTUP)),
                )
            )
            self.loads.report_retained(self.clock.steps)

    def forward(self, module: torch.nn.Module, inputs: object) -> bool:
        """An outermost module is about to run. True if `forward_ended` should be given its result."""
        first = next(module.parameters(), None)
        if first is None or first.is_meta:
            return False
        self.training.add(module)
        if not self.clock.has_leader and (self.phases.device is None or first.is_cuda):
            self._use_device(first)
        for observer in self.observers:
            observer.forward(module, inputs)
        if not torch.is_grad_enabled():
            # A frozen teacher or backbone is part of the training step.
            if not self._awaits_backward and any(param.requires_grad for param in module.parameters()):
                self._evaluate(inputs)
            return False
        is_watched = self.graph_watch.forward(module)
        if not self._awaits_backward and self.graph_watch.looks_like_evaluation(module):
            self._evaluate(inputs)
            return is_watched
        self._enter(FORWARD)
        if not self._awaits_backward:
            self._awaits_backward = True
            self._note_batch(module, inputs)
        return is_watched

    def forward_ended(self, result: object) -> None:
        self.graph_watch.forward_ended(result)

    def _evaluate(self, inputs: object) -> None:
        if self.phases.current != EVALUATION:
            if self.evaluations.begin(self.clock.steps):
                self.sampling.meter_from_here()
            self._enter(EVALUATION)
        self.evaluations.batch(inputs)

    def _note_batch(self, module: torch.nn.Module, inputs: object) -> None:
        self._notes.batch_shape = self._notes.batch_shape or settings.first_shape(inputs)
        if self.phases.last.reserved is None:
            self.sampling.note_batch(math.prod(self._notes.batch_shape or ()))
        if self.clock.steps == 0 and "mode" not in self.settings:
            self.settings |= settings.forward_settings(module, self.phases.device)
        if self._fingerprints:
            prints = self._fingerprint()
            if prints.rng is None:
                prints.rng = settings.rng_checksum(self.phases.device)
            prints.inputs = settings.checksum(tensors_in(inputs), prints.inputs or 0)

    def _fingerprint(self) -> Fingerprint:
        self._notes.fingerprint = self._notes.fingerprint or Fingerprint()
        return self._notes.fingerprint

    def backward(self, tensors: object) -> tuple[list[RemovableHandle], PendingLoss | None]:
        """Gives what is due after the pass: hooks to remove, and a loss for `note_loss`."""
        outputs = list(tensors_in(tensors))
        if outputs and self.phases.device is None:
            self._use_device(outputs[0])
        if self.clock.steps == 0:
            self.plan.signal(TRAINING)
        # Between two saves on every rank: none gets past this pass without the others.
        if self.plan.has_time_limit and os.path.exists(os.path.join(self.plan.signals, TIME_IS_UP)):
            self.finish()
            ending.stop(self.plan)
        handles = self.sampling.follow_backward(outputs)
        self._enter(BACKWARD)
        self._awaits_backward = False
        self.graph_watch.backward()
        self._notes.backward_passes = (self._notes.backward_passes or 0) + 1
        wants_loss = self.clock.steps < budgets.STEPS_WITH_LOSSES or self._fingerprints
        has_loss = wants_loss and outputs and outputs[0].numel() == 1 and not outputs[0].is_complex()
        return handles, PendingLoss(outputs[0]) if has_loss else None

    def note_loss(self, loss: PendingLoss) -> None:
        self._notes.loss = (self._notes.loss or 0) + loss.read()

    def _use_device_of(self, optimizer: torch.optim.Optimizer) -> None:
        # ZeRO-3 leaves the groups empty between steps.
        if parameters := list(parameters_of(optimizer)):
            self._use_device(next((param for param in parameters if param.is_cuda), parameters[0]))

    def step_skipped(self, optimizer: torch.optim.Optimizer) -> None:
        if self.clock.elect(optimizer):
            self._use_device_of(optimizer)
        for observer in self.observers:
            observer.step_skipped(optimizer)
        self.clock.tick(optimizer, skipped=True)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.training.add_stepping(optimizer)
        if self.clock.elect(optimizer):
            self._use_device_of(optimizer)
        self._enter(OPTIMIZER)
        for observer in self.observers:
            observer.before_step(optimizer)
        if not self.clock.is_leader(optimizer):
            return
        rate = optimizer.param_groups[0].get("lr")
        if isinstance(rate, int | float) or (self._fingerprints and rate is not None):
            self._notes.lr = float(rate)
        if self._fingerprints:
            prints = self._fingerprint()
            prints.gradients = settings.checksum(param.grad for param in parameters_of(optimizer))
            if self.clock.steps == 0 and prints.weights_before is None:
                prints.weights_before = settings.checksum(parameters_of(optimizer))

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._enter(FORWARD)
        self._awaits_backward = False
        if not self.clock.tick(optimizer):
            return
        self._fingerprints &= self.clock.steps < budgets.STEPS_WITH_FINGERPRINTS
        notes, self._notes = self._notes, StepNotes()
        if notes.fingerprint:
            notes.fingerprint.weights = settings.checksum(parameters_of(optimizer))
        if self.clock.steps == 1:
            self._write_setup(optimizer)
        if self.graph_watch.stepped(self.clock.steps):
            self.phases.count_as_forward()
        self._write_step(notes)
        if self.clock.steps == self.plan.steps and self.sampling.census.tracing:
            # No step is left to trace, and under a large trainer's stack it makes the last ledger take a minute.
            tracemalloc.stop()
        for observer in self.observers:
            observer.stepped(self.clock.steps)
        if self.clock.steps == self.plan.steps:
            self.finish()
            ending.stop(self.plan)
        self.sampling.census.trace_next_step()
        self._started = time.perf_counter()

    def _write_setup(self, optimizer: torch.optim.Optimizer) -> None:
        assert self.phases.device is not None
        trained = [param for param in parameters_of(optimizer) if param.requires_grad]
        self.write(
            Setup(
                **rank_of_process()._asdict(),
                device=str(self.phases.device),
                devices=sorted({str(param.device) for param in self.training.tensors()[0]}),
                environment=environment(self.phases.device),
                settings={
                    **settings.global_settings(),
                    "gradient clipping": "none",
                    **self.settings,
                    **settings.optimizer_settings(optimizer),
                },
                steps_done_before=settings.steps_done_before(optimizer),
                trained_bytes=sum(param.numel() * param.element_size() for param in trained),
                step_location=here().location,
            )
        )

    def _write_step(self, notes: StepNotes) -> None:
        reading, host = self.phases.last, host_memory()
        training = self.phases.take(FORWARD, BACKWARD, OPTIMIZER, SAVE)
        evaluation = self.phases.take(EVALUATION)
        step = Step(
            **vars(notes),
            step=self.clock.steps,
            seconds=time.perf_counter() - self._started,
            sampled=self.phases.detailed or self.sampling.census.tracing,
            phases=training.phases,
            peak_allocated_bytes=training.peak_allocated_bytes,
            peak_reserved_bytes=training.peak_reserved_bytes,
            allocated_bytes=reading.allocated,
            reserved_bytes=reading.reserved,
            host_bytes=host.anonymous if host else None,
            evaluation_peak_bytes=evaluation.peak_allocated_bytes or None,
            evaluation_reserved_bytes=evaluation.peak_reserved_bytes or None,
            unmeasured_rise_bytes=self.sampling.unmeasured_rise(),
            out_of_memory_count=reading.out_of_memory_count or None,
        )
        self.log.add(step)
        if training.splits:
            self.other_devices.read()
        self.sampling.end_step(step, training.splits)

    def emptied_cache(self, seconds: float) -> None:
        self._notes.empty_cache_calls = (self._notes.empty_cache_calls or 0) + 1
        self._notes.empty_cache_seconds = (self._notes.empty_cache_seconds or 0) + seconds
        if self.clock.steps in (1, 2):
            self._notes.empty_cache_location = here().location

    def failed(self, error: BaseException) -> None:
        """An error is passing through a hook. The script may yet catch it."""
        self._awaits_backward = False
        if (
            not is_out_of_memory(error)
            or hasattr(error, "_ckpt_doctor_seen")
            or self._times_out_of_memory >= budgets.OUT_OF_MEMORY_EVENTS
        ):
            return
        vars(error)["_ckpt_doctor_seen"] = True
        self._times_out_of_memory += 1
        self.log.flush()
        phase, detailed = self.phases.current, self.phases.detailed
        self.phases.detailed = True
        self.phases.peaks.pop(phase, None)
        self.phases.switch(phase)
        self.phases.detailed = detailed
        message = first_sentences(str(error), 2) or type(error).__name__
        self.write(
            OutOfMemory(
                step=self.clock.steps + 1,
                phase=phase,
                message=message,
                location=here(error).location,
                batch_shape=self._notes.batch_shape,
                device=str(self.phases.device),
                reserved_bytes=self.phases.last.reserved,
                **vars(self.phases.take(phase)),
            )
        )
        self._notes = StepNotes()
        self.loads.report_retained(self.clock.steps)
        for observer in self.observers:
            observer.ran_out_of_memory()
        self._save_snapshot()

    def finish(self) -> None:
        self.phases.meter.stop()
        if error := getattr(sys, "last_value", None):
            self.failed(error)
        for observer in self.observers:
            observer.finish()
        if self._writer is None:
            return
        self.log.flush()
        self.graph_watch.finish()
        self.other_devices.read()
        if self.phases.current == EVALUATION or (self.phases.current == SAVE and EVALUATION in self.phases.peaks):
            self.phases.switch(FORWARD)
            self.phases.meter.stop()
            self.write(Evaluation(**vars(self.phases.take(EVALUATION))))
        if not self._times_out_of_memory:
            self._save_snapshot()
        self.write(Exit(steps=self.clock.steps, stopped=self.clock.steps == self.plan.steps))

    def close(self) -> None:
        """For a process that goes on without the probe."""
        self.phases.meter.stop()
        self.host.finish()
        if self.sampling.census.tracing:
            tracemalloc.stop()
        if self._writer:
            self._writer.close()

    def _save_snapshot(self) -> None:
        if torch.cuda.is_initialized():
            ending.save_snapshot(self.plan, rank_of_process().rank)
