"""The allocator's settings that change where blocks go, and the sizes that follow from them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

MIB = 2**20
BLOCK_UNIT = 512
# A request up to this size goes to the small pool.
SMALL_REQUEST = MIB
SMALL_SEGMENT = 2 * MIB
# A request from this size on gets a segment of its own size.
OWN_SEGMENT = 10 * MIB
SEGMENT_UNIT = 2 * MIB
# Far above any card. No size or limit in a trace may reach it.
MAX_BYTES = 2**44
ROUNDUP_INTERVALS = 16


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


@dataclass(frozen=True)
class Settings:
    expandable: bool = False
    max_split_bytes: int = MAX_BYTES
    max_non_split_rounding_bytes: int = 20 * MIB
    large_segment_bytes: int = 20 * MIB
    # roundup_power2_divisions, for sizes under 2 MiB, under 4 MiB, and so on.
    divisions: tuple[int, ...] = ()

    def block_bytes(self, requested: int) -> int:
        """A request after the allocator has rounded it."""
        if requested <= BLOCK_UNIT:
            return BLOCK_UNIT
        if self.divisions:
            exponent = requested.bit_length() - 1
            divisions = self.divisions[min(max(exponent - 20, 0), len(self.divisions) - 1)]
            if divisions > 1 and requested > BLOCK_UNIT * divisions:
                return round_up(requested, 2**exponent // divisions)
        return round_up(requested, BLOCK_UNIT)

    def segment_bytes(self, block_bytes: int) -> int:
        """What the allocator asks for when no cached block fits."""
        if block_bytes <= SMALL_REQUEST:
            return SMALL_SEGMENT
        if block_bytes < OWN_SEGMENT:
            return self.large_segment_bytes
        return round_up(block_bytes, SEGMENT_UNIT)

    def is_valid(self) -> bool:
        sizes = (self.max_split_bytes, self.max_non_split_rounding_bytes, self.large_segment_bytes)
        return (
            type(self.expandable) is bool
            and all(type(size) is int and OWN_SEGMENT <= size <= MAX_BYTES for size in sizes)
            and len(self.divisions) <= ROUNDUP_INTERVALS
            and all(type(count) is int and 0 <= count < MAX_BYTES for count in self.divisions)
        )


def read_settings(reported: Mapping[object, object], expandable: bool) -> tuple[Settings, str | None]:
    """The settings in a snapshot's `allocator_settings`, and why the model cannot follow them, if it cannot."""
    # torch reports some settings parsed, and the others only inside the variable's text.
    text = re.sub(r"\s", "", _text_or_empty(reported.get("PYTORCH_CUDA_ALLOC_CONF")))
    megabytes = {name: int(value) * MIB for name, value in re.findall(r"\b(\w{1,40})_mb:(\d{1,7})\b", text)}
    large_segment = megabytes.get("large_segment_size", Settings.large_segment_bytes)
    max_split = reported.get("max_split_size")
    if not isinstance(max_split, int) or not 0 < max_split < MAX_BYTES:
        max_split = MAX_BYTES
    divisions = reported.get("roundup_power2_divisions")
    if not isinstance(divisions, dict) or not any(divisions.values()):
        counts = ()
    else:
        counts = tuple(divisions.get(str(2**interval), 0) for interval in range(ROUNDUP_INTERVALS))
    settings = Settings(
        expandable, max_split, megabytes.get("max_non_split_rounding", large_segment), large_segment, counts
    )
    if not settings.is_valid():
        return Settings(expandable), "its allocator settings have values that torch does not accept"
    if "backend:cudaMallocAsync" in text:
        return settings, "it used the cudaMallocAsync backend, which places memory by the driver's own rules"
    if reported.get("garbage_collection_threshold"):
        return settings, "it set garbage_collection_threshold, which the model does not follow"
    return settings, None


def _text_or_empty(value: object) -> str:
    return value if isinstance(value, str) else ""
