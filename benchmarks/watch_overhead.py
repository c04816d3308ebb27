"""Times 200 steps of the gpt workload alone and under `ckpt-doctor watch`, by the script's own clock.

python benchmarks/watch_overhead.py [--size small|medium|full] [--repeats 3]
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
started = time.perf_counter()
for _ in range(200):
    train_step(work)
if on_gpu:
    torch.cuda.synchronize()
print(time.perf_counter() - started)
"""


def seconds(*command: str) -> float:
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="full", choices=["small", "medium", "full"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    train = [sys.executable, "-c", TRAIN, args.size]
    watch = [sys.executable, "-m", "checkpoint_doctor", "watch", "--fail-on", "warning", "--"]
    pairs = [(seconds(*train), seconds(*watch, *train)) for _ in range(args.repeats)]
    alone, watched = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"alone {alone:.2f} s, watched {watched:.2f} s: {100 * (watched / alone - 1):+.1f}%. Each pair: {pairs}")


if __name__ == "__main__":
    main()
