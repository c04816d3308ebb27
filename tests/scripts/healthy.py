"""Training loops with nothing wrong, each of which could be mistaken for one that has."""

import sys
from collections import deque

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

kind, device = sys.argv[1:3]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.Dropout(0.1), nn.GELU(), nn.Linear(256, 64)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
STEPS = 48


def batch(rows=32):
    return torch.randn(rows, 64, device=device)


def update(loss, which=optimizer):
    loss.backward()
    which.step()
    which.zero_grad()
    print(loss.item().hex())


def accumulation():
    for _ in range(STEPS):
        for _ in range(3):
            (model(batch()).square().mean() / 4).backward()
        update(model(batch()).square().mean() / 4)


def validation():
    for step in range(STEPS):
        update(model(batch()).square().mean())
        if step % 10 == 0:
            with torch.no_grad():
                outputs = [model.eval()(batch(2048)) for _ in range(3)]
            print(torch.cat(outputs).mean().item())
            model.train()


def varying_lengths():
    for _ in range(STEPS):
        inputs = torch.randn(8, int(torch.randint(4, 200, ())), 64, device=device)
        update(model(inputs).square().mean())


def sorted_lengths():
    for step in range(STEPS):
        inputs = torch.randn(4 + step, 16, 64, device=device)
        loss = sum(model(inputs).unbind()).square().mean()
        update(loss)


def two_optimizers():
    critic = nn.Linear(64, 1).to(device)
    critic_optimizer = torch.optim.RMSprop(critic.parameters())
    for _ in range(STEPS):
        fake = model(batch())
        update(critic(fake.detach()).mean() - critic(batch()).mean(), critic_optimizer)
        update(-critic(fake).mean())


def activation_checkpointing():
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    for _ in range(STEPS):
        update(checkpoint(model, batch(), use_reentrant=False).square().mean())
    print(len(calls))


def compiled():
    graphs = []
    fast = torch.compile(model, backend=lambda graph, _: graphs.append(1) or graph.forward, fullgraph=True)
    for _ in range(STEPS):
        update(fast(batch()).square().mean())
    print(len(graphs))


def compiled_step():
    @torch.compile(backend="aot_eager")
    def step(inputs):
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for _ in range(STEPS):
        print(step(batch()).item().hex())


def frozen_backbone():
    backbone = nn.Linear(64, 64).to(device).requires_grad_(False).eval()
    for _ in range(STEPS):
        with torch.no_grad():
            features = backbone(batch())
        update(model(features).square().mean())


def logs_and_buffers():
    losses, recent, epoch_outputs = [], deque(maxlen=100), []
    for step in range(STEPS):
        output = model(batch())
        loss = output.square().mean()
        update(loss)
        losses.append(loss.detach())
        recent.append(output.detach())
        epoch_outputs.append(output.detach() * 2)
        if step % 12 == 11:
            epoch_outputs.clear()


class Files(Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, _):
        return torch.load("data.pt")["images"][:32]


def data_from_torch_load():
    torch.save({"images": torch.randn(4096, 64)}, "data.pt")
    whole = torch.load("data.pt")
    for inputs in DataLoader(Files(), batch_size=None, num_workers=2):
        update((model(inputs.to(device)) - whole["images"][0].to(device)).square().mean())


def closure_and_gradient_penalty():
    lbfgs = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=2, history_size=5)

    def closure():
        lbfgs.zero_grad()
        inputs = batch().requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).prod(1).sum(), inputs, create_graph=True)
        loss = slope.square().mean() + model(inputs).square().mean()
        loss.backward()
        return loss

    for _ in range(STEPS):
        print(lbfgs.step(closure).item().hex())


if __name__ == "__main__":
    globals()[kind]()
    if device == "cuda" and "compiled" not in kind:
        print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
