"""A model of CUDA's caching allocator. It does not import torch.

`from_snapshot` or `read_snapshot` gives a Trace. `verify` checks the model, and gives the program's Requests.
Those can be edited, to ask what if, and are then given to `find_need` or `replay`. `explain` works on the Trace itself.
"""

from .crash import Explanation, explain
from .edits import (
    FORECAST_STRATEGIES,
    TrainingState,
    made_later,
    never_freed,
    resumed,
    with_expandable_segments,
    without_allocations,
    without_span,
)
from .encoding import decode, encode
from .layout import peak, segments_at, timeline
from .need import Need, find_need, peak_live_bytes, replay
from .requests import Requests
from .snapshot import Record, from_snapshot, read_snapshot
from .trace import Mark, ReplayError, Trace, event_count
from .verify import verify

__all__ = [
    "FORECAST_STRATEGIES",
    "Explanation",
    "Mark",
    "Need",
    "Record",
    "ReplayError",
    "Requests",
    "Trace",
    "TrainingState",
    "decode",
    "encode",
    "event_count",
    "explain",
    "find_need",
    "from_snapshot",
    "made_later",
    "never_freed",
    "peak",
    "peak_live_bytes",
    "read_snapshot",
    "replay",
    "resumed",
    "segments_at",
    "timeline",
    "verify",
    "with_expandable_segments",
    "without_allocations",
    "without_span",
]
