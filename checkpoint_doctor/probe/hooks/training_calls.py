"""Wrapping the few torch calls that mark a run's phases. Each wrapper calls the original with the same arguments."""

import atexit
import functools
import inspect
import os
import sys
import time
from collections.abc import Sequence
from types import FunctionType

import torch

from ... import probe as root
from ...base.imports import after_import
from ...recording.places import is_ours
from ...recording.plan import ProbePlan
from .. import torch_internals as internals
from ..memory.cpu_meter import OPERATORS
from . import load_calls
from .load_calls import Function
from .probe import ObserverMaker, Probe


def _module_call(probe: Probe, original: Function) -> Function:
    @functools.wraps(original)
    def call(module: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
        # A trace runs the module once more than training does, and would record the probe's own calls.
        if probe.busy or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return original(module, *args, **kwargs)
        wants_result = probe.call(probe.recorder.forward, module, (args, kwargs))
        probe.busy = True
        try:
            result = original(module, *args, **kwargs)
        except Exception as error:
            probe.call(probe.recorder.failed, error)
            raise
        finally:
            probe.busy = False
        if wants_result:
            probe.call(probe.recorder.forward_ended, result)
        return result

    return call


def _backward(probe: Probe, original: Function) -> Function:
    @functools.wraps(original)
    def backward(tensors: object, *args: object, **kwargs: object) -> object:
        if probe.busy:
            return original(tensors, *args, **kwargs)
        handles = probe.call(probe.recorder.backward, tensors)
        loss = probe.call(probe.recorder.pending_loss, tensors) if probe.recorder.records_losses else None
        # The backward pass of compiled code is compiled when it first runs.
        resume = OPERATORS.pause() if OPERATORS.ran_compiled else None
        probe.busy = True
        try:
            result = original(tensors, *args, **kwargs)
        except Exception as error:
            probe.call(probe.recorder.failed, error)
            raise
        finally:
            probe.busy = False
            if resume:
                resume()
            for handle in handles or ():
                handle.remove()
        if loss is not None:
            probe.call(probe.recorder.note_loss, loss)
        return result

    return backward


def _then_update(probe: Probe, optimizer: torch.optim.Optimizer, closure: Function) -> Function:
    """Under a closure, the optimizer's own work begins only when that returns."""

    def run_closure(*args: object, **kwargs: object) -> object:
        loss = closure(*args, **kwargs)
        probe.call(probe.recorder.before_step, optimizer)
        return loss

    return run_closure


def _step(probe: Probe, original: Function) -> Function:
    @functools.wraps(original)
    def step(optimizer: torch.optim.Optimizer, /, *args: object, **kwargs: object) -> object:
        # A wrapper's inner optimizer is part of the same step, as is one that steps inside the backward pass.
        if probe.stepping or probe.busy:
            probe.recorder.training.add_stepping(optimizer)
            return original(optimizer, *args, **kwargs)
        if callable(closure := kwargs.get("closure")):
            kwargs["closure"] = _then_update(probe, optimizer, closure)
        elif args and callable(args[0]):
            args = (_then_update(probe, optimizer, args[0]), *args[1:])
        else:
            probe.call(probe.recorder.before_step, optimizer)
        probe.stepping = True
        try:
            result = original(optimizer, *args, **kwargs)
        except Exception as error:
            probe.call(probe.recorder.failed, error)
            raise
        finally:
            probe.stepping = False
        probe.call(probe.recorder.after_step, optimizer)
        return result

    return step


def _stay_out_of_compiled_code(probe: Probe, module_call: Function) -> None:
    """Dynamo would trace our wrapper into every module. So once it compiles, only compiled modules are wrapped."""
    compiled = internals.compiled_module_class()

    def step_aside(*_: object) -> None:
        if not probe.compiling:
            probe.compiling = True
            internals.untyped.nn.Module.__call__ = module_call
            compiled.__call__ = _module_call(probe, compiled.__call__)

    for function in _own_functions():
        internals.never_compile(function.__code__)
    Probe.call = torch.compiler.disable(Probe.call)  # type: ignore[method-assign]
    OPERATORS.stay_out_of_compiled_code()
    internals.on_compile(step_aside)


def _own_functions() -> list[FunctionType]:
    """All of the probe's. Dynamo would compile any that a wrapper calls from inside a compiled training step."""
    prefix = f"{root.__name__}."
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(prefix)]
    found = [value for module in modules for value in vars(module).values()]
    found += [member for value in found if inspect.isclass(value) for member in vars(value).values()]
    return [value for value in found if inspect.isfunction(value) and is_ours(value.__code__.co_filename)]


def _note_calls(probe: Probe) -> None:
    def clipping(original: Function, kind: str) -> Function:
        @functools.wraps(original)
        def clip(*args: object, **kwargs: object) -> object:
            if not torch.compiler.is_compiling() and probe.recorder.steps == 0:
                limit = args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value"))
                probe.recorder.settings["gradient clipping"] = f"{kind} {limit}"
            return original(*args, **kwargs)

        return clip

    for kind in ("norm", "value"):
        setattr(torch.nn.utils, f"clip_grad_{kind}_", clipping(getattr(torch.nn.utils, f"clip_grad_{kind}_"), kind))
    empty_cache, enter_hooks = torch.cuda.empty_cache, torch.autograd.graph.saved_tensors_hooks.__enter__

    @functools.wraps(empty_cache)
    def timed_empty_cache() -> None:
        started = time.perf_counter()
        empty_cache()
        probe.call(probe.recorder.emptied_cache, time.perf_counter() - started)

    def entered(hooks: torch.autograd.graph.saved_tensors_hooks) -> None:
        probe.recorder.graphs.hooks_in_use = True
        enter_hooks(hooks)

    torch.cuda.empty_cache = torch.cuda.memory.empty_cache = timed_empty_cache
    if not internals.shows_unpack_hooks():
        internals.untyped.autograd.graph.saved_tensors_hooks.__enter__ = entered


def install(plan: ProbePlan, observers: Sequence[ObserverMaker] = ()) -> None:
    probe = Probe(plan, observers)
    module_call = torch.nn.Module.__call__
    internals.untyped.nn.Module.__call__ = _module_call(probe, module_call)
    internals.untyped.autograd.backward = _backward(probe, torch.autograd.backward)
    internals.wrap_optimizer_steps(functools.partial(_step, probe))
    _note_calls(probe)
    load_calls.install(probe)
    internals.when_workers_start(lambda iterator: probe.call(probe.recorder.host.workers_started, iterator))
    internals.when_cuda_starts(lambda: probe.call(probe.recorder.phases.cuda_started))
    after_import("torch._dynamo", lambda _: probe.call(_stay_out_of_compiled_code, probe, module_call))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=probe.restart)
    atexit.register(lambda: probe.call(probe.recorder.finish))
