"""Every private part of torch that restoring leans on. test_live_internals.py fails when one changes."""

import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard, TypeVar, cast

import torch
from torch import nn

# Torch's own load code in these places only renames or adds keys, and never looks at a tensor's values.
_VALUE_BLIND = (
    "torch.nn.modules.",
    "torch.distributed.algorithms._checkpoint.",
    "torch.distributed.fsdp._fully_shard.",
    "torch.distributed._composable.",
)
# cudaHostRegisterPortable
_FOR_EVERY_GPU = 1
_HOOK_TABLES = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
COMPILED_MODULE_CALL = "torch._dynamo.eval_frame:OptimizedModule.__call__"

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _home(function: object) -> str:
    function = getattr(function, "hook", function)
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__module__", ""))


def is_stock(method: object, home: str) -> bool:
    """Whether a method is still torch's own. Torch wraps some, and the wrappers keep the original's module."""
    return _home(method).startswith(home)


def may_read_values(module: nn.Module) -> bool:
    """Whether a hook or an override gets to see the values that are loaded into this module and those inside it."""
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return True
    loaders = [module._load_from_state_dict, *module._load_state_dict_pre_hooks.values()]
    return not all(_home(loader).startswith(_VALUE_BLIND) for loader in loaders)


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def may_excuse_keys(module: nn.Module) -> bool:
    """Whether a hook can take keys off the missing and unexpected lists."""
    return not all(_home(hook).startswith(_VALUE_BLIND) for hook in module._load_state_dict_post_hooks.values())


def fills_in_batch_count(module: nn.Module, metadata: object) -> bool:
    """Normalization layers accept weights from before `num_batches_tracked` existed."""
    version = metadata.get("version") if isinstance(metadata, dict) else None
    return isinstance(module, nn.modules.batchnorm._NormBase) and (version is None or version < 2)


def hollow_copy(model: nn.Module) -> nn.Module:
    """The module tree with its hooks, and with meta tensors, so that a load can be tried at no cost and no risk."""
    twins: dict[int, Any] = {id(module): object.__new__(type(module)) for module in model.modules()}

    def twin(value: Any) -> Any:
        if nn.parameter.is_lazy(value):
            return cast(Any, type(value))(device="meta")
        if isinstance(value, torch.Tensor):
            hollow = torch.empty(value.shape, dtype=torch.float32 if value.is_quantized else value.dtype, device="meta")
            return nn.Parameter(hollow, value.requires_grad) if isinstance(value, nn.Parameter) else hollow
        if isinstance(value, nn.modules.module._WrappedHook):
            return nn.modules.module._WrappedHook(twin(value.hook), twin(value.module()) if value.with_module else None)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, twin(value.__self__))
        if isinstance(value, dict | list | set):
            return copy.copy(value)
        return twins.get(id(value), value)

    for module in model.modules():
        fields = {name: twin(value) for name, value in vars(module).items()}
        for table in ("_parameters", "_buffers", "_modules", *_HOOK_TABLES):
            fields[table] = {name: twin(value) for name, value in fields[table].items()}
        vars(twins[id(module)]).update(fields)
    hollow_model: nn.Module = twins[id(model)]
    return hollow_model


def takes_load_hooks(optimizer: object) -> bool:
    """False for a wrapper that only forwards to an optimizer: state set on it would never reach that one."""
    return isinstance(optimizer, torch.optim.Optimizer) and {"state", "_optimizer_load_state_dict_pre_hooks"} <= set(
        vars(optimizer)
    )


def has_load_pre_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_load_state_dict_pre_hooks)


def is_state_dict_frame(frame: types.FrameType) -> bool:
    return frame.f_code is inspect.unwrap(torch.optim.Optimizer.state_dict).__code__


def optimized_parameters(optimizer: object) -> list[torch.Tensor]:
    """In the order by which a state dict numbers them. Anything but an optimizer has none."""
    return [param for group in getattr(optimizer, "param_groups", ()) for param in group["params"]]


def last_values(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """A copy of the end of its last row. It does not wait for a GPU."""
    row = tensor[(-1,) * (tensor.dim() - 1)] if tensor.dim() else tensor[None]
    return row[-count:].clone(memory_format=torch.contiguous_format)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's shard, with no dispatch and no communication. Any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_plain_strided(value: object) -> TypeGuard[torch.Tensor]:
    """Neither sparse nor of a subclass."""
    is_plain = type(value) is torch.Tensor or type(value) is nn.Parameter
    return is_plain and cast(torch.Tensor, value).layout == torch.strided


def is_dtensor(value: object) -> bool:
    if type(value) in (torch.Tensor, nn.Parameter):
        return False
    # Importing DTensor takes a second, and there can be none before something else has.
    return any(isinstance(value, module.DTensor) for module in _dtensor_modules())


def _dtensor_modules() -> Iterator[Any]:
    for name in ("torch.distributed.tensor", "torch.distributed._tensor"):
        if hasattr(module := sys.modules.get(name), "DTensor"):
            yield module


def local_shard(tensor: Any) -> tuple[torch.Tensor, tuple[int, ...]]:
    """A DTensor's part on this rank, and where in the whole it starts. It dispatches nothing, so any thread may ask."""
    utils = next(
        sys.modules[name] for module in _dtensor_modules() if (name := f"{module.__name__}._utils") in sys.modules
    )
    _, offsets = utils.compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return local_part(tensor).detach(), tuple(offsets)


def own_shard(tensor: Any) -> tuple[torch.Tensor, tuple[int, ...]] | None:
    """None where this rank has no part of the DTensor."""
    has_part = tensor.device_mesh.get_coordinate() is not None and local_part(tensor).numel()
    return local_shard(tensor) if has_part else None


def place_in_mesh(tensor: Any) -> tuple[int, ...]:
    """This rank's coordinates on the dimensions of a DTensor's mesh that do not replicate it."""
    placed = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
    return tuple(at for at, placement in placed if not placement.is_replicate())


def pin_host_memory(address: int, nbytes: int) -> bool:
    runtime: Any = torch.cuda.cudart()
    return int(runtime.cudaHostRegister(address, nbytes, _FOR_EVERY_GPU)) == 0


def unpin_host_memory(address: int) -> None:
    runtime: Any = torch.cuda.cudart()
    runtime.cudaHostUnregister(address)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def store_under(prefix: str) -> Any:
    return torch._C._distributed_c10d.PrefixStore(prefix, default_store())


def wraps_tensors(value: object) -> bool:
    """Whether this is a tensor subclass whose data is all in its attributes."""
    return isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__")


def wrapper_subclass(
    cls: type[torch.Tensor], shape: tuple[int, ...], stride: Any, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Such a tensor with no attributes yet, made as torch.load makes it."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, strides=stride, dtype=dtype, device=device)


def was_never_written(tensor: torch.Tensor) -> bool:
    """Whether no operation has changed the tensor in place. An inference tensor keeps no count of that."""
    return not tensor.is_inference() and tensor._version == 0


def quantized_from(values: torch.Tensor, quantizer: tuple[Any, ...]) -> torch.Tensor:
    if len(quantizer) == 2:
        return torch._make_per_tensor_quantized_tensor(values, *quantizer)
    scales, zero_points, axis = quantizer
    return torch._make_per_channel_quantized_tensor(values, torch.as_tensor(scales), torch.as_tensor(zero_points), axis)


def with_local_part(tensor: Any, local: torch.Tensor) -> torch.Tensor:
    """The same DTensor around other memory."""
    other: torch.Tensor = type(tensor)(local, tensor._spec, requires_grad=False)
    return other


def dense_copy_on_host(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def not_compiled(function: _Function) -> _Function:
    """Unlike torch.compiler.disable, it imports Dynamo only when it is first called."""
    return cast(_Function, torch._compile._disable_dynamo(function))


def on_compile(callback: Callable[..., object]) -> None:
    """Needs torch._dynamo to be imported. Compiling the callback itself would deadlock, so that is turned off."""
    torch._dynamo.callback.on_compile_start(torch.compiler.disable(callback))


def never_compile(code: types.CodeType) -> None:
    """This code and the functions defined in it run as plain Python. What they call is still compiled."""
    torch._dynamo.eval_frame.skip_code(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            never_compile(constant)
