"""A resumed run equals the uninterrupted one, bit for bit."""

import inspect
import itertools

import pytest
import torch
from support import SCRIPTS, assert_same, net, plain_save, python, train, trained, untrained
from torch import nn
from torch.optim import lr_scheduler

from checkpoint_doctor import safe_resume, save_checkpoint

pytestmark = pytest.mark.usefixtures("small_chunks")
OPTIMIZERS = [cls for cls in vars(torch.optim).values() if isinstance(cls, type) and cls is not torch.optim.Optimizer]
SETTINGS = {
    "SGD": {"momentum": 0.9},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adam": {"amsgrad": True},
    "LBFGS": {"max_iter": 3},
}
VARIANTS = [
    pytest.param(cls, flag, id=f"{cls.__name__}-{flag}")
    for cls, flag in itertools.product(OPTIMIZERS, [None, "foreach", "fused", "capturable"])
    if flag is None or flag in inspect.signature(cls).parameters
]


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4, sparse=True)

    def forward(self, batch):
        return self.table(batch.argsort()[0])


def continues_exactly(path, build, placement="auto", shape=(5, 6)):
    torch.manual_seed(0)
    model, optimizer = build()
    train(model, optimizer, 3, shape)
    save_checkpoint(path, model, optimizer)
    expected = train(model, optimizer, 3, shape)
    torch.manual_seed(1)
    model_again, optimizer_again = build()
    resumed = safe_resume(path, model_again, optimizer_again, placement=placement)
    assert train(model_again, optimizer_again, 3, shape) == expected
    assert_same(model, model_again)
    assert_same(optimizer, optimizer_again)
    return resumed


@pytest.mark.parametrize("placement", ["now", "late"])
@pytest.mark.parametrize(("cls", "flag"), VARIANTS)
def test_every_optimizer(path, device, cls, flag, placement):
    if flag == "capturable" and device == "cpu":
        pytest.skip("capturable needs a CUDA GPU")

    def build():
        model = (Lookup() if cls is torch.optim.SparseAdam else net(seed=torch.initial_seed())).to(device)
        params = [param for param in model.parameters() if cls.__name__ != "Muon" or param.dim() == 2]
        return model, cls(params, lr=0.01, **SETTINGS.get(cls.__name__, {}), **({flag: True} if flag else {}))

    try:
        train(*build(), steps=1)
    except RuntimeError as error:
        pytest.skip(f"torch itself cannot run this here: {str(error)[:60]}")
    assert continues_exactly(path, build, placement).placement == placement


@pytest.mark.parametrize("placement", ["now", "late"])
@pytest.mark.parametrize("cls", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.ASGD])
def test_bfloat16_keeps_float32_counters(path, device, cls, placement):
    def build():
        model = net(device, seed=torch.initial_seed()).bfloat16()
        return model, cls(model.parameters())

    assert continues_exactly(path, build, placement).casts == []


def test_groups_frozen_and_tied_parameters(path, device):
    def build():
        model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4))).to(device)
        model[3].weight = model[1].weight
        model[0].requires_grad_(False)
        biases, weights = ([p for p in model.parameters() if p.dim() == dims] for dims in (1, 2))
        return model, torch.optim.AdamW(
            [{"params": biases, "weight_decay": 0}, {"params": weights, "lr": 0.1}, {"params": []}]
        )

    continues_exactly(path, build)


def test_sparse_momentum(path):
    def build():
        model = Lookup()
        return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    continues_exactly(path, build, "late")


def test_tensor_learning_rate(path, device):
    def build():
        model = net(device)
        return model, torch.optim.Adam(model.parameters(), lr=torch.tensor(0.01, device=device), fused=True)

    continues_exactly(path, build)


@pytest.mark.parametrize("placement", ["now", "late"])
def test_fused_adam_with_channels_last_and_contiguous_saved_state(path, device, placement):
    def build():
        model = nn.Conv2d(3, 4, 3).to(device, memory_format=torch.channels_last)
        return model, torch.optim.Adam(model.parameters(), lr=0.1, fused=True)

    def step(model, optimizer):
        for param in model.parameters():
            param.grad = param.detach().sin()
        optimizer.step()

    model, optimizer = build()
    step(model, optimizer)
    saved = optimizer.state_dict()
    saved["state"] = {
        number: {key: value.contiguous() for key, value in entry.items()} for number, entry in saved["state"].items()
    }
    torch.save(
        {"model": {key: value.contiguous() for key, value in model.state_dict().items()}, "optimizer": saved}, path
    )
    again = build()
    safe_resume(path, *again, placement=placement)
    step(model, optimizer)
    step(*again)
    assert_same(model, again[0])
    assert again[0].weight.is_contiguous(memory_format=torch.channels_last)


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2),
    "multi-step": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 4]),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 7),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1)),
    "one-cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)], [4]
    ),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=3),
}


@pytest.mark.parametrize("own_file", [True, False])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_schedulers(path, kind, own_file):
    def advance(model, optimizer, scheduler):
        rates = []
        for _ in range(3):
            train(model, optimizer, 1)
            scheduler.step(*[1.0] * (kind == "plateau"))
            rates.append(optimizer.param_groups[0]["lr"])
        return rates

    first, second = untrained(), untrained()
    schedulers = SCHEDULERS[kind](first[1]), SCHEDULERS[kind](second[1])
    advance(*first, schedulers[0])
    if own_file:
        save_checkpoint(path, *first, scheduler=schedulers[0])
    else:
        plain_save(path, *first, anything=schedulers[0].state_dict())
    safe_resume(path, *second, scheduler=schedulers[1])
    assert advance(*second, schedulers[1]) == advance(*first, schedulers[0])


def test_several_optimizers(path):
    def build(seed):
        model = net(seed=seed)
        return model, [
            torch.optim.Adam(model[0].parameters()),
            torch.optim.SGD(model[4].parameters(), lr=0.1, momentum=0.9),
        ]

    model, optimizers = build(0)
    for optimizer in optimizers:
        train(model, optimizer)
    save_checkpoint(path, model, optimizers)
    _, restored = again = build(1)
    assert safe_resume(path, *again).restored == {
        "model": "model",
        "optimizer": "optimizer",
        "optimizer_1": "optimizer_1",
    }
    assert_same(optimizers, restored)


def test_in_separate_calls_with_a_move_and_a_wrapper_between(path, device):
    model, optimizer = trained(device)
    save_checkpoint(path, model, optimizer)
    expected = train(model, optimizer)
    again = net(seed=1)
    first = safe_resume(path, again)
    assert first.skipped == ["optimizer"]
    assert first.rng_restored is False
    again = nn.Sequential(again.to(device))
    optimizer_again = torch.optim.AdamW(again.parameters())
    assert safe_resume(path, optimizer=optimizer_again).rng_restored
    assert train(again, optimizer_again) == expected


def test_a_whole_training_loop_in_a_new_process(tmp_path, device):
    pytest.importorskip("torchdata")
    runs = "straight", "resumed"
    for run in runs:
        python(SCRIPTS / "whole_loop.py", device, tmp_path, run)
    for mode in ("eager", "compiled"):
        straight, resumed = (torch.load(tmp_path / mode / f"{run}.pt", weights_only=True) for run in runs)
        assert len(resumed["losses"]) == 5
        assert_same(straight, resumed, mode)
