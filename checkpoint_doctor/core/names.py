"""Parameter names, with and without the parts that wrappers add."""

WRAPPER_PARTS = frozenset(
    {"module", "_orig_mod", "_forward_module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
)


def unwrapped(key: str) -> str:
    """`module.features._orig_mod.0.weight` as `features.0.weight`. The last part is a tensor's own name, and stays."""
    *modules, name = key.split(".")
    return ".".join([*(part for part in modules if part not in WRAPPER_PARTS), name])
