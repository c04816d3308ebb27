"""What each strategy will cost a model on a GPU, worked out from the index alone."""

from ...base.dtypes import ITEM_BYTES, is_floating
from ...base.memory import CHUNK_BYTES, CUDA_BLOCK_BYTES, MAX_THREADS, in_cuda_blocks
from ...base.results import Forecast
from ...base.strategies import SAFE_RESUME, STRATEGIES, Strategy
from ...checkpoints.formats.sections.pairing import distinct_weights, moments, pair_state
from ...checkpoints.index import Index, SavedTensor, Storage
from ...checkpoints.tree import storages
from .contents import is_partitioned

FORECAST_STRATEGIES = ["saved-kept", "saved-del", "cuda-kept", "cuda-del", "cpu-kept", "cpu-del", "mmap", SAFE_RESUME]


class _Costs:
    def __init__(self, index: Index) -> None:
        self.every = list(storages(index.root))
        weights = {
            f"{number}.{key}" if number else key: value
            for number, section in enumerate(index.with_role("model"))
            for key, value in distinct_weights(section).items()
        }
        self.weight_bytes = sum(in_cuda_blocks(weight.nbytes) for weight in weights.values())
        # For each tensor of optimizer state: its storages, its size once loaded, and whether loading can alias it.
        self.state: list[tuple[list[Storage], int, bool]] = []
        self.host_counters: set[Storage] = set()
        for section in index.with_role("optimizer"):
            pairs = pair_state(index, section, weights)
            for group in section.state["param_groups"]:
                for saved_id in group["params"]:
                    self._add(section.state["state"].get(saved_id), weights.get(pairs.get(saved_id, "")), group)

    def _add(self, entry: object, weight: SavedTensor | None, group: dict[str, object]) -> None:
        for moment in moments(entry).values():
            dtype = weight.dtype if weight and is_floating(moment.dtype) else moment.dtype
            self.state.append(
                (list(storages(moment)), in_cuda_blocks(moment.numel * ITEM_BYTES[dtype]), dtype == moment.dtype)
            )
        if isinstance(entry, dict) and isinstance(step := entry.get("step"), SavedTensor):
            if group.get("fused") or group.get("capturable"):
                self.state.append((list(storages(step)), CUDA_BLOCK_BYTES, True))
            else:
                self.host_counters.update(storages(step))

    def forecast(self, strategy: Strategy) -> Forecast:
        if strategy.name == SAFE_RESUME:
            buffers = min(MAX_THREADS * CHUNK_BYTES, sum(item.nbytes for item in self.every))
            return Forecast(strategy.name, 0, self.weight_bytes, host_peak_bytes=buffers, host_kept_bytes=0)
        on_device = {
            item
            for item in self.every
            if strategy.loads_to == "cuda" or (strategy.loads_to == "saved" and item.device != "cpu")
        }
        aliased, copied = set(), 0
        for parts, nbytes, same_dtype in self.state:
            if same_dtype and on_device.issuperset(parts):
                aliased.update(parts)
            else:
                copied += nbytes
        held = on_device - aliased if strategy.keeps_dict else on_device & self.host_counters
        on_host = sum(item.nbytes for item in self.every if item not in on_device)
        # Each storage passes through host memory on its way to the GPU.
        in_passing = max((item.nbytes for item in on_device), default=0)
        mapped = strategy.loads_to == "mmap"
        return Forecast(
            strategy.name,
            extra_allocated_bytes=sum(in_cuda_blocks(item.nbytes) for item in held),
            load_peak_bytes=self.weight_bytes + sum(in_cuda_blocks(item.nbytes) for item in on_device) + copied,
            host_peak_bytes=on_host + in_passing,
            host_kept_bytes=on_host if strategy.keeps_dict or (mapped and self.host_counters) else 0,
            host_file_backed=mapped,
        )


def forecast(index: Index) -> list[Forecast]:
    """Empty unless a script would resume from it with torch.load, or load its weights onto a GPU by that."""
    if index.format not in ("torch-zip", "torch-legacy") or index.damage or is_partitioned(index):
        return []
    is_from_gpu = any(storage.device != "cpu" for storage in storages(index.root))
    if not index.with_role("optimizer") and not (index.with_role("model", "ema") and is_from_gpu):
        return []
    costs = _Costs(index)
    unable = {"mmap"} if index.format == "torch-legacy" else set()
    return [costs.forecast(STRATEGIES[name]) for name in FORECAST_STRATEGIES if name not in unable]
