"""The fixes that lower the peak of the optimizer's step: one fused kernel, or one parameter at a time."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..base.imports import after_import
from ..recording.events import Setting
from ..recording.plan import ProbePlan
from .fix import Fix

if TYPE_CHECKING:
    from torch.optim import Optimizer


class FusedOptimizer(Fix):
    name = "fused-optimizer"
    summary = "the optimizer built with fused=True"
    advice = "fused=True makes no temporaries"
    needs_cuda = False
    suggested_by = ("optimizer-temporaries",)
    changes_rounding = True

    def applies_to(self, settings: Mapping[str, Setting], on_gpu: bool) -> bool:
        return "optimizer.fused" in settings and not settings["optimizer.fused"]

    def install(self, plan: ProbePlan) -> None:
        after_import("torch.optim.optimizer", lambda module: module.register_optimizer_step_pre_hook(_fuse))


def _fuse(optimizer: "Optimizer", *_: object) -> None:
    for group in optimizer.param_groups:
        if "fused" in group and not group["fused"]:
            group.update(fused=True, foreach=False)
            for param in group["params"]:
                if "step" in (entry := optimizer.state.get(param, {})):
                    entry["step"] = entry["step"].to(param.device)


class ForLoopOptimizer(Fix):
    name = "for-loop-optimizer"
    summary = "the optimizer built with foreach=False"
    advice = "foreach=False makes them for one parameter at a time"
    needs_cuda = False
    suggested_by = ("optimizer-temporaries",)
    changes_rounding = True

    def applies_to(self, settings: Mapping[str, Setting], on_gpu: bool) -> bool:
        foreach = settings.get("optimizer.foreach", False)
        # Left at None, torch chooses foreach on a GPU only.
        return on_gpu if foreach is None else bool(foreach)

    def install(self, plan: ProbePlan) -> None:
        after_import("torch.optim.optimizer", lambda module: module.register_optimizer_step_pre_hook(_use_for_loop))


def _use_for_loop(optimizer: "Optimizer", *_: object) -> None:
    for group in optimizer.param_groups:
        if "foreach" in group:
            group["foreach"] = False
