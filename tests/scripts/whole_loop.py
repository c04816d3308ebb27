"""Nine steps that use every kind of state, saved after the fourth or resumed from there, eager and then compiled."""

import random
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from packaging.version import Version
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchdata.stateful_dataloader import StatefulDataLoader

from checkpoint_doctor import safe_resume, save_checkpoint

device, root, run = sys.argv[1:]
resumes = run == "resumed"


def train(folder, compiled):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1 if resumes else 0)
    bare = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 1)).to(device)
    model = torch.compile(bare, backend="aot_eager") if compiled else bare
    ema = AveragedModel(bare, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 10))
    scaler = torch.amp.GradScaler(device, init_scale=16.0, growth_interval=3)
    data = torch.arange(4.0 * 64).view(64, 4).sin()
    # Earlier versions of torchdata do not restore a shuffle.
    shuffle = Version(version("torchdata")) >= Version("0.11")
    loader = StatefulDataLoader(data, batch_size=4, shuffle=shuffle, generator=torch.Generator().manual_seed(5))
    objects = {"scheduler": scheduler, "scaler": scaler, "others": {"ema": ema, "loader": loader}}

    done = (
        safe_resume(folder / "last.pt", model, optimizer, placement="late", **objects).extras["step"] if resumes else 0
    )
    losses = []
    for step, batch in zip(range(done + 1, 10), loader, strict=False):
        with torch.autocast(device, torch.float16 if device == "cuda" else torch.bfloat16):
            loss = (model(batch.to(device)).float() - random.random() - np.random.rand()).square().mean()
        # The first step after the resume is one that the scaler skips.
        scaler.scale(loss * (float("inf") if step == 5 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        ema.update_parameters(bare)
        losses.append(loss.item())
        if step == 4 and not resumes:
            save_checkpoint(folder / "last.pt", model, optimizer, extras={"step": step}, **objects)

    states = {"model": bare, "ema": ema, "scaler": scaler}
    result = {name: item.state_dict() for name, item in states.items()}
    rate = float(optimizer.param_groups[0]["lr"])
    torch.save(
        {**result, "state": optimizer.state_dict()["state"], "lr": rate, "losses": losses[-5:]}, folder / f"{run}.pt"
    )


for mode in ("eager", "compiled"):
    train(Path(root, mode), mode == "compiled")
