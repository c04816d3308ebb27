"""The traces in tests/samples/traces, which a real GPU produced, and small made-up histories."""

import json
import lzma
from functools import cache
from pathlib import Path

from checkpoint_doctor.analysis import allocator

MIB = 2**20
FOLDER = Path(__file__).parents[3] / "samples" / "traces"


@cache
def runs(file):
    return json.loads(lzma.decompress((FOLDER / f"{file}.json.xz").read_bytes()))


def names(pattern):
    files = sorted(path.name.split(".")[0] for path in FOLDER.glob(f"{pattern}.json.xz"))
    return [(file, name) for file in files for name in runs(file)]


def snapshot_of(events, **rest):
    entries = [dict(zip(("action", "addr", "size", "stream"), event, strict=False)) for event in events]
    return {"device_traces": [entries], **rest}


@cache
def trace(file, name):
    run = runs(file)[name]
    snapshot = snapshot_of(run["events"], allocator_settings=run["allocator_settings"])
    return allocator.from_snapshot(snapshot, marks=run.get("marks", {}).items(), count=run["end"])


@cache
def requests(file, name):
    return allocator.verify(trace(file, name))


def need_mib(some_requests):
    return allocator.find_need(some_requests).needed_bytes / MIB


def training_state(file, name="fresh"):
    run, recorded = runs(file)[name], trace(file, name)
    end = recorded.position("step 2")
    weights, state = (recorded.allocations_at(end, run[key]) for key in ("weights", "optimizer_state"))
    return allocator.TrainingState(recorded.position("built"), weights, state, run["host_state_bytes"])


def own_segment(address_mib, size_mib):
    """The events of a block that gets a segment of its own."""
    return [("segment_alloc", address_mib * MIB, size_mib * MIB), ("alloc", address_mib * MIB, size_mib * MIB)]


def event(action, address_mib, size_mib):
    return (action, address_mib * MIB, size_mib * MIB)
