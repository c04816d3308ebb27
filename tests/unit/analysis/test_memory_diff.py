"""Subtracting ledgers, and comparing set-ups."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import MIB, PEAK, a_load, a_process, a_startup, out_of_memory, steps

from checkpoint_doctor.analysis.config_diff import RunPair, overwritten_settings
from checkpoint_doctor.analysis.memory_diff.subtraction import subtract
from checkpoint_doctor.base.results import Trial
from checkpoint_doctor.commands.compare_resume.causes import shares_against_fresh, with_causes
from checkpoint_doctor.commands.compare_resume.evidence import measure_command
from checkpoint_doctor.recording.memory_events import Entry, Ledger, OptimizerLoad, OptimizerMakeup, TrainingConfig

CATEGORIES = ["parameters", "gradients", "optimizer_state", "retained_checkpoint", "other_tensors", "activations"]
ENTRIES = st.lists(
    st.builds(
        Entry,
        category=st.sampled_from(CATEGORIES),
        bytes=st.integers(1, 4).map(lambda count: count * MIB),
        holder=st.sampled_from([None, "a", "b"]),
        location=st.sampled_from([None, "train.py:1", "train.py:2"]),
        lasts=st.booleans(),
    ),
    max_size=8,
)


def entry(category, mebibytes, holder=None, location=None, **fields):
    return Entry(category=category, bytes=mebibytes * MIB, holder=holder, location=location, **fields)


def measured(entries, *events, peak=None, at_peak=True, unowned=0, device="cpu", **step_fields):
    ledger = Ledger(span="training", step=3, at_peak=at_peak, entries=entries, unowned_bytes=unowned)
    peak = peak or sum(item.bytes for item in entries) + 1
    process = a_process(ledger, *events, *steps(peak=peak, **step_fields), device=device)
    return measure_command(Trial("as-written", "ok"), process)


def summary(resumed, fresh):
    return {(share.code, share.holder): share.bytes / MIB for share in shares_against_fresh(resumed, fresh)}


@given(ENTRIES, ENTRIES, st.integers(0, 40), st.integers(0, 40), st.booleans())
def test_the_causes_always_add_up(mine, theirs, startup, evaluation, at_peak):
    resumed = measured(mine, a_startup(startup * MIB), at_peak=at_peak)
    fresh = measured(theirs, evaluation_peak_bytes=evaluation * MIB)
    gap = resumed.trial.peak_allocated_bytes - fresh.trial.peak_allocated_bytes
    assert sum(cause.bytes for cause in with_causes(resumed, fresh)[0].causes) == gap


@given(ENTRIES)
def test_a_ledger_less_itself_is_empty(entries):
    assert subtract(entries, entries[::-1]) == []


def test_state_that_was_loaded_cancels_state_that_was_made():
    loaded = entry("optimizer_state", 8, "opt", "train.py:5", load=1)
    assert subtract([loaded], [entry("optimizer_state", 8, "optimizer", "train.py:22")]) == []


def test_of_two_models_the_idle_one_is_left_over():
    mine = [entry("parameters", 8, "tuner.model"), entry("other_tensors", 8, "model", "train.py:4")]
    (left,) = subtract(mine, [entry("parameters", 8, "model", "train.py:4")])
    assert (left.holder, left.location) == ("model", "train.py:4")


def test_a_kept_checkpoint_does_not_cancel_gradients_of_its_size():
    left = subtract([entry("retained_checkpoint", 8, "ckpt")], [entry("gradients", 8)])
    assert [item.bytes for item in left] == [8 * MIB, -8 * MIB]


def test_a_workspace_cancels_whichever_line_needed_it_first():
    mine = [entry("other_tensors", 32, None, "train.py:9"), entry("other_tensors", 5, None, "train.py:3")]
    (left,) = subtract(mine, [entry("other_tensors", 32, None, "train.py:20")])
    assert left.location == "train.py:3"


def test_a_trainers_own_lines_cancel_beneath_different_lines_of_the_script():
    def activations(location, **sizes):
        return [
            entry("activations", size, None, location, library=[f"lib/{name}.py:1"]) for name, size in sizes.items()
        ]

    (left,) = subtract(activations("train.py:2", conv=90, loss=9), activations("train.py:4", conv=90, loss=1))
    assert left.library == ["lib/loss.py:1"]


def test_without_a_history_only_bytes_of_no_tensor_are_unexplained():
    fresh = measured([entry("parameters", 10)], peak=PEAK, at_peak=False)
    kept = [entry("parameters", 10), entry("other_tensors", 7, "cache")]
    resumed = measured(kept, peak=PEAK + 12 * MIB, at_peak=False, unowned=3 * MIB)
    assert summary(resumed, fresh) == {
        ("extra-tensors", "cache"): 7,
        ("unexplained", None): 3,
        ("extra-tensors", None): 2,
    }


def test_what_cudas_history_lacks_is_the_allocators_rounding():
    fresh, resumed = (measured([entry("parameters", 90)], peak=size * MIB, device="cuda:0") for size in (91, 95))
    assert summary(resumed, fresh) == {("allocator-layout", None): 4}


def test_a_peak_after_the_ledgers_steps_is_named_by_its_step():
    ledger = Ledger(span="training", step=3, at_peak=True, entries=[entry("parameters", 100)])
    late = a_process(ledger, *steps(6, lambda step: {"peak": PEAK + 9 * MIB * (step == 5)}))
    fresh = measured([entry("parameters", 100)], peak=PEAK)
    (share,) = shares_against_fresh(measure_command(Trial("as-written", "ok"), late), fresh)
    assert share.what.startswith("the resumed run peaks at step 5")


def test_an_evaluation_of_the_fresh_run_does_not_hide_what_the_resume_keeps():
    fresh = measured([entry("parameters", 10)], evaluation_peak_bytes=30 * MIB + 1)
    resumed = measured([entry("parameters", 10), entry("other_tensors", 7, "cache")])
    assert summary(resumed, fresh) == {("extra-tensors", "cache"): 7, ("evaluation-peak", None): -20}


def test_a_run_that_ran_out_of_memory_shows_what_it_held():
    held = [entry("parameters", 10), entry("retained_checkpoint", 90, "ckpt", load=1)]
    process = a_process(a_load(), Ledger(span="training", step=0, at_peak=True, entries=held), out_of_memory(1))
    fresh = measured([entry("parameters", 10), entry("activations", 50)], peak=60 * MIB)
    (share,) = shares_against_fresh(measure_command(Trial("as-written", "oom"), process), fresh)
    assert (share.code, share.bytes, share.location) == ("checkpoint-retained", 90 * MIB, "train.py:5")


def with_optimizer(used, *events, varying=()):
    optimizer = OptimizerMakeup(identity=1, kind="Adam", elements=1, has_stepped=True, groups=[used], varying=varying)
    return a_process(TrainingConfig(step=3, model=None, optimizers=[optimizer]), *events)


@pytest.mark.parametrize(
    ("wanted", "saved", "used", "verdict"),
    [
        ({"fused": True}, {"fused": None}, {"fused": None}, "sure"),
        ({"fused": True}, {"fused": None}, {"fused": True}, None),
        ({"fused": False}, {"fused": None}, {"fused": None}, None),
        ({"lr": 0.1}, {"lr": 0.5}, {"lr": 0.5}, "sure"),
        ({"lr": 0.5}, {"lr": 0.1}, {"lr": 0.1}, "doubtful"),
        ({"lr": 0, "initial_lr": 1}, {"lr": 0.5, "initial_lr": 1}, {"lr": 0.5, "initial_lr": 1}, None),
        ({"lr": 2, "initial_lr": 2}, {"lr": 0.5, "initial_lr": 1}, {"lr": 0.5, "initial_lr": 1}, "sure"),
    ],
)
def test_which_replaced_settings_count(wanted, saved, used, verdict):
    resumed = with_optimizer(used, OptimizerLoad(identity=1, location="train.py:7", before=[wanted], after=[saved]))
    found = [
        "doubtful" if item.is_doubtful else "sure"
        for item in overwritten_settings(RunPair(resumed, with_optimizer(wanted)))
    ]
    assert found == ([verdict] if verdict else [])


def test_a_setting_that_the_fresh_run_varies_is_on_a_schedule():
    load = OptimizerLoad(identity=1, location="train.py:7", before=[{"momentum": 0.8}], after=[{"momentum": 0.9}])
    pair = RunPair(with_optimizer({"momentum": 0.9}, load), with_optimizer({"momentum": 0.81}, varying=["momentum"]))
    assert list(overwritten_settings(pair)) == []
