"""Times 200 steps of the gpt workload alone and under `ckpt-doctor watch`, by the script's own clock.

python benchmarks/watch_overhead.py [--size small|medium|full] [--repeats 3]

Two runs alone can differ by more than the probe costs, so the time inside the probe's own calls is given too.
"""

import argparse
import statistics
import subprocess
import sys

TRAIN = """
import sys, time, torch
from checkpoint_doctor.probe.trials.builtin import gpt
from checkpoint_doctor.probe.trials.workloads import train_step
on_gpu = torch.cuda.is_available()
work = gpt(torch.device("cuda" if on_gpu else "cpu"), None, sys.argv[1])
# Loads the kernels, which takes seconds and varies more than the probe costs. No step is taken.
work.loss().backward()
in_probe = []
if module := sys.modules.get("_ckpt_doctor_probe.probe.watch.probe"):
    call = module.Probe.call
    def timed_call(*args, **options):
        began = time.perf_counter()
        result = call(*args, **options)
        in_probe.append(time.perf_counter() - began)
        return result
    module.Probe.call = timed_call
started = time.perf_counter()
for _ in range(200):
    train_step(work)
if on_gpu:
    torch.cuda.synchronize()
print(time.perf_counter() - started, sum(in_probe))
"""


def seconds(*command: str) -> list[float]:
    """In all, and inside the probe."""
    return list(map(float, subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[:2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="full", choices=["small", "medium", "full"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    train = [sys.executable, "-c", TRAIN, args.size]
    watch = [sys.executable, "-m", "checkpoint_doctor", "watch", "--fail-on", "warning", "--"]
    rounds = [(seconds(*train)[0], *seconds(*watch, *train)) for _ in range(args.repeats)]
    for name, times in zip(("alone", "watched", "inside the probe"), zip(*rounds, strict=True), strict=True):
        print(f"{name}: median {statistics.median(times):.2f} s, from {min(times):.2f} to {max(times):.2f}")


if __name__ == "__main__":
    main()
