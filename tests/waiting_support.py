"""What the tests of enable_safe_resume share."""

import pytest
import torch

from checkpoint_doctor.fixes.cure import journal, tensor

ON_CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def _prepare(mode, monkeypatch):
    monkeypatch.setattr(journal, "MIN_FILE_BYTES", 1024)
    if mode == "cpu, waiting":
        # In use nothing waits for the CPU. This runs the same code where there is no GPU.
        monkeypatch.setattr(tensor, "DEVICE_TYPES", ("cpu",))
    return "cuda" if mode == "cuda" else "cpu"


@pytest.fixture(params=["cpu", "cpu, waiting", ON_CUDA])
def target(request, monkeypatch):
    """A device to load to."""
    return _prepare(request.param, monkeypatch)


@pytest.fixture(params=["cpu, waiting", ON_CUDA])
def waiting_target(request, monkeypatch):
    """A device for which tensors wait."""
    return _prepare(request.param, monkeypatch)


def weights(device="cpu", seed=0):
    values = torch.randn(2, 96, 64, generator=torch.Generator().manual_seed(seed)).to(device)
    return {"weight": values[0].clone(), "other": values[1].clone()}
