"""A model that is spread over several GPUs is measured on each."""

import types

import torch
from recordings import MIB, diagnosed, steps

from checkpoint_doctor.probe.memory.devices import OtherDevices


def test_each_further_gpu_that_is_in_use_has_its_peak(monkeypatch):
    def take(number):
        sizes = {"all": {"current": 0, "peak": [5 * MIB, 300 * MIB, 0][number]}}
        return {"allocated_bytes": sizes, "reserved_bytes": sizes, "num_ooms": 0}

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    phases = types.SimpleNamespace(stats=types.SimpleNamespace(take=take), device=torch.device("cuda", 0))
    events = []
    OtherDevices(events.append, phases).read()
    result = diagnosed(*steps(), *events, device="cuda:0")
    assert list(result.ranks[0].other_devices) == ["cuda:1"]
    assert "On cuda:1 it peaked at 300.0 MiB." in result.verdict
