"""Time and host memory of convert and repair, beside torch's and DeepSpeed's converters and cp. Each is synced.

    python benchmarks/convert_speed.py [--gigabytes 4] [--repeats 3] [--folder DIR]
    python benchmarks/convert_speed.py --huge 40

Two CPU ranks write an FSDP2 folder and a ZeRO-3 folder with that many gigabytes of float32 weights. --huge instead
converts one tensor of that size, from a source that is a hole in its file, and checks the values at both its ends.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WIDTH = 4099
MIB = 2**20
DOCTOR = [sys.executable, "-m", "checkpoint_doctor"]
ENVIRONMENT = {**os.environ, "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
# A private mapping that is larger than the machine's memory is refused.
CHECK_ENDS = """
import mmap, sys, torch
torch.serialization.set_default_mmap_options(mmap.MAP_SHARED)
weight = torch.load(sys.argv[1], mmap=True, weights_only=True)["weight"]
assert (weight[0], weight[-1]) == (1, 2)
"""


def write_shards(folder: Path, gigabytes: float) -> None:
    """On each rank. Plain SGD keeps no state, so that every converter writes as much as cp copies."""
    import deepspeed
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    # DeepSpeed would compile an optional operator for collectives. Gloo does them instead.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    count = round(gigabytes * 1e9 / (4 * WIDTH**2))
    mesh = init_device_mesh("cpu", (2,))
    model = torch.nn.Sequential(*(fully_shard(torch.nn.Linear(WIDTH, WIDTH), mesh=mesh) for _ in range(count)))
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder / "fsdp2")
    del model
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**6, "sub_group_size": 10**8},
    }
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH).bfloat16() for _ in range(count)))
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)[0]
    engine.save_checkpoint(folder / "zero3")
    torch.distributed.destroy_process_group()


def measured(command: list[object], output: Path | None = None) -> tuple[float, int]:
    """Seconds until the output is on the disk, and the process's peak resident bytes."""
    os.sync()
    start = time.perf_counter()
    child = subprocess.Popen(list(map(str, command)), env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    if output:
        for file in [output] if output.is_file() else filter(Path.is_file, output.rglob("*")):
            with open(file, "rb") as written:
                os.fsync(written.fileno())
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def compare(title: str, commands: dict[str, tuple[list[object], Path]], repeats: int) -> None:
    """The first is cp. They take turns, so that a slow spell of the machine falls on all of them."""
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in commands}
    for _ in range(repeats):
        for name, (command, output) in commands.items():
            runs[name].append(measured(command, output))
            remove(output)
    print(f"\n{title} (load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores)")
    of_cp = statistics.median(seconds for seconds, _ in runs["cp"])
    for name, results in runs.items():
        times = [seconds for seconds, _ in results]
        middle, peak = statistics.median(times), max(nbytes for _, nbytes in results)
        spread = f"{min(times):.1f} to {max(times):.1f}"
        print(f"  {name:<28}{middle:6.1f} s ({spread}){middle / of_cp:6.2f} x cp{peak / MIB:8,.0f} MiB", flush=True)


def beside_the_converters(folder: Path, gigabytes: float, repeats: int) -> None:
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous]
    measured([*launch, __file__, "--write", "--folder", folder, "--gigabytes", gigabytes])
    pt, flat, copy, merged = (folder / name for name in ("out.pt", "out.safetensors", "copy", "merged.pt"))
    theirs = {
        "fsdp2": ("dcp_to_torch_save", ["-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch"], [], pt),
        "zero3": ("zero_to_fp32.py", [folder / "zero3" / "zero_to_fp32.py"], ["--max_shard_size", "1000GB"], copy),
    }
    for name, (label, program, options, output) in theirs.items():
        source = folder / name
        peer = [sys.executable, *program, source, output, *options]
        commands = {
            "cp": (["cp", "-r", "--reflink=never", source, copy], copy),
            "convert to .pt": ([*DOCTOR, "convert", source, pt], pt),
            "convert to .safetensors": ([*DOCTOR, "convert", source, flat], flat),
            "convert --dtype bfloat16": ([*DOCTOR, "convert", source, pt, "--dtype", "bfloat16"], pt),
            label: (peer, output),
        }
        size = sum(file.stat().st_size for file in source.rglob("*"))
        compare(f"{name}, {size / 1e9:.1f} GB", commands, repeats)
        measured(peer)
        measured([*DOCTOR, "convert", source, merged])
        reference = output / "pytorch_model.bin" if output.is_dir() else output
        seconds, peak = measured([*DOCTOR, "diff", merged, reference, "--fail-on", "warning"])
        print(f"  diff finds ours and theirs identical, in {seconds:.1f} s and {peak / MIB:,.0f} MiB")
        remove(output)
        remove(source)
        if name == "fsdp2":
            commands = {
                "cp": (["cp", "--reflink=never", merged, copy], copy),
                "repair": ([*DOCTOR, "repair", merged, pt], pt),
            }
            compare("the merged file", commands, repeats)
        remove(merged)


def write_hole(path: Path, elements: int) -> None:
    """A safetensors file of one tensor, whose first value is 1 and whose last is 2."""
    header = f'{{"weight":{{"dtype":"F32","shape":[{elements}],"data_offsets":[0,{4 * elements}]}}}}'.encode()
    with open(path, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + b"\0\0\x80\x3f")
        file.seek(4 * (elements - 2), os.SEEK_CUR)
        file.write(b"\0\0\0\x40")


def one_huge_tensor(folder: Path, gigabytes: float) -> None:
    source, output = folder / "hole.safetensors", folder / "out.pt"
    for elements in (2, int(gigabytes * 1e9 / 4)):
        write_hole(source, elements)
        print(f"\none tensor of {4 * elements:,} bytes")
        for name, options in {"convert": [], "convert --dtype bfloat16": ["--dtype", "bfloat16"]}.items():
            runs = {name: measured([*DOCTOR, "convert", source, output, *options])}
            runs["  diff with the source"] = measured([*DOCTOR, "diff", source, output])
            measured([sys.executable, "-c", CHECK_ENDS, output])
            remove(output)
            for label, (seconds, peak) in runs.items():
                print(f"  {label:<28}{seconds:6.1f} s{peak / MIB:8,.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4.0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="Where to write. It needs four times the size, or --huge's.")
    parser.add_argument("--huge", type=float, metavar="GIGABYTES")
    parser.add_argument("--write", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.write:
        write_shards(args.folder, args.gigabytes)
        return
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        if args.huge:
            one_huge_tensor(Path(scratch), args.huge)
        else:
            beside_the_converters(Path(scratch), args.gigabytes, args.repeats)


if __name__ == "__main__":
    main()
