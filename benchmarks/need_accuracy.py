"""Compares the replayed need, and the forecast from a fresh run, with real runs under real limits. It needs a GPU.

python benchmarks/need_accuracy.py --workload gpt
python benchmarks/need_accuracy.py --fresh CMD --resume CMD --strategy saved-kept

Each command runs once with no limit, and then under limits around its need. `--strategy` says which forecast
describes the resume command. The resume also runs with expandable segments.
"""

import argparse
import dataclasses
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from checkpoint_doctor.analysis.comparability import outcome
from checkpoint_doctor.analysis.processes import training_processes
from checkpoint_doctor.analysis.run.summary import summarise
from checkpoint_doctor.checkpoints.storage.paths import temporary_folder
from checkpoint_doctor.launch.commands import Launcher, as_command
from checkpoint_doctor.launch.guard.trials import Guard
from checkpoint_doctor.recording.events import OutOfMemory
from checkpoint_doctor.recording.plan import ProbePlan
from checkpoint_doctor.recording.reader import Recording

MIB = 2**20
PLAN = ProbePlan(steps=3)
TRAIN = """
import sys, torch
from checkpoint_doctor.workloads.builtin import BUILT_IN
from checkpoint_doctor.workloads.build import train_step
name, action, path = sys.argv[1:]
work = BUILT_IN[name](torch.device("cuda"), 4 if name == "gpt" else None, "medium")
if action == "resume":
    ckpt = torch.load(path, map_location="cpu")
    work.model.load_state_dict(ckpt["model"])
    work.optimizer.load_state_dict(ckpt["optimizer"])
    del ckpt
for _ in range(3):
    train_step(work)
if action == "save":
    torch.save({"model": work.model.state_dict(), "optimizer": work.optimizer.state_dict()}, path)
"""


def train(launcher: Launcher, command: list[str], limit: int | None = None) -> Recording | None:
    """The run's recording, or None if it ran out of memory."""
    run = launcher.run(command, dataclasses.replace(PLAN, memory_limit=limit))
    status, reason = outcome(run.recording, run.failure, PLAN.steps, limit)
    if status == "failed" and "memory" not in reason:
        raise SystemExit(f"A run failed: {reason}")
    # Some trainers catch the error, and go on with a smaller batch.
    return run.recording if status == "ok" and not run.recording.last(OutOfMemory) else None


def measure(launcher: Launcher, command: list[str], percents: list[float], pool: ThreadPoolExecutor):
    """The run's summary, and whether it trained at each of these percents from its need."""
    run = pool.submit(launcher.run, command, PLAN).result()
    if not (processes := training_processes(run.recording)):
        raise SystemExit(f"It did not train: {run.failure}")
    rank = summarise(processes[0])
    if rank.needed_bytes is None:
        raise SystemExit(f"It has no need: {rank.not_replayed or run.failure}")
    limits = [int(rank.needed_bytes * (1 + percent / 100)) + MIB for percent in percents]
    return rank, list(pool.map(lambda limit: train(launcher, command, limit) is not None, limits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=["gpt", "vae", "mlp"], default="gpt")
    parser.add_argument("--fresh")
    parser.add_argument("--resume")
    parser.add_argument("--strategy", default="cpu-del")
    parser.add_argument("--percents", type=float, nargs="+", default=[0.5, -1], help="limits, from the need")
    parser.add_argument("--jobs", type=int, default=1, help="how many runs may share the GPU")
    args = parser.parse_args()
    with temporary_folder() as scratch, ThreadPoolExecutor(args.jobs) as pool, ThreadPoolExecutor(3) as commands:
        if args.fresh:
            fresh, resume = as_command(args.fresh), as_command(args.resume)
        else:
            path = os.path.join(scratch, "last.pt")
            save, fresh, resume = (
                [sys.executable, "-c", TRAIN, args.workload, action, path] for action in ("save", "fresh", "resume")
            )
            subprocess.run(save, check=True)
        expandable = ["env", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", *resume]
        launcher = Launcher(scratch, guard=Guard.strongest(scratch))
        results = list(
            commands.map(lambda command: measure(launcher, command, args.percents, pool), [fresh, resume, expandable])
        )
    for name, (rank, trained) in zip(("fresh", "resume", "resume, expandable"), results, strict=True):
        outcomes = ", ".join(
            f"{percent:+}% {'trains' if ok else 'fails'}" for percent, ok in zip(args.percents, trained, strict=True)
        )
        sizes = f"reserved {rank.peak_reserved_bytes / MIB:,.0f} MiB, need {rank.needed_bytes / MIB:,.0f} MiB"
        print(f"{name}: {sizes}; {outcomes}")
    for forecast in results[0][0].resume_forecast:
        error = 100 * (forecast.needed_bytes / results[1][0].needed_bytes - 1)
        against = f", {error:+.2f}% from the resume's need" if forecast.strategy == args.strategy else ""
        print(f"forecast for {forecast.strategy}: {forecast.needed_bytes / MIB:,.0f} MiB{against}")


if __name__ == "__main__":
    main()
