"""diff, from two recordings."""

import pytest
from recordings import MIB, PEAK, a_process, a_recording, a_split, steps
from support import codes

from checkpoint_doctor.commands.diff.recordings import diagnose_pair
from checkpoint_doctor.recording.events import Fingerprint
from checkpoint_doctor.recording.memory_events import Entry, Ledger


def run_from(done, count, **changed):
    """A run that begins after `done` steps of the same training. `changed` applies from that training's step 5."""

    def fields(step):
        at = done + step
        prints = {"inputs": at, "gradients": at, "weights": at, "weights_before": done if step == 1 else None}
        return {"fingerprint": Fingerprint(**prints | (changed if at >= 5 else {})), "loss": float("nan")}

    return a_recording(a_process(*steps(count, fields)))


def test_a_resumed_run_is_lined_up_by_its_weights():
    result = diagnose_pair(run_from(0, 8), run_from(3, 5))
    assert result.step_offset == 3
    assert result.steps_compared == 5
    assert result.first_divergent_step is None


@pytest.mark.parametrize("part", ["inputs", "gradients", "weights"])
def test_the_first_difference_is_named(part):
    result = diagnose_pair(run_from(3, 5, **{part: -1}), run_from(0, 8))
    assert result.first_divergent_step == 5
    assert result.diverged_first == part


def test_a_gap_is_split_by_category():
    a, b = (
        a_recording(a_process(*steps(peak=PEAK + extra), a_split(splits={"backward": {"other_tensors": PEAK + extra}})))
        for extra in (0, 20 * MIB)
    )
    assert diagnose_pair(a, b).verdict == "B allocates 20.0 MiB (+20%) more than A: other tensors +20.0 MiB."


def test_a_batch_that_ddp_multiplied():
    one, two = (a_recording(a_process(*steps(), world_size=size)) for size in (1, 2))
    assert codes(diagnose_pair(one, two)) == {"per-rank-batch"}


DDP_LINE = "torch/nn/parallel/distributed.py:1775"
LIGHTNING_LINE = "lightning/pytorch/strategies/strategy.py:641"


def unheld(mebibytes, line):
    return Entry(category="other_tensors", bytes=mebibytes * MIB, location="train.py:40", library=[line])


def run_with(*entries, ranks=1, unowned=0):
    """It trains 10 MiB of parameters."""
    entries = [Entry(category="activations", bytes=PEAK), *entries]
    ledger = Ledger(span="training", step=3, at_peak=not unowned, entries=entries, unowned_bytes=unowned)
    peak = sum(entry.bytes for entry in entries) + unowned
    settings = {"parallel": "DistributedDataParallel" if ranks > 1 else "none"}
    return a_recording(a_process(ledger, *steps(peak=peak), world_size=ranks, settings=settings))


@pytest.mark.parametrize(
    "ddp",
    [
        run_with(unheld(10, DDP_LINE), ranks=2),
        run_with(unheld(10, LIGHTNING_LINE), ranks=2),
        run_with(ranks=2, unowned=10 * MIB),
    ],
    ids=["plain", "framework", "no history"],
)
def test_ddps_buckets_are_no_leak(ddp):
    for result, sign in (diagnose_pair(run_with(), ddp), 1), (diagnose_pair(ddp, run_with()), -1):
        assert [(cause.code, cause.bytes) for cause in result.causes] == [("ddp-buckets", sign * 10 * MIB)]
        assert [item.code for item in result.findings] == ["per-rank-batch", "ddp-buckets"]
        assert result.verdict.startswith("The global batch was multiplied by 2")


def test_a_leak_beside_ddps_buckets_is_still_found():
    ddp = run_with(unheld(10, DDP_LINE), unheld(10, "some_library/cache.py:7"), ranks=2)
    causes = diagnose_pair(run_with(), ddp).causes
    assert {cause.code: cause.bytes for cause in causes} == {"ddp-buckets": 10 * MIB, "extra-tensors": 10 * MIB}
