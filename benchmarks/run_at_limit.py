"""Whether a trainer resumes under the smallest memory limit at which it starts fresh. It needs a GPU.

python benchmarks/run_at_limit.py --fresh CMD --resume CMD

It tries the resume as written, under `run`, and under `run --expandable-segments`. Losses are compared with those
of the resume as written, with no limit.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

from need_accuracy import MIB, train

from checkpoint_doctor.analysis.processes import training_processes
from checkpoint_doctor.analysis.run.summary import summarise
from checkpoint_doctor.analysis.step_diff import loss_gap
from checkpoint_doctor.checkpoints.storage.paths import temporary_folder
from checkpoint_doctor.launch.commands import Launcher, as_command
from checkpoint_doctor.launch.guard.trials import Guard

PRECISION = 16 * MIB
RUN = [sys.executable, "-m", "checkpoint_doctor", "run"]


def smallest_limit(launcher: Launcher, command: list[str]) -> int:
    """Starts from the replayed need, and walks until one limit trains and the one below it does not."""
    rank = summarise(training_processes(train(launcher, command))[0])
    limit = (rank.needed_bytes or rank.peak_reserved_bytes) + MIB
    if train(launcher, command, limit):
        while train(launcher, command, limit - PRECISION):
            limit -= PRECISION
        return limit
    while not train(launcher, command, limit + PRECISION):
        limit += PRECISION
    return limit + PRECISION


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fresh", required=True, type=as_command)
    parser.add_argument("--resume", required=True, type=as_command)
    args = parser.parse_args()
    resumes = {
        "its own resume": args.resume,
        "run": [*RUN, "--", *args.resume],
        "with --expandable-segments": [*RUN, "--expandable-segments", "--", *args.resume],
    }
    with temporary_folder() as scratch, ThreadPoolExecutor() as pool:
        launcher = Launcher(scratch, guard=Guard.strongest(scratch))
        unlimited = pool.submit(train, launcher, args.resume)
        limit = smallest_limit(launcher, args.fresh)
        print(f"a fresh start trains in {limit / MIB:,.0f} MiB")
        recordings = pool.map(lambda command: train(launcher, command, limit), resumes.values())
        for name, recording in zip(resumes, recordings, strict=True):
            result = f"trains, loss gap {loss_gap(unlimited.result(), recording)}" if recording else "out of memory"
            print(f"{name}: {result}")


if __name__ == "__main__":
    main()
