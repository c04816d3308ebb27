"""Reading a loss."""

import pytest
import torch

from checkpoint_doctor.probe.recorder.losses import PendingLoss


def test_the_value_is_read_after_the_backward_pass(device):
    weight = torch.full((3,), 0.5, device=device, dtype=torch.bfloat16, requires_grad=True)
    loss = weight.sum()
    pending = PendingLoss(loss)
    loss.backward()
    assert pending.read() == 1.5


@pytest.mark.cuda
def test_work_that_was_queued_later_is_not_waited_for():
    pending = PendingLoss(torch.full((), 2.0, device="cuda"))
    torch.cuda._sleep(4 * 10**9)
    assert pending.read() == 2
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
