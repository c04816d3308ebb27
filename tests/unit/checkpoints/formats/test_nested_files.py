"""Checkpoints inside other files: zips that hold them, and plain pickles of tensors."""

import io
import os
import pickle
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import save as safetensors_bytes
from support import assert_same, codes, finding, flip_byte, net, rezip, trained, untrained

from checkpoint_doctor import CheckpointError, inspect_checkpoint, latest_checkpoint, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.formats import limits

COMPRESSIONS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]


def saved(content, **options):
    buffer = io.BytesIO()
    torch.save(content, buffer, **options)
    return buffer.getvalue()


def write_zip(path, files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def agent(seed):
    baselines = pytest.importorskip("stable_baselines3")
    options = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "policy_kwargs": {"net_arch": [8]}}
    return baselines.PPO("MlpPolicy", "CartPole-v1", seed=seed, device="cpu", **options)


@pytest.mark.parametrize("form", ["as saved", "compressed", "unpacked"])
def test_stable_baselines(tmp_path, form):
    trained_agent, path = agent(0).learn(16), tmp_path / "agent.zip"
    trained_agent.save(path)
    if form == "compressed":
        rezip(path, zipfile.ZIP_DEFLATED)
    elif form == "unpacked":
        shutil.unpack_archive(path, tmp_path / "agent")
        path.unlink()
    path = latest_checkpoint(tmp_path)
    found = inspect_checkpoint(path, verify=True)
    assert found.format == "stable-baselines3"
    assert found.step == 16
    assert found.findings == []
    policy = agent(1).policy
    safe_resume(path, policy, policy.optimizer)
    assert_same(trained_agent.policy, policy)
    assert_same(trained_agent.policy.optimizer, policy.optimizer)


WRITERS = {
    "zip": saved,
    "legacy": lambda state: saved(state, _use_new_zipfile_serialization=False),
    "safetensors": safetensors_bytes,
    "pickle": pickle.dumps,
}


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("kind", WRITERS)
def test_a_zip_of_loose_files_resumes(path, kind, compression):
    model, optimizer = trained()
    files = {
        "run/data.pkl": pickle.dumps({"classes": 3}),
        "run/weights/net": WRITERS[kind](model.state_dict()),
        "run/adam.pt": saved(optimizer.state_dict()),
        "__MACOSX/run/._adam.pt": b"\0\5\x16\7",
    }
    write_zip(path, files, compression)
    new_model, new_optimizer = untrained()
    resumed = safe_resume(path, new_model, new_optimizer, placement="late")
    assert resumed.restored == {"model": "weights/net", "optimizer": "adam"}
    assert_same(model, new_model)
    assert_same(optimizer, new_optimizer)
    assert inspect_checkpoint(path).file_bytes == path.stat().st_size


def test_a_zip_of_one_checkpoint_is_that_checkpoint(path, tmp_path):
    save_checkpoint(path, *trained(), extras={"seen": frozenset({1})})
    write_zip(tmp_path / "last.zip", {"last.pt": path.read_bytes(), "notes.txt": "lr 0.1"})
    assert safe_resume(tmp_path / "last.zip", *untrained()).extras == {"seen": frozenset({1})}
    write_zip(tmp_path / "all.zip", {"1.pt": path.read_bytes(), "2.pt": path.read_bytes()})
    with pytest.raises(CheckpointError, match="zip of several checkpoints"):
        inspect_checkpoint(tmp_path / "all.zip")


def test_damage_inside_a_zip(path):
    model = net()
    whole = saved(model.state_dict())
    write_zip(path, {"model.pt": whole}, zipfile.ZIP_STORED)
    flip_byte(path, model[0].weight)
    assert "0.weight" in finding(inspect_checkpoint(path, verify=True), "checksum-mismatch")["message"]
    os.truncate(path, path.stat().st_size - 30)
    assert codes(inspect_checkpoint(path)) == {"truncated"}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_cut_file_in_a_zip_does_not_run_on_into_the_next(path, kind):
    whole = WRITERS[kind](net().state_dict())
    write_zip(path, {"a.pt": whole[:-40], "b.pt": whole}, zipfile.ZIP_STORED)
    assert codes(inspect_checkpoint(path), "error") == {"truncated"}


def test_a_zip_of_many_damaged_files_is_not_read_to_its_end(path):
    write_zip(path, {f"{number}.pt": saved(net().state_dict())[:200] for number in range(50)})
    assert "several files in its zip are damaged, first 0.pt" in inspect_checkpoint(path).findings[0].message


def test_a_zip_whose_files_overlap(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.pt", saved(net().state_dict()))
        archive.filelist *= 20
    assert "lists more data than the file has" in inspect_checkpoint(path).findings[0].message


def test_a_zip_inside_a_zip_is_not_opened(path):
    write_zip(path, {"model.pt": saved(net().state_dict())})
    write_zip(path, {"inner.zip": path.read_bytes()})
    with pytest.raises(CheckpointError, match=r"inner\.zip.*Unpack it first"):
        inspect_checkpoint(path)


@pytest.mark.parametrize(
    ("limit", "value"), [("ZIPPED_FILES", 3), ("ZIPPED_INDEX_BYTES", 2000), ("INFLATED_BYTES", 9000)]
)
def test_a_zips_limits_count_all_its_files_together(path, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    write_zip(path, {"0.pt": saved(net().state_dict())})
    assert inspect_checkpoint(path).tensor_count == 9
    write_zip(path, {f"{number}.pt": saved(net().state_dict()) for number in range(4)})
    with pytest.raises(CheckpointError, match="past the reader's limit"):
        inspect_checkpoint(path)


@pytest.mark.filterwarnings("ignore")
def test_an_exported_program_is_no_checkpoint(tmp_path):
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)), tmp_path / "model.pt2")
    with pytest.raises(CheckpointError, match=r"torch\.export"):
        inspect_checkpoint(tmp_path / "model.pt2")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_plain_pickle_resumes(path, device, protocol):
    model, optimizer = trained(device, width=4096)
    path.write_bytes(pickle.dumps({"model": model, "optimizer": optimizer.state_dict(), "epoch": 4}, protocol))
    found = inspect_checkpoint(path, verify=True)
    assert found.format == "pickle"
    assert found.step == 2
    assert found.epoch == 4
    assert "torch.load cannot open it" in finding(found, "needs-unpickling")["message"]
    new_model, new_optimizer = untrained(device, width=4096)
    safe_resume(path, new_model, new_optimizer, placement="now")
    assert_same(model, new_model)
    assert_same(optimizer, new_optimizer)


def test_a_plain_pickles_tensor_data_is_no_part_of_its_index(path, monkeypatch):
    monkeypatch.setattr(limits, "INDEX_BYTES", 2**17)
    path.write_bytes(pickle.dumps({"weight": torch.ones(2**16)}))
    assert inspect_checkpoint(path).storage_bytes == 2**18
    path.write_bytes(pickle.dumps({"weight": torch.ones(1), "text": "a" * 2**18}))
    with pytest.raises(CheckpointError, match="bytes of index"):
        inspect_checkpoint(path)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_plain_pickle_cut_anywhere_is_truncated(path, protocol):
    path.write_bytes(pickle.dumps(net().state_dict(), protocol))
    for cut in range(path.stat().st_size - 1, 20, -53):
        os.truncate(path, cut)
        assert codes(inspect_checkpoint(path)) == {"truncated"}, cut


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_plain_pickle_runs_no_code(path, tmp_path):
    path.write_bytes(pickle.dumps({"weight": torch.ones(2), "call": MakesAFolder(tmp_path / "ran")}))
    assert inspect_checkpoint(path, verify=True).storage_bytes == 8
    assert not (tmp_path / "ran").exists()
