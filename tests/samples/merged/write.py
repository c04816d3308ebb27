"""Has torch and DeepSpeed write small sharded checkpoints on CPU ranks, and merge them with their own converters.

    torchrun --standalone --nproc-per-node=2 write.py
    torchrun --standalone --nproc-per-node=3 write.py

Each run leaves ranks-N.tar.xz beside this file: a folder for each checkpoint, and NAME.pt for what it merged into.
No size divides by both 2 and 3, and one tensor is smaller than the number of ranks.
"""

import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from deepspeed.utils import safe_get_full_fp32_param
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor


class Net(nn.Module):
    """With a tie, a frozen layer, and buffers of two kinds."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.frozen = nn.Linear(5, 7), nn.Linear(7, 7).requires_grad_(False)
        self.norm, self.tied, self.last = nn.BatchNorm1d(7), nn.Linear(5, 7), nn.Linear(7, 1)
        self.tied.weight = self.first.weight

    def forward(self, batch):
        return self.last(self.norm(self.frozen(self.first(batch) + self.tied(batch).tanh())))


def adam(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [parameter for parameter in trained if parameter.dim() == dims]} for dims in (2, 1)]
    return torch.optim.AdamW(groups, lr=0.01)


def write_zero(folder, stage, bf16, **more):
    model = Net().bfloat16() if bf16 else Net()
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "sub_group_size": 10}
    config = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": bf16}, "zero_optimization": zero, **more}
    engine = deepspeed.initialize(model=model, optimizer=adam(model), config=config)[0]
    for _ in range(2):
        engine.backward(engine(torch.randn(4, 5, dtype=torch.bfloat16 if bf16 else torch.float32)).float().mean())
        engine.step()
    engine.save_checkpoint(folder)
    if "data_types" in more:
        # zero_to_fp32 refuses the files of this optimizer, so the live engine gives its master weights.
        masters = {
            name: safe_get_full_fp32_param(weight) for name, weight in model.named_parameters() if weight.requires_grad
        }
    if dist.get_rank() == 0 and "data_types" in more:
        torch.save(masters, f"{folder}.pt")
    elif dist.get_rank() == 0:
        convert_zero_checkpoint_to_fp32_state_dict(folder, f"{folder}-merged", max_shard_size=None)
        os.rename(f"{folder}-merged/pytorch_model.bin", f"{folder}.pt")
        os.rmdir(f"{folder}-merged")
    if dist.get_rank() == 0:
        # DeepSpeed copies its converter into each checkpoint.
        os.unlink(folder / "zero_to_fp32.py")


def write_dcp(folder, flat):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = fully_shard(Net(), mesh=mesh)
    optimizer = adam(model)
    model(torch.randn(4, 5)).mean().backward()
    optimizer.step()
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flat))
    by_dim = [distribute_tensor(torch.randn(2, 5, 7).bfloat16(), mesh, [Shard(dim)]) for dim in range(3)]
    dcp.save({"model": weights, "optimizer": state, "by_dim": by_dim, "step": 1}, checkpoint_id=folder)
    if dist.get_rank() == 0:
        dcp_to_torch_save(folder, f"{folder}.pt")


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


# DeepSpeed would compile an optional operator for collectives. Gloo does them instead.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
target = Path(__file__).resolve().with_name(f"ranks-{dist.get_world_size()}.tar.xz")
shared = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
dist.broadcast_object_list(shared)
# A checkpoint records the path that it was given, so that is relative.
os.chdir(shared[0])
write_dcp(Path("fsdp2"), flat=False)
write_dcp(Path("fsdp2-flat"), flat=True)
write_zero(Path("zero1-fp32"), 1, False)
write_zero(Path("zero1-bf16-optimizer"), 1, True, data_types={"grad_accum_dtype": "fp32"})
for stage in (1, 2, 3):
    write_zero(Path(f"zero{stage}"), stage, True)
dist.barrier()
if dist.get_rank() == 0:
    with tarfile.open(target, "w:xz") as archive:
        for name in sorted(os.listdir()):
            archive.add(name, filter=without_owner)
    shutil.rmtree(shared[0])
dist.destroy_process_group()
