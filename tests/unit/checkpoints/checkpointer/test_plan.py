"""Ranks that run at their own pace still save, and stop, at one step."""

from types import SimpleNamespace

import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoint_doctor.checkpoints.checkpointer.plan import SharedPlan

RANKS = 3
turns = st.lists(st.tuples(st.integers(0, RANKS - 1), st.sampled_from(["", "", "", "clock", "signal"])), max_size=40)


@settings(max_examples=200)
@given(turns)
def test_in_any_order_of_steps(turns):
    store = dist.HashStore()
    plans = [SharedPlan(SimpleNamespace(together=True, own_store=lambda: store)) for _ in range(RANKS)]
    saves, steps, signals = [[] for _ in plans], [0] * RANKS, [0] * RANKS
    # Afterwards each rank gets enough turns to catch up with any other, and to pass it.
    for rank, event in turns + [(rank, "") for _ in range(len(turns) + 3) for rank in range(RANKS)]:
        waits_in_a_save = len(saves[rank]) > min(map(len, saves))
        if waits_in_a_save or (saves[rank] and saves[rank][-1][1]):
            continue
        signals[rank] = signals[rank] or (15 if event == "signal" else 0)
        steps[rank] += 1
        saves_now, stop_signal = plans[rank].after_step(event == "clock" and rank == 0, signals[rank])
        if saves_now:
            saves[rank].append((steps[rank], stop_signal))
    assert saves == [saves[0]] * RANKS
    assert any(signals) == any(stop_signal for _, stop_signal in saves[0])
