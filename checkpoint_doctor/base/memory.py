"""What the code that takes memory, the code that measures it and the code that forecasts it must agree on."""

from .text import MIB, format_size

# The CUDA allocator rounds each request up to a multiple of this.
CUDA_BLOCK_BYTES = 512
# safe_resume streams on this many threads at most, each through one buffer of this size.
MAX_THREADS = 12
CHUNK_BYTES = 8 * MIB
# As torch aligns its own storages, in memory and in its zips.
ALIGNMENT = 64


def rounded_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def in_cuda_blocks(nbytes: int) -> int:
    return rounded_up(nbytes, CUDA_BLOCK_BYTES)


def over_limit(peak_bytes: int, limit_bytes: int) -> str:
    """The CPU has no cap to set, so this stands in for the allocator's error."""
    return f"tensors reached {format_size(peak_bytes)}, over the limit of {format_size(limit_bytes)}"
