"""The names inside a checkpoint: of parameters under wrappers, and of state that differs by rank."""

WRAPPER_PARTS = frozenset(
    {"module", "_orig_mod", "_forward_module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
)
# Tables in the header.
WORLD_SIZE = "world_size"
WHOLE_STATES = "per_rank"
ENTRIES = "per_rank_entries"
EXTRAS = "per_rank_extras"
NEEDS_SAME_RANKS = "needs_same_ranks"

# In a folder, the sections that each rank wrote for itself lie under this key and the rank's number.
STORED_RANKS_KEY = "checkpoint_doctor_ranks"
# In that folder's index, rank 0's sections are at the top, and those of the rest lie under this key.
OTHER_RANKS_KEY = "other_ranks"

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def unwrapped(key: str) -> str:
    """`module.features._orig_mod.0.weight` as `features.0.weight`. The last part is a tensor's own name, and stays."""
    *modules, name = key.split(".")
    return ".".join([*(part for part in modules if part not in WRAPPER_PARTS), name])


def is_running_statistic(key: object) -> bool:
    """Normalization layers keep these from their own rank's batches, so they differ in any data-parallel run."""
    return isinstance(key, str) and key.endswith(_STATISTICS)
