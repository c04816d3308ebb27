"""Two ranks that are given checkpoints which may not belong together. Each rank prints the cases that it passed."""

import builtins
import datetime
import errno
import os
import shutil
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._dynamo  # Or each fork would import these.
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.distributed.fsdp
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

sys.path.insert(0, str(Path(__file__).parent.parent))
from support import Position, assert_same, plain_save, train

from checkpoint_doctor import CheckpointError, latest_checkpoint, safe_resume, save_checkpoint


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 2))


def replicated(seed, make=torch.optim.AdamW):
    model = nn.parallel.DistributedDataParallel(layers(seed))
    return model, make(model.parameters(), lr=0.1)


def sharded(seed):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(layers(seed), mesh=init_device_mesh("cpu", (2,)))


def two_steps(folder, save, make=torch.optim.AdamW):
    run = replicated(0, make)
    for step in (1, 2):
        train(*run)
        save(folder / f"step-{step}.pt", *run)
    dist.barrier()
    return run


def save_on_rank_0(path, *run):
    if dist.get_rank() == 0:
        plain_save(path, *run)


def different_checkpoints_are_refused(folder, rank):
    for save, make, reason in (
        (save_checkpoint, torch.optim.SGD, "not the same save"),
        (save_on_rank_0, torch.optim.AdamW, "at step 2 and 4"),
        (save_on_rank_0, torch.optim.SGD, "weights differ"),
    ):
        two_steps(folder, save, make)
        model, optimizer = replicated(1, make)
        with pytest.raises(CheckpointError, match=f"different checkpoints.*{reason}"):
            safe_resume(folder / f"step-{rank + 1}.pt", model, optimizer)
        assert_same(model.module, layers(1))


def copies_on_each_nodes_disk_resume(folder, rank):
    model, _ = two_steps(folder, save_checkpoint)
    again = replicated(1)
    safe_resume(shutil.copy(folder / "step-2.pt", folder / f"copy-{rank}"), *again)
    assert_same(model, again[0])


def one_rank_cannot_read_the_newest(folder, rank):
    model, _ = two_steps(folder, save_checkpoint)
    again, opens = replicated(1), open

    def stale(path, *arguments, **options):
        if rank == 1 and str(path).endswith("step-2.pt"):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return opens(path, *arguments, **options)

    with mock.patch.object(builtins, "open", stale):
        path = latest_checkpoint(folder)
        with pytest.raises(CheckpointError, match=r"step-2\.pt: it cannot be read"):
            safe_resume(path, *again)
    safe_resume(path, *again)
    assert_same(model, again[0])


def with_temperature(model, make, value):
    temperature = nn.Parameter(torch.tensor([value]))
    model.register_forward_hook(lambda _, __, output: output * temperature)
    return make([{"params": list(model.parameters())}, {"params": [temperature]}]), temperature


def zero(groups):
    return ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.1)


def outside_parameter_resumes(path, build, make):
    first, second = build(0), build(1)
    optimizer, temperature = with_temperature(first, make, 2.0)
    torch.manual_seed(dist.get_rank())
    train(first, optimizer)
    save_checkpoint(path, first, optimizer)
    new_optimizer, new_temperature = with_temperature(second, make, 5.0)
    safe_resume(path, second, new_optimizer)
    assert_same(temperature, new_temperature)


def a_parameter_outside_the_model(folder, _):
    for number, make in enumerate((torch.optim.AdamW, torch.optim.SGD, zero)):
        outside_parameter_resumes(folder / str(number), lambda seed: replicated(seed)[0], make)


def zero_is_regrouped(folder, _):
    model, optimizer = replicated(0, lambda params, lr: zero(params))
    train(model, optimizer)
    save_checkpoint(folder / "last.pt", model, optimizer)
    again = replicated(1)[0]
    params = list(again.parameters())
    regrouped = zero([{"params": params[1::2]}, {"params": params[::2]}])
    assert len(safe_resume(folder / "last.pt", again, regrouped, strict=False).restored_parameters) == 4
    for run in ((model, optimizer), (again, regrouped)):
        torch.manual_seed(0)
        train(*run)
    assert_same(model, again)


def fsdp2_with_a_parameter_outside_the_model(folder, _):
    outside_parameter_resumes(folder / "last.pt", sharded, torch.optim.AdamW)


def fsdp2_shards_go_only_to_their_own_rank(folder, rank):
    model, again = sharded(0), sharded(1)
    torch.save(model.state_dict(), folder / f"rank{rank}.pt")
    dist.barrier()
    with pytest.raises(CheckpointError, match="DTensor shards of"):
        safe_resume(folder / "rank0.pt", again)
    for collective in (True, False):
        with pytest.raises(CheckpointError, match="needs those of another"):
            safe_resume(folder / f"rank{1 - rank}.pt", again, collective=collective)
    assert_same(layers(1)[0].weight, again[0].weight.full_tensor())
    torch.save({"at": {"at": model[0].weight}, "mean": model[1].weight}, folder / f"own{rank}.pt")
    for name, objects in (("rank", {"model": layers(1)}), ("own", {"others": {"at": Position(None)}})):
        with pytest.raises(CheckpointError, match="needs whole tensors"):
            safe_resume(folder / f"{name}{rank}.pt", **objects, collective=False)
    assert "only one rank's shard" in safe_resume(folder / f"own{rank}.pt").notes[0]
    safe_resume(folder / f"rank{rank}.pt", again, collective=False)
    assert_same(model[0].weight.full_tensor(), again[0].weight.full_tensor())


def main(rank, root, names):
    dist.init_process_group("gloo", f"file://{root}/store", datetime.timedelta(seconds=60), 2, rank)
    warnings.simplefilter("ignore")
    for name in names:
        (root / name).mkdir(exist_ok=True)
        globals()[name](root / name, rank)
        dist.barrier()
        os.write(1, f"{name}\n".encode())


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]), sys.argv[2:]), 2, start_method="fork")
