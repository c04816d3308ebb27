"""Every call that the probe wraps. To follow another, write its wrapper and add a line here."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from ... import _HOMES
from ...base.imports import after_import
from ...recording.plan import ProbePlan
from . import load_calls as loads
from . import save_calls as saves
from . import state_calls as state
from . import training_calls as training
from .probe import Probe


class Hook(NamedTuple):
    target: str
    # It is given the probe and the original, and then the `details`.
    wrapper: Callable[..., object]
    details: tuple[str, ...] = ()

    @property
    def is_optional(self) -> bool:
        """Of any module but torch's own, a release may lack the function."""
        return not self.target.startswith("torch:")


# Those of "torch" itself are put in place just after the probe has started.
EVERY_RUN = (
    Hook("torch:autograd.backward", training.backward),
    # Torch passes each optimizer class's `step` through this function when the first instance is made.
    Hook("torch:optim.Optimizer.profile_hook_step", training.optimizer_steps),
    Hook("deepspeed.runtime.engine:DeepSpeedEngine._take_model_step", training.engine_step),
    Hook("torch:nn.utils.clip_grad_norm_", training.clipping, ("norm",)),
    Hook("torch:nn.utils.clip_grad_value_", training.clipping, ("value",)),
    Hook("torch:cuda.empty_cache", training.empty_cache),
    Hook("torch:autograd.graph.saved_tensors_hooks.__enter__", training.saved_tensors_hooks),
    Hook("torch:utils.data.dataloader._MultiProcessingDataLoaderIter.__init__", training.workers_start),
    Hook("torch:load", loads.reader, ("torch.load", "f", "map_location")),
    Hook("pickle:load", loads.pickle_load),
    Hook("torch:nn.Module.load_state_dict", loads.load_state_dict),
    Hook("torch:optim.Optimizer.load_state_dict", loads.load_state_dict),
    Hook("torch.distributed.checkpoint.state_dict_loader:load", loads.distributed_load),
    Hook("torch.distributed.checkpoint.state_dict_loader:load_state_dict", loads.distributed_load),
    Hook("torch.distributed.checkpoint.default_planner:DefaultLoadPlanner.set_up_planner", loads.planner_set_up),
    Hook("safetensors:safe_open", loads.safe_open),
    Hook("safetensors.torch:load_file", loads.reader, ("safetensors", "filename", "device")),
    Hook("transformers.modeling_utils:PreTrainedModel.from_pretrained", loads.from_pretrained),
    Hook("peft.peft_model:PeftModel.from_pretrained", loads.from_pretrained),
    Hook("diffusers.models.modeling_utils:ModelMixin.from_pretrained", loads.from_pretrained),
    Hook(f"checkpoint_doctor.{_HOMES['safe_resume']}:safe_resume", loads.safe_resume),
)
MEASURING_MEMORY = (
    Hook("torch:save", saves.save, ("obj",)),
    Hook("safetensors.torch:save_file", saves.save, ("tensors",)),
    Hook("torch.distributed.checkpoint.state_dict_saver:save", saves.save, ("state_dict",)),
)
FOLLOWING_STATE = (
    Hook("torch:save", state.writer, ("obj",)),
    Hook("safetensors.torch:save_file", state.writer, ("tensors",)),
    Hook("safetensors.torch:save", state.writer, ("tensors",)),
    # save_checkpoint writes its zip itself.
    Hook("checkpoint_doctor.checkpoints.save.collect:collect", state.collector),
    Hook("torch:amp.GradScaler.step", state.scaler_step),
)
BOTH_RUNS = (
    Hook("torch:utils.data.dataloader._BaseDataLoaderIter._next_index", state.next_indices),
    Hook("torch:utils.data.dataloader._BaseDataLoaderIter.__next__", state.next_batch),
    Hook("torch:utils.data.DataLoader.__init__", state.loader_made),
    Hook("torchdata.stateful_dataloader.stateful_dataloader:StatefulDataLoader.__init__", state.loader_made),
)
FRESH_RUN = (
    *BOTH_RUNS,
    Hook("torch:utils.data._utils.fetch._MapDatasetFetcher.fetch", state.worker_fetch),
    Hook("torch:utils.data._utils.fetch._IterableDatasetFetcher.fetch", state.worker_fetch),
    Hook("threading:Thread.start", state.background_work),
    Hook("concurrent.futures.thread:ThreadPoolExecutor.submit", state.background_work),
)
RESUMED_RUN = (
    *BOTH_RUNS,
    Hook("torch:set_rng_state", state.generator_setter),
    Hook("torch:cuda.set_rng_state", state.generator_setter),
)


def install(plan: ProbePlan) -> Probe:
    probe = Probe(plan)
    after_import("torch", lambda _: probe.start())
    training.wrap_module_calls(probe)
    hooks = list(EVERY_RUN)
    if not plan.check_resume and not plan.steps_after_load:
        hooks += MEASURING_MEMORY
    if plan.follows_state:
        hooks += FOLLOWING_STATE
    if plan.check_resume:
        hooks += FRESH_RUN if plan.check_resume.is_fresh else RESUMED_RUN
        state.follow_files(probe)
    for hook in hooks:
        probe.patches.add(hook.target, functools.partial(_wrap, probe, hook), hook.is_optional)
    return probe


def _wrap(probe: Probe, hook: Hook, original: object) -> object:
    return hook.wrapper(probe, original, *hook.details)
