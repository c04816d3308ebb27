"""Builds small recordings, so that a diagnosis is tested without running anything."""

from checkpoint_doctor.analysis.run.verdict import diagnose_run
from checkpoint_doctor.recording import events
from checkpoint_doctor.recording.reader import Process, Recording

MIB = 2**20
PEAK = 100 * MIB


def a_step(step=1, peak=PEAK, **fields):
    usual = {
        "seconds": 0.1,
        "sampled": False,
        "phases": {"backward": peak},
        "peak_allocated_bytes": peak,
        "peak_reserved_bytes": None,
        "allocated_bytes": peak // 2,
        "reserved_bytes": None,
        "host_bytes": 500 * MIB,
        "batch_shape": [32, 8],
        "backward_passes": 1,
    }
    return events.Step(step=step, **usual | fields)


def steps(count=3, fields=lambda step: {}, **same):
    return [a_step(step, **same | fields(step)) for step in range(1, count + 1)]


def a_load(nbytes=10 * MIB, device="cpu", **fields):
    usual = {"number": 1, "kind": "torch.load", "path": "/runs/last.pt", "seconds": 0.1, "is_checkpoint": True}
    place = {"location": "train.py:5", "source": "ckpt = torch.load(path)"}
    return events.Load(bytes={device: nbytes}, **usual | place | fields)


def a_state_load(target="optimizer", **fields):
    place = {"location": "train.py:7", "source": f"my_{target}.load_state_dict(ckpt['{target}'])"}
    return events.StateLoad(loads=[1], seconds=0.1, target=target, **place | fields)


def retained(nbytes=10 * MIB, device="cpu", name="ckpt", is_variable=True):
    holder = events.CheckpointHolder(name=name, description=f"`{name}`", is_variable=is_variable, bytes=nbytes)
    return events.Retained(load=1, step=1, bytes={device: nbytes} if nbytes else {}, holders=[holder] if nbytes else [])


def a_startup(peak=PEAK // 2, device="cpu"):
    peaks = {"phases": {}, "splits": {}, "peak_allocated_bytes": peak, "peak_reserved_bytes": None}
    return events.Startup(device=device, allocated_bytes=peak, reserved_bytes=None, **peaks)


def a_split(step=1, **fields):
    return events.Split(step=step, **{"splits": {}, "peak_reserved_bytes": None, "state_bytes": {}} | fields)


def censuses(holding, at=(2, 4, 8, 16, 32, 40)):
    """`holding` gives the fields of one variable, `kept`, at a step."""
    return [
        events.Census(step=step, holders={"`kept`": events.Holding(name="kept", **holding(step))}, graphs_complete=True)
        for step in at
    ]


def out_of_memory(step, phase="forward"):
    peaks = {"phases": {}, "splits": {}, "peak_allocated_bytes": PEAK, "peak_reserved_bytes": None}
    place = {"location": "train.py:20", "batch_shape": None, "device": "cpu", "reserved_bytes": None}
    return events.OutOfMemory(step=step, phase=phase, message="Out of memory", **peaks, **place)


def a_process(*recorded, device="cpu", rank=0, world_size=1, settings=None, steps_done_before=0):
    process = Process()
    setup = events.Setup(
        rank=rank,
        world_size=world_size,
        device=device,
        devices=[device],
        environment={},
        settings=settings or {},
        steps_done_before=steps_done_before,
        trained_bytes=10 * MIB,
        step_location="train.py:22",
    )
    for event in [setup, *recorded]:
        process.add(event)
    return process


def a_recording(*processes, status=0):
    return Recording("run.jsonl", events.Header(format_version=1), list(processes), events.Ending(status=status))


def diagnosed(*recorded, **setup):
    return diagnose_run(a_recording(a_process(*recorded, **setup)))
