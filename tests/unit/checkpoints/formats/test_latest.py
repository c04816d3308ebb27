"""latest_checkpoint."""

import os
import pickle
import warnings

import pytest
import torch
from support import flip_byte, net, plain_save, trained

from checkpoint_doctor import latest_checkpoint, save_checkpoint


def save_series(folder, names):
    for number, name in enumerate(names):
        save_checkpoint(folder / name, net())
        os.utime(folder / name, (number, number))


def test_latest_passes_over_broken_files_with_a_warning(tmp_path):
    save_series(tmp_path, ["9.pt", "10.bin", "11.pt", "12.pt"])
    os.truncate(tmp_path / "11.pt", 9000)
    os.truncate(tmp_path / "12.pt", 0)
    with pytest.warns(UserWarning) as caught:
        assert latest_checkpoint(tmp_path) == tmp_path / "10.bin"
    assert sorted(name for name in ("11.pt", "12.pt") for item in caught if name in str(item.message)) == [
        "11.pt",
        "12.pt",
    ]


def test_latest_ignores_other_files_and_breaks_ties_by_number(tmp_path):
    save_series(tmp_path, ["step-10.pt", "step-9.pt"])
    os.utime(tmp_path / "step-9.pt", (0, 0))
    (tmp_path / "log.txt").write_text("loss")
    torch.save(torch.ones(3), tmp_path / "predictions.pt")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert latest_checkpoint(tmp_path) == tmp_path / "step-10.pt"


def test_latest_can_verify_data(tmp_path):
    save_series(tmp_path, ["a.pt", "b.pt"])
    flip_byte(tmp_path / "b.pt", net()[0].weight)
    with pytest.warns(UserWarning, match="checksum"):
        assert latest_checkpoint(tmp_path, verify=True) == tmp_path / "a.pt"


def test_latest_of_nothing(tmp_path):
    assert latest_checkpoint(tmp_path) is None
    assert latest_checkpoint(tmp_path / "missing") is None


def write_in_order(folder, files):
    """Each name with what its file records. The last is the newest."""
    model, optimizer = trained()
    for seconds, (name, recorded) in enumerate(files.items()):
        plain_save(folder / name, model, optimizer, **recorded)
        os.utime(folder / name, (seconds, seconds))


def latest_without_warning(folder, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return latest_checkpoint(folder, **options).name


FURTHEST_FIRST = {
    "a recorded step": {"a.pt": {"step": 1100}, "b.pt": {"step": torch.tensor(900)}},
    "a step as text": {"a.pt": {"step": "1100"}, "b.pt": {"step": "900"}},
    "a step before a name": {"slot-0.pt": {"global_step": 1100}, "slot-1.pt": {"global_step": 900}},
    "a step within its epoch": {"a.pt": {"epoch": 3, "step": 10}, "b.pt": {"epoch": 2, "step": 500}},
    "a global step before an epoch": {"a.pt": {"epoch": 0, "global_step": 9}, "b.pt": {"epoch": 2, "global_step": 8}},
    "a name": {"step-1100.pt": {}, "step-900.pt": {}},
    "a name with a score": {"loss=0.1-epoch=10.ckpt": {}, "loss=0.9-epoch=9.ckpt": {}},
    "a name beside a stranger": {"step-1100.pt": {}, "start.pt": {"step": 0}, "step-900.pt": {"step": 900}},
}


@pytest.mark.parametrize("by", FURTHEST_FIRST)
def test_progress_wins_over_time_with_a_warning(tmp_path, by):
    write_in_order(tmp_path, FURTHEST_FIRST[by])
    with pytest.warns(UserWarning, match="Step and time disagree"):
        assert latest_checkpoint(tmp_path).name == next(iter(FURTHEST_FIRST[by]))


def test_the_optimizers_own_count_is_a_recorded_step(tmp_path):
    model, optimizer = trained()
    save_checkpoint(tmp_path / "b.pt", model, optimizer)
    optimizer.step()
    save_checkpoint(tmp_path / "a.pt", model, optimizer)
    os.utime(tmp_path / "a.pt", (0, 0))
    with pytest.warns(UserWarning, match="b.pt was written later"):
        assert latest_checkpoint(tmp_path).name == "a.pt"


@pytest.mark.parametrize("names", [["run7-9.pt", "other-1.pt"], ["loss-0.9.pt", "loss-0.1.pt"], ["9.pt", "10.pt"]])
def test_time_decides_where_nothing_contradicts_it(tmp_path, names):
    write_in_order(tmp_path, {name: {} for name in names})
    assert latest_without_warning(tmp_path) == names[-1]


def test_a_file_that_can_continue_wins_over_newer_weights(tmp_path):
    write_in_order(tmp_path, {"last.pt": {"step": 5}})
    torch.save(net().state_dict(), tmp_path / "best.pt")
    assert latest_without_warning(tmp_path) == "last.pt"
    torch.save({"model": net().state_dict(), "step": 6}, tmp_path / "final.pt")
    with pytest.warns(UserWarning, match=r"final\.pt.*weights only"):
        assert latest_checkpoint(tmp_path).name == "last.pt"


def test_a_broken_file_is_mentioned_only_if_it_may_be_later(tmp_path):
    write_in_order(tmp_path, {"step-3.pt": {}, "step-1.pt": {}, "step-2.pt": {}})
    for name in ("step-1.pt", "step-3.pt"):
        os.truncate(tmp_path / name, 100)
        os.utime(tmp_path / name, (0, 0))
    with pytest.warns(UserWarning, match=r"step-3\.pt") as caught:
        assert latest_checkpoint(tmp_path).name == "step-2.pt"
    assert len(caught) == 1


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_verify_passes_over_weights_that_are_not_finite(tmp_path, value):
    model, optimizer = trained()
    save_checkpoint(tmp_path / "step-1.pt", model, optimizer, extras={"best": torch.tensor(value)})
    model[0].weight.data[0, 0] = value
    save_checkpoint(tmp_path / "step-2.pt", model, optimizer)
    assert latest_without_warning(tmp_path) == "step-2.pt"
    with pytest.warns(UserWarning, match=r"step-2\.pt.*model\.0\.weight"):
        assert latest_checkpoint(tmp_path, verify=True).name == "step-1.pt"


def test_a_plain_pickle_counts_only_if_it_holds_tensors(tmp_path):
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(net().state_dict()))
    (tmp_path / "vocabulary.pkl").write_bytes(pickle.dumps({"a": 1}))
    assert latest_without_warning(tmp_path) == "model.pkl"
