"""Times `ckpt-doctor inspect` beside a script that calls torch.load(mmap=True), both as whole processes.

python benchmarks/inspect_speed.py
"""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

import checkpoint_doctor

WRITE_GPT = """
import sys, torch
from checkpoint_doctor.workloads.builtin import Gpt
model = Gpt(24, 1024, 50257)
optimizer = torch.optim.AdamW(model.parameters())
sum(param.sum() for param in model.parameters()).backward()
optimizer.step()
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, sys.argv[1])
"""
WRITE_MANY = "import sys, torch; torch.save({{f'layers.{{n}}.weight': torch.ones(4) for n in range({})}}, sys.argv[1])"
FILES = {
    "gpt, 4.25 GB": WRITE_GPT,
    "10,000 tensors": WRITE_MANY.format(10_000),
    "100,000 tensors": WRITE_MANY.format(100_000),
}
COMMANDS = {
    "inspect": [sys.executable, "-m", "checkpoint_doctor", "inspect"],
    "torch.load": [sys.executable, "-c", "import sys, torch; torch.load(sys.argv[1], mmap=True)"],
}


def measure(command: list[str]) -> tuple[float, float]:
    started = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        sys.exit(f"{command} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main() -> None:
    # As pip does on install. A checkout may have no bytecode yet.
    compileall.compile_dir(Path(checkpoint_doctor.__file__).parent, quiet=1)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        path = str(Path(scratch, "last.pt"))
        for name, writer in FILES.items():
            subprocess.run([sys.executable, "-c", writer, path], check=True)
            os.sync()
            runs = [[measure([*command, path]) for command in COMMANDS.values()] for _ in range(5)]
            medians = [statistics.median(run[at][part] for run in runs) for at in (0, 1) for part in (0, 1)]
            rows.append([name, *medians, medians[2] / medians[0]])
    headers = ["file", "inspect s", "MiB", "torch.load(mmap) s", "MiB", "times faster"]
    print(tabulate(rows, headers, "github", floatfmt=["", ".3f", ".0f", ".2f", ".0f", ".1f"]))


if __name__ == "__main__":
    main()
