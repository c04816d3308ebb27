"""The checks of a file, on indexes that are built here. No file exists, so a check that read one would fail."""

import pytest

from checkpoint_doctor.analysis.checkpoint.contents import Evidence
from checkpoint_doctor.analysis.checkpoint.findings import find_problems
from checkpoint_doctor.checkpoints.formats.scalars import RecordedProgress
from checkpoint_doctor.checkpoints.formats.sections.roles import find_sections
from checkpoint_doctor.checkpoints.index import DenseTensor, Index, Source, Storage, contiguous_stride

NOWHERE = Source("no such file", 0)
SHAPES = [(8, 4), (8,), (6, 8), (6,), (3, 6), (3,)]


def tensor(shape, device="cpu"):
    made = DenseTensor("float32", shape, None, contiguous_stride(shape))
    made.storage = Storage(NOWHERE, "0", made.nbytes, device, offset=0)
    return made


def weights(shapes=SHAPES, prefix=""):
    return {f"{prefix}{at // 2}.{'bias' if at % 2 else 'weight'}": tensor(shape) for at, shape in enumerate(shapes)}


def adam(shapes=SHAPES, steps=None, **more_state):
    steps = steps or [5] * len(shapes)
    state = {
        at: {"step": step, "exp_avg": tensor(shape), "exp_avg_sq": tensor(shape), **more_state}
        for at, (shape, step) in enumerate(zip(shapes, steps, strict=True))
    }
    return {"state": state, "param_groups": [{"params": list(state), "lr": 0.1}]}


def problems(root, kind="torch-zip", **evidence):
    index = Index(NOWHERE.path, kind, root, [NOWHERE])
    index.sections = find_sections(index)
    return find_problems(Evidence(index, **evidence))


def severities(root, **options):
    return {item.code: item.severity for item in problems(root, **options)}


@pytest.mark.parametrize(
    ("steps", "scheduler_steps", "severity"),
    [
        ([6, 6, 6, 5, 5, 5], None, "warning"),
        ([6, 6, 5, 5, 5, 5], 5, "warning"),
        ([6, 6, 5, 5, 5, 5], None, "info"),
        ([6, 6, 5, 5, 5, 5], 6, None),
        ([6, 6, 6, 6, 2, 2], None, None),
        ([5, 5, 6, 6, 6, 6], None, None),
        ([6, 6, 5, 5, 6, 6], None, None),
        ([6, 6, 5, 5, 3, 3], None, None),
    ],
)
def test_step_counts(steps, scheduler_steps, severity):
    root = {"model": weights(), "optimizer": adam(steps=steps)}
    if scheduler_steps:
        root["scheduler"] = {"last_epoch": scheduler_steps, "base_lrs": [0.1]}
    assert severities(root).get("inconsistent-state") == severity


def test_a_recorded_step_shows_that_the_step_finished():
    root = {"optimizer": adam(steps=[6, 6, 5, 5, 5, 5])}
    assert problems(root, progress=RecordedProgress(run_step=6)) == []


def test_state_that_no_group_lists():
    optimizer = adam()
    del optimizer["param_groups"][0]["params"][-2:]
    (found,) = problems({"optimizer": optimizer})
    assert found.code == "orphan-state"
    assert found.bytes == 2 * 4 * (18 + 3)


def test_an_optimizers_own_named_state_is_no_orphan():
    optimizer = adam()
    optimizer["state"].update(k=3, shared={"exp_avg": tensor((9,))})
    assert problems({"optimizer": optimizer}) == []


def test_state_of_a_head_that_was_replaced():
    (found,) = problems({"model": weights([*SHAPES[:4], (10, 6), (10,)]), "optimizer": adam()})
    assert found.code == "orphan-state"
    assert "2.weight of shape [10, 6]" in found.message


HEALTHY = {
    "part of the model trains": lambda: {"model": weights(), "optimizer": adam(SHAPES[4:])},
    "part of the model was saved": lambda: {"model": weights(SHAPES[4:]), "optimizer": adam()},
    "a loss has parameters": lambda: {"model": weights(), "optimizer": adam([*SHAPES[2:], (10, 4)])},
    "moments in a smaller space": lambda: {"model": weights(), "optimizer": adam([(2, 4), *SHAPES[1:]], projector=1)},
    "each rank's slices": lambda: {"model": weights(), "optimizer": adam([(1, *shape[1:]) for shape in SHAPES])},
    "two losses": lambda: {"model": weights(), "optimizer_states": [adam(), adam()]},
    "two phases": lambda: {"model": weights(), "warm_up_optimizer": adam(), "optimizer": adam()},
    "optimizers alone": lambda: {"runs": [{"optimizer": adam()}, {"optimizer": adam()}]},
    "a population": lambda: {"agents": [{"model": weights(), "optimizer": adam()} for _ in range(3)]},
    "twin critics": lambda: {
        "model": {**weights(prefix="q1."), **weights(prefix="q2.")},
        "critics": [{"optimizer": adam()}, {"optimizer": adam()}],
    },
    "each rank's own": lambda: {"model": weights(), "ranks": [{"optimizer": adam()}, {"optimizer": adam()}]},
    "the best so far": lambda: {"model": weights(), "optimizer": adam(), "best": {"optimizer": adam()}},
    "a name that only contains old": lambda: {"model": weights(), "optimizer": adam(), "fold": {"optimizer": adam()}},
}


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_layouts(case):
    assert problems(HEALTHY[case]()) == []


STALE = {
    "log.0.optimizer": lambda: {"model": weights(), "log": [{"optimizer": adam()}, {"optimizer": adam()}]},
    "history.0": lambda: {"history": [adam(), adam()]},
    "previous.optimizer": lambda: {"optimizer": adam(), "previous": {"optimizer": adam()}},
    "old_optimizer": lambda: {"model": weights(), "old_optimizer": adam(), "optimizer": adam()},
}


@pytest.mark.parametrize("key", STALE)
def test_stale_copies(key):
    (found,) = problems(STALE[key]())
    assert found.code == "duplicate-state"
    assert found.bytes == 2 * 4 * (32 + 8 + 48 + 6 + 18 + 3)
    assert f"in all: {key}." in found.message


def test_a_copy_that_shares_its_storages_costs_nothing():
    optimizer = adam()
    assert problems({"optimizer": optimizer, "history": [dict(optimizer)]}) == []


@pytest.mark.parametrize(("kind", "severity"), [("torch-zip", "warning"), ("transformers-trainer", "info")])
def test_gpu_tensors_are_a_warning_unless_a_framework_loads_them(kind, severity):
    assert severities({"model": {"weight": tensor((2, 2), "cuda:0")}}, kind=kind)["saved-on-gpu"] == severity
