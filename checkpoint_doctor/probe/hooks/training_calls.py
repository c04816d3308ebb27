"""Wraps the calls that mark a run's phases. Each wrapper calls the original with the same arguments."""

import functools
import inspect
import sys
import time
from types import FunctionType
from typing import Any

from ... import probe as root
from ...base.imports import after_import
from ...base.patches import Function
from ...recording.places import is_ours
from .probe import Probe


def wrap_module_calls(probe: Probe) -> None:
    """Dynamo would trace our wrapper into every module. So once it compiles, only compiled modules are wrapped."""

    def wrap(original: Function) -> Function:
        return original if probe.has_failed else _module_call(probe, original)

    probe.module_patches.add("torch:nn.Module.__call__", wrap)

    @functools.cache
    def step_aside() -> None:
        probe.module_patches.undo()
        probe.patches.add("torch._dynamo.eval_frame:OptimizedModule.__call__", wrap)

    def on_dynamo(_: object) -> None:
        try:
            from ..torch_internals import on_compile

            _stay_out_of_compiled_code()
            on_compile(lambda *_: step_aside())
        except Exception as error:
            probe.fail(error)

    # In this order, so that all of the probe's modules are imported by then.
    after_import("torch", lambda _: after_import("torch._dynamo", on_dynamo))


@functools.cache
def _stay_out_of_compiled_code() -> None:
    import torch

    from .. import torch_internals as internals
    from ..memory.cpu_meter import OPERATORS

    for function in _own_functions():
        internals.never_compile(function.__code__)
    for name in ("call", "notify"):
        setattr(Probe, name, torch.compiler.disable(getattr(Probe, name)))
    OPERATORS.stay_out_of_compiled_code()


def _own_functions() -> list[FunctionType]:
    """All of the probe's. Dynamo would compile any that a wrapper calls from inside a compiled training step."""
    prefix = f"{root.__name__}."
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(prefix)]
    found = [value for module in modules for value in vars(module).values()]
    found += [member for value in found if inspect.isclass(value) for member in vars(value).values()]
    return [value for value in found if inspect.isfunction(value) and is_ours(value.__code__.co_filename)]


def _module_call(probe: Probe, original: Function) -> Function:
    import torch

    @functools.wraps(original)
    def call(module: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
        # A trace runs the module once more than training does, and would record the probe's own calls.
        if probe.in_pass or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return original(module, *args, **kwargs)
        wants_result = probe.call(probe.recorder.forward, module, (args, kwargs))
        probe.in_pass = True
        try:
            result = original(module, *args, **kwargs)
        except Exception as error:
            probe.call(probe.recorder.failed, error)
            raise
        finally:
            probe.in_pass = False
        if wants_result:
            probe.call(probe.recorder.forward_ended, result)
        return result

    return call


def backward(probe: Probe, original: Function) -> Function:
    from ..memory.cpu_meter import OPERATORS

    @functools.wraps(original)
    def run_backward(tensors: object, *args: object, **kwargs: object) -> object:
        # Activation checkpointing runs passes of its own inside the script's.
        if probe.in_pass:
            return original(tensors, *args, **kwargs)
        probe.recorder.clock.backward_passes += 1
        handles, loss = probe.call(probe.recorder.backward, tensors) or ((), None)
        if tracker := probe.tracker:
            probe.call(tracker.backward_begins)
        # The backward pass of compiled code is compiled when it first runs.
        resume = OPERATORS.pause() if OPERATORS.ran_compiled else None
        probe.in_pass = True
        try:
            result = original(tensors, *args, **kwargs)
        except Exception as error:
            probe.call(probe.recorder.failed, error)
            raise
        finally:
            probe.in_pass = False
            if resume:
                resume()
            for handle in handles:
                handle.remove()
        if tracker:
            probe.notify(tracker.backward_ended, tensors)
        if loss is not None:
            probe.call(probe.recorder.note_loss, loss)
        return result

    return run_backward


def optimizer_steps(probe: Probe, original: Function) -> Function:
    return lambda step: _step(probe, original(step))


def _step(probe: Probe, original: Function) -> Function:
    @functools.wraps(original)
    def step(optimizer: Any, /, *args: object, **kwargs: object) -> object:
        clock = probe.recorder.clock
        # A wrapper's inner optimizer is part of the same step, as is one that steps inside the backward pass.
        if probe.in_step or probe.in_pass:
            probe.recorder.training.add_stepping(optimizer)
            if clock.steps_inside(optimizer):
                probe.call(probe.recorder.before_step, optimizer)
            return original(optimizer, *args, **kwargs)
        if callable(closure := kwargs.get("closure")):
            kwargs["closure"] = _then_update(probe, optimizer, closure)
        elif args and callable(args[0]):
            args = (_then_update(probe, optimizer, args[0]), *args[1:])
        elif probe.call(_announce_unless_dummy, probe, optimizer):
            probe.recorder.training.add(optimizer)
            return _as_one_step(probe, original, (optimizer, *args), kwargs)
        clock.begin(optimizer)
        result = _as_one_step(probe, original, (optimizer, *args), kwargs)
        probe.call(probe.recorder.after_step, optimizer)
        return result

    return step


def _announce_unless_dummy(probe: Probe, optimizer: Any) -> bool:
    """True for a dummy step. The two share one call, since entering the probe costs more than either."""
    if probe.recorder.clock.is_dummy(optimizer):
        return True
    probe.recorder.before_step(optimizer)
    return False


def engine_step(probe: Probe, original: Function) -> Function:
    """DeepSpeed calls its optimizer once for each group of parameters, and not at all where gradients overflowed."""

    @functools.wraps(original)
    def step(engine: Any, /, *args: object, **kwargs: object) -> object:
        clock, optimizer = probe.recorder.clock, engine.basic_optimizer
        clock.begin(optimizer, awaits_call=True)
        result = _as_one_step(probe, original, (engine, *args), kwargs)
        probe.call(probe.recorder.step_skipped if clock.awaits_call else probe.recorder.after_step, optimizer)
        return result

    return step


def _as_one_step(probe: Probe, step: Function, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    probe.in_step = True
    try:
        return step(*args, **kwargs)
    except Exception as error:
        probe.call(probe.recorder.failed, error)
        raise
    finally:
        probe.in_step = False


def _then_update(probe: Probe, optimizer: object, closure: Function) -> Function:
    """Under a closure, the optimizer's own work begins only when that returns."""

    def run_closure(*args: object, **kwargs: object) -> object:
        loss = closure(*args, **kwargs)
        probe.call(probe.recorder.before_step, optimizer)
        return loss

    return run_closure


def clipping(probe: Probe, original: Function, kind: str) -> Function:
    import torch

    @functools.wraps(original)
    def clip(*args: object, **kwargs: object) -> object:
        if not torch.compiler.is_compiling() and probe.recorder.clock.steps == 0:
            limit = args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value"))
            probe.recorder.settings["gradient clipping"] = f"{kind} {limit}"
        return original(*args, **kwargs)

    return clip


def empty_cache(probe: Probe, original: Function) -> Function:
    @functools.wraps(original)
    def timed() -> None:
        started = time.perf_counter()
        original()
        probe.call(probe.recorder.emptied_cache, time.perf_counter() - started)

    return timed


def saved_tensors_hooks(probe: Probe, original: Function) -> Function:
    """An older torch does not show which saved tensors have a hook."""
    from ..torch_internals import shows_unpack_hooks

    def enter(hooks: object) -> None:
        probe.recorder.graphs.hooks_in_use = True
        original(hooks)

    return original if shows_unpack_hooks() else enter


def workers_start(probe: Probe, original: Function) -> Function:
    @functools.wraps(original)
    def init(loader_iterator: object, *args: object, **kwargs: object) -> None:
        original(loader_iterator, *args, **kwargs)
        probe.call(probe.recorder.host.workers_started, loader_iterator)

    return init
