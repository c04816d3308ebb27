"""Checks of saving and resuming that need real ranks. Each scenario asserts on every rank."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

sys.path.insert(0, str(Path(__file__).parent.parent))
from support import Position, assert_same, plain_save, train

from checkpoint_doctor import CheckpointError, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.live.torch_internals import local_part
from checkpoint_doctor.checkpoints.tensors import pieces, transfer

scenario, device, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
dist.init_process_group("nccl" if device == "cuda" and os.environ["WORLD_SIZE"] == "1" else "gloo")
rank = dist.get_rank()
transfer.CHUNK_BYTES = 128


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 15), nn.Dropout(0.3), nn.Linear(15, 1)).to(device)


def replicated(seed):
    model = nn.parallel.DistributedDataParallel(layers(seed))
    torch.manual_seed(seed + rank)
    return model, torch.optim.AdamW(model.parameters())


def sharded(seed):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    # init_device_mesh would make an NCCL group, which cannot put two ranks on one GPU.
    model, mesh = layers(seed), DeviceMesh.from_group(dist.group.WORLD, device)
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    torch.manual_seed(seed + rank)
    return model, torch.optim.AdamW(model.parameters())


def whole(model, optimizer):
    def full(value):
        if not hasattr(value, "to_local"):
            return value.detach().cpu()
        # Not full_tensor(), which crashes over gloo on a GPU.
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, value.to_local().detach().cpu())
        return torch.cat(parts)

    return [
        {"weight": full(param), **{key: full(value) for key, value in optimizer.state[param].items()}}
        for param in model.parameters()
    ]


def ddp():
    path, first, second = folder / "last.pt", replicated(0), replicated(10)
    train(*first)
    save_checkpoint(path, *first, others={"position": Position(rank)})
    expected = train(*first)
    position = Position(None)
    safe_resume(path, *second, others={"position": position}, placement="late")
    with torch.no_grad():
        second[0].module.eval()(torch.ones(1, 6, device=device))
    second[0].train()
    if rank == 0:
        plain_save(path, *second)
    dist.barrier()
    assert train(*second) == expected
    assert position.at == rank
    assert_same(first, second)

    before = [param.clone() for param in second[0].parameters()]
    with pytest.raises(CheckpointError, match="no such file" if rank == 1 else "Rank 1 failed: .*no such file"):
        safe_resume(folder / "missing.pt" if rank == 1 else path, *second)
    assert_same(before, list(second[0].parameters()))
    with pytest.raises(CheckpointError, match="could not be saved"):
        save_checkpoint(path / "under a file.pt", *second)
    if rank == 0:
        save_checkpoint(folder / "alone.pt", *second, extras={"step": 4}, collective=False)
        assert safe_resume(folder / "alone.pt").extras == {"step": 4}


def fsdp_save():
    first, second = sharded(0), sharded(10)
    for step in (1, 2):
        train(*first)
        save_checkpoint(folder / "sharded", *first, extras={"step": step, "by_number": {1: {}}})
    reference = whole(*first)
    if rank == 0:
        torch.save(reference, folder / "reference.pt")
    assert local_part(first[0][0].weight).shape == first[0][0].weight.to_local().shape
    expected = train(*first)
    chunks, unpack = [], pieces.unpack
    pieces.unpack = lambda chunk: chunks.append(chunk) or unpack(chunk)
    resumed = safe_resume(folder / "sharded", *second, placement="late")
    assert resumed.extras == {"step": 2, "by_number": {1: {}}}
    assert resumed.placement == "late"
    assert resumed.notes == []
    assert train(*second) == expected
    assert_same(whole(*first), whole(*second))
    pieces.unpack = unpack
    read = {chunk.storage.source.path for chunk in chunks if chunk.shape and chunk.storage.encoding == "archive"}
    assert {os.path.basename(name) for name in read} == {f"__{rank}_0.distcp"}


def fsdp_load():
    again = sharded(10)
    safe_resume(folder / "sharded", *again)
    assert_same(torch.load(folder / "reference.pt", weights_only=True), whole(*again))
    train(*again)


def torchs_own_files():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    first = sharded(0)
    train(*first)
    model_state, optimizer_state = get_state_dict(*first)
    dcp.save({"app": {"model": model_state, "optim": optimizer_state}, "step": 2}, checkpoint_id=folder / "dcp")
    plain_save(folder / f"rank{rank}.pt", *first)
    for path in (folder / "dcp", folder / f"rank{rank}.pt"):
        again = sharded(10)
        safe_resume(path, *again)
        assert_same(whole(*first), whole(*again))


for name in scenario.split(","):
    globals()[name]()
dist.barrier()
dist.destroy_process_group()
print(f"rank {rank} done")
