"""The optimizers of torch.optim, as their saved state shows them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

# The entries of a parameter group that are no settings.
PARAMETER_LIST_KEYS = ("params", "param_names")
# State that is one number a parameter, and never has the parameter's dtype.
COUNTER_KEYS = frozenset({"step", "mu_product", "eta", "mu"})
# State that has its parameter's shape in every optimizer that uses these names.
PARAMETER_SHAPED_KEYS = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_avg", "acc_delta", "exp_inf"}
    | {"sum", "prev", "step_size", "ax", "variance", "state1", "state2"}
)


@dataclass(frozen=True)
class OptimizerKind:
    name: str
    settings: frozenset[str]
    state_keys: frozenset[str]
    # Why its state is not worth placing late, where that is so.
    eager_because: str | None = None


def _kind(name: str, settings: str, state_keys: str, eager_because: str | None = None) -> OptimizerKind:
    return OptimizerKind(name, frozenset(settings.split()), frozenset(state_keys.split()), eager_because)


# The first whose settings and state keys are all there is the one.
KINDS = {
    kind.name: kind
    for kind in [
        _kind("LBFGS", "history_size max_iter", "n_iter", "LBFGS reads its state before the forward pass"),
        _kind("Muon", "ns_steps momentum", "momentum_buffer"),
        _kind("Adafactor", "beta2_decay d", "step"),
        _kind("NAdam", "betas momentum_decay", "step mu_product exp_avg exp_avg_sq"),
        _kind("ASGD", "lambd t0", "step eta mu ax"),
        _kind("Rprop", "etas step_sizes", "prev step_size"),
        _kind("RMSprop", "alpha centered", "square_avg"),
        _kind("Adadelta", "rho", "square_avg acc_delta"),
        _kind("Adagrad", "lr_decay", "step sum", "a fresh Adagrad makes its state in its constructor"),
        _kind("SGD", "momentum dampening", ""),
        _kind("Adamax", "betas", "step exp_avg exp_inf"),
        _kind("Adam", "betas eps", "step exp_avg exp_avg_sq"),
        _kind("RAdam", "betas eps", "step exp_avg exp_avg_sq"),
        _kind("SparseAdam", "betas eps", "step exp_avg exp_avg_sq"),
    ]
}
KINDS["AdamW"] = KINDS["Adam"]


def saved_kind(settings: Collection[str], state_keys: Collection[str]) -> OptimizerKind | None:
    """The optimizer that a group's settings and one parameter's state point to. Adam and AdamW are one kind."""
    for kind in KINDS.values():
        if not kind.settings <= set(settings) or (state_keys and not kind.state_keys <= set(state_keys)):
            continue
        if kind.name == "Adamax" and not state_keys:
            continue
        if kind.name == "Adam" and "amsgrad" not in settings:
            if "weight_decay" not in settings:
                return KINDS["SparseAdam"] if state_keys else None
            if "foreach" in settings:
                return KINDS["RAdam"] if state_keys else None
        return kind if state_keys or kind.name != "Adam" or "amsgrad" in settings else None
    return None


def saved_names(group: dict[str, Any], number: int, recorded: list[Any]) -> list[Any]:
    """A saved group's parameter names: its own, those that save_checkpoint recorded, or failing both its ids."""
    for names in (group.get("param_names"), *recorded[number : number + 1]):
        if isinstance(names, list | tuple) and len(names) == len(group["params"]):
            return list(names)
    return list(group["params"])
