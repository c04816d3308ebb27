"""Times 200 steps of the gpt workload alone and under `ckpt-doctor watch`, by the script's own clock.

python benchmarks/watch_overhead.py [--size small|medium|full] [--batch-size N] [--repeats 3]

A machine's speed drifts by more than the probe costs, so the two runs take turns, a few steps at a time.
With a small batch the GPU waits for the host, as it does on a slow one, and hides none of the probe's work.
"""

import argparse
import statistics
import subprocess
import sys

STEPS, STEPS_A_TURN = 200, 4
TRAIN = """
import os, sys, time, torch
from checkpoint_doctor.workloads.builtin import gpt
from checkpoint_doctor.workloads.build import train_step
on_gpu = torch.cuda.is_available()
if on_gpu:
    # Launching kernels can bound a step, and a virtual machine's cores differ in speed.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-2:])
work = gpt(torch.device("cuda" if on_gpu else "cpu"), int(sys.argv[2]) or None, sys.argv[1])
# Loads the kernels, which takes seconds and varies more than the probe costs. No step is taken.
work.loss().backward()
in_probe = []
if module := sys.modules.get("_ckpt_doctor_probe.probe.hooks.probe"):
    call = module.Probe.call
    def timed_call(*args, **options):
        began = time.perf_counter()
        result = call(*args, **options)
        in_probe.append(time.perf_counter() - began)
        return result
    module.Probe.call = timed_call
for steps in sys.stdin:
    in_probe.clear()
    started = time.perf_counter()
    for _ in range(int(steps)):
        train_step(work)
    if on_gpu:
        torch.cuda.synchronize()
    print(time.perf_counter() - started, sum(in_probe), flush=True)
"""


def take_turn(run: subprocess.Popen[str], steps: int) -> list[float]:
    """Seconds in all, and inside the probe."""
    run.stdin.write(f"{steps}\n")
    run.stdin.flush()
    return list(map(float, run.stdout.readline().split()))


def measure(size: str, batch_size: int) -> dict[str, float]:
    train = [sys.executable, "-c", TRAIN, size, str(batch_size)]
    watch = [sys.executable, "-m", "checkpoint_doctor", "watch", "--fail-on", "warning", "--", *train]
    runs = [
        subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for words in (train, watch)
    ]
    for run in runs:
        take_turn(run, 0)
    turns = [[take_turn(run, STEPS_A_TURN) for run in runs] for _ in range(STEPS // STEPS_A_TURN)]
    alone, watched = (sum(turn[number][0] for turn in turns) for number in (0, 1))
    for run in runs:
        report = run.communicate()[0]
        if run.returncode:
            times = f"{alone:.2f} s alone, {watched:.2f} s watched"
            raise SystemExit(f"{report}\nA run ended with status {run.returncode} ({times}).")
    later_alone, later_watched = alone - turns[0][0][0], watched - turns[0][1][0]
    return {
        "alone, s": alone,
        "watched, s": watched,
        "overhead, %": 100 * (watched / alone - 1),
        "added to the first turn, s": turns[0][1][0] - turns[0][0][0],
        "added after the first turn, %": 100 * (later_watched / later_alone - 1),
        "inside the probe's calls, %": 100 * sum(turn[1][1] for turn in turns) / alone,
        "inside them at a usual step, ms": 1000 * statistics.median(turn[1][1] for turn in turns) / STEPS_A_TURN,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="full", choices=["small", "medium", "full"])
    parser.add_argument("--batch-size", type=int, default=0, help="by default, the workload's own")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    pairs = [measure(args.size, args.batch_size) for _ in range(args.repeats)]
    for name in pairs[0]:
        values = [pair[name] for pair in pairs]
        print(f"{name}: median {statistics.median(values):.2f}, from {min(values):.2f} to {max(values):.2f}")


if __name__ == "__main__":
    main()
