"""How closely the allocator's model matches real runs, and how fast it is. It needs no GPU.

    python benchmarks/allocator_replay.py FOLDER [--exhaustive] [--speed]

FOLDER has `.json.xz` files as tests/samples/traces/record.py writes them: a run's name to its `events`, its
`peak_reserved_mib`, and the `smallest_cap_mib` under which it really trained.
"""

import argparse
import json
import lzma
import time
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate

from checkpoint_doctor.analysis import allocator
from checkpoint_doctor.analysis.allocator.trace import ALLOC, FREE, SEGMENT_FREE, Event

MIB = 2**20
GROWTHS = ("segment_alloc", "segment_map")
STRATEGY_OF_RUN = {"safe": "safe-resume", "cpu_del": "cpu-del", "cuda_del": "cuda-del", "cuda_keep": "cuda-kept"}


def segments_from_before(events):
    """These files have no `segments`. A run that began with a few bytes in use shows by blocks in no known segment."""
    made = [(address, address + size) for action, address, size, _ in events if action in GROWTHS]
    addresses = {address for action, address, size, _ in events if action == "alloc" and size <= MIB}
    outside = [address for address in addresses if not any(start <= address < end for start, end in made)]
    if not outside:
        return []
    used = min(outside) % (2 * MIB)
    return [{"address": min(outside) - used, "total_size": 2 * MIB, "blocks": [{"size": used, "state": "active"}]}]


def trace_of(run):
    events = [dict(zip(("action", "addr", "size", "stream"), event, strict=True)) for event in run["events"]]
    snapshot = {"device_traces": [events], "allocator_settings": run.get("allocator_settings")}
    snapshot["segments"] = segments_from_before(run["events"])
    return allocator.from_snapshot(snapshot, marks=run.get("marks", {}).items(), retries=run.get("retries"))


def state_of(run, trace):
    if "weights" not in run:
        return state_from_lifetimes(trace)
    position = trace.position("step 2")
    weights, state = (trace.allocations_at(position, run[key]) for key in ("weights", "optimizer_state"))
    return allocator.TrainingState(trace.position("built"), weights, state, run["host_state_bytes"])


def state_from_lifetimes(trace):
    """Stands in for the probe where a run has no marks, which is enough for Adam.

    The weights are the long-lived allocations before the first short-lived one. The state is the later pairs of
    long-lived allocations that have the size of a weight.
    """
    last_step = len(trace.events) * 9 // 10
    addresses = [event.address for event in trace.events[:last_step] if event.kind == ALLOC]
    lasting = sorted(a for a in trace.allocations_at(last_step, addresses) if a < len(trace.events) // 2)
    is_lasting = set(lasting)
    built = next(i for i, event in enumerate(trace.events) if event.kind == ALLOC and i not in is_lasting)
    weights = [allocation for allocation in lasting if trace.inherited <= allocation < built]
    sizes = {trace.events[weight].nbytes for weight in weights}
    state = [allocation for allocation in lasting if allocation > built and trace.events[allocation].nbytes in sizes]
    return allocator.TrainingState(weights[-1] + 1, weights, state, [4] * (len(state) // 2))


def error(nbytes, real_mib):
    return None if not real_mib else f"{nbytes / MIB / real_mib - 1:+.2%}"


def forecast(name, runs):
    """The need of the run called `name`, from the fresh run with ordinary segments alone."""
    plain_name = name.removesuffix("+expandable")
    strategy = STRATEGY_OF_RUN.get(plain_name, plain_name)
    if "fresh" not in runs or name == "fresh" or strategy not in ("fresh", *allocator.FORECAST_STRATEGIES):
        return None
    trace = trace_of(runs["fresh"])
    requests = allocator.verify(trace)
    if strategy != "fresh":
        requests = allocator.resumed(requests, strategy, state_of(runs["fresh"], trace))
    if name != plain_name:
        requests = allocator.with_expandable_segments(requests)
    return allocator.find_need(requests).needed_bytes


def measure(name, runs, exhaustive):
    run = runs[name]
    try:
        requests = allocator.verify(trace_of(run))
    except allocator.ReplayError as refusal:
        return {"refused": str(refusal)}
    began = time.process_time()
    need = allocator.find_need(requests)
    seconds = time.process_time() - began
    real = run.get("smallest_cap_mib")
    outcomes = run.get("outcomes", [])
    right = sum(allocator.replay(requests, limit * MIB).fits == fitted for limit, fitted, _ in outcomes)
    foreseen = forecast(name, runs) if real else None
    return {
        "reserved": error(need.reserved_bytes, None if run.get("limit_mib") else run["peak_reserved_mib"]),
        "real need": real,
        "need": need.needed_bytes // MIB,
        "error": error(need.needed_bytes, real),
        "from fresh": foreseen and foreseen // MIB,
        "its error": foreseen and error(foreseen, real),
        "outcomes right": f"{right}/{len(outcomes)}" if outcomes else None,
        "exhaustive": allocator.find_need(requests, effort=10**12).needed_bytes // MIB if exhaustive else None,
        "skipped": need.skipped_bytes // MIB,
        "CPU s": f"{seconds:.2f}",
    }


def speed(run):
    """Repeats a run until it has a million events. Each repeat ends by freeing everything."""
    trace = trace_of(run)
    addresses = [event.address for event in trace.events if event.kind == ALLOC]
    left = trace.allocations_at(len(trace.events), addresses)
    segments = allocator.segments_at(trace, len(trace.events))
    ending = [trace.events[allocation]._replace(kind=FREE) for allocation in left]
    ending += [Event(SEGMENT_FREE, segment.address, segment.nbytes, segment.stream) for segment in segments]
    once = [*trace.events, *ending]
    long = replace(trace, events=once * (10**6 // len(once) + 1), marks=(), retries=0)

    def timed(label, function, argument):
        began = time.process_time()
        result = function(argument)
        print(f"{label}: {time.process_time() - began:.2f} CPU s")
        return result

    print(f"\n{len(trace.events):,} events encode to {len(allocator.encode(trace)):,} bytes.")
    print(f"With {len(long.events):,} events:")
    timed("decode", allocator.decode, timed("encode", allocator.encode, long))
    timed("replay", allocator.replay, timed("verify", allocator.verify, long))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--speed", action="store_true", help="only time a million events, made from the longest run")
    parser.add_argument("--exhaustive", action="store_true", help="also find each need without skipping any limit")
    options = parser.parse_args()
    files = {
        path.name.split(".")[0]: json.loads(lzma.decompress(path.read_bytes()))
        for path in sorted(options.folder.glob("*.json.xz"))
    }
    if options.speed:
        ordinary = [run for runs in files.values() for run in runs.values() if run["events"][0][0] == "segment_alloc"]
        speed(max(ordinary, key=lambda run: len(run["events"])))
        return
    rows = [
        {"run": f"{file} {name}", **measure(name, runs, options.exhaustive)}
        for file, runs in files.items()
        for name in runs
    ]
    print(tabulate(rows, headers="keys", disable_numparse=True))
    print("Sizes are in MiB. `reserved` is the error in peak reserved memory.")


if __name__ == "__main__":
    main()
