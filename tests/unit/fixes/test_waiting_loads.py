"""Which loads enable_safe_resume cures, what they cost, and what it says of the others."""

import copy
import gc
import gzip
import io
import itertools
import os
import pickle
import sys
import zipfile

import pytest
import safetensors
import safetensors.torch
import torch
from safetensors import safe_open
from support import MIB, assert_same, plain_save, rezip, train, trained, untrained
from torch import load as imported_before
from waiting_support import target, waiting_target, weights  # noqa: F401

from checkpoint_doctor import enable_safe_resume
from checkpoint_doctor.fixes.cure import private_map
from checkpoint_doctor.fixes.cure.tensor import is_waiting

# ruff: noqa: F811
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def cure():
    with enable_safe_resume() as cure:
        yield cure


def load(file, **options):
    return torch.load(file, **{"weights_only": True, **options})


def anonymous_bytes():
    with open("/proc/self/status") as status:
        return int(status.read().partition("RssAnon:")[2].split()[0]) * 1024


def deleted_mappings():
    with open("/proc/self/maps") as maps:
        return maps.read().count("(deleted)")


def deleted_bytes():
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if line.endswith("(deleted)\n")]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


@on_linux
def test_a_file_takes_no_anonymous_memory_even_when_it_is_read(path, cure):
    torch.save({"weight": torch.ones(16 * MIB)}, path)
    before = anonymous_bytes()
    loaded = load(path)
    assert loaded["weight"].max() == 1
    assert anonymous_bytes() - before < 16 * MIB


@on_linux
def test_the_private_copy_goes_with_its_last_large_tensor(path, cure):
    torch.save({"weight": torch.ones(MIB), "step": torch.tensor(3.0)}, path)
    gc.collect()
    before = deleted_mappings()
    loaded = load(path)
    assert deleted_mappings() == before + 1
    del loaded["weight"]
    assert deleted_mappings() == before


@on_linux
def test_a_kept_tensor_keeps_only_its_own_bytes_on_disk(target, path, cure):
    torch.save({f"{number}.weight": torch.ones(2**14, device=target) for number in range(30)}, path)
    gc.collect()
    before = deleted_bytes()
    kept = [load(path)["7.weight"] for _ in range(3)]
    assert 3 * 2**16 <= deleted_bytes() - before < 3 * 2**17
    assert_same(kept, [torch.ones(2**14, device=target)] * 3)


@on_linux
def test_tensors_share_files_and_are_then_left_to_torch_before_mappings_run_out(path, cure, monkeypatch):
    saved = {f"{number}.weight": torch.full([2**14], number) for number in range(30)}
    torch.save(saved, path)
    gc.collect()
    before = deleted_mappings()
    monkeypatch.setattr(private_map, "_MOST_FILES", len(private_map._files) + 16)
    kept = [load(path) for _ in range(6)]
    gc.collect()
    assert deleted_mappings() - before <= 16
    assert_same(kept, [saved] * 6)
    assert "too many tensors" in cure.outcomes[-1].left_because
    del kept
    load(path)
    assert cure.outcomes[-1].left_because is None


def test_a_tensor_for_the_cpu_is_a_plain_one(path, cure):
    torch.save({"weight": torch.ones(MIB)}, path)
    assert not is_waiting(load(path)["weight"])


def test_it_says_once_what_it_did(path, cure, capsys):
    torch.save({"weight": torch.ones(MIB)}, path)
    imported_before(path, weights_only=True)
    imported_before(path, weights_only=True)
    assert capsys.readouterr().err == f"ckpt-doctor: {path}: 4.0 MiB waits on disk until it is used.\n"


def test_a_small_file_is_not_looked_at(path, cure):
    torch.save(weights(), path)
    load(path)
    assert cure.outcomes == []


def test_a_data_set_is_not_looked_at(target, path, cure):
    class Samples(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield load(path)

    torch.save(weights(), path)
    assert len(list(torch.utils.data.DataLoader(Samples()))) == 1
    assert cure.outcomes == []


def test_file_after_file_with_no_weights_is_taken_for_data(target, path, cure):
    torch.save(list(weights().values()), path)
    for _ in range(9):
        load(path)
    assert len(cure.outcomes) == 4


def test_a_write_stays_out_of_the_file_and_of_other_loads(target, path, cure):
    torch.save(weights(target), path)
    load(path)["weight"].zero_()
    assert_same(load(path), weights(target))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore")
def test_a_forked_worker_reads_it_and_keeps_its_writes(target, path, cure):
    torch.save(weights(), path)
    loaded = load(path)
    path.unlink()
    batches = torch.utils.data.DataLoader(
        [loaded["weight"]], num_workers=1, multiprocessing_context="fork", collate_fn=lambda rows: rows[0].add_(1)
    )
    assert_same(list(batches), [weights()["weight"] + 1])
    assert_same(loaded, weights())


def test_the_scripts_own_mmap_still_gives_the_values(target, path, cure):
    torch.save(weights(target), path)
    assert_same(load(str(path), mmap=True), weights(target))


@pytest.mark.cuda
def test_with_mmap_a_gpu_tensor_outlives_the_file(path, cure):
    saved = {"weight": torch.randn(MIB, device="cuda"), "bias": torch.randn(4, device="cuda")}
    torch.save(saved, path)
    loaded = load(str(path), mmap=True)
    os.truncate(path, 0)
    assert_same(loaded, saved)


def test_weights_only_still_refuses_what_torch_refuses(target, path, cure):
    torch.save({**weights(), "module": torch.nn.ReLU()}, path)
    with pytest.raises(pickle.UnpicklingError, match="ReLU"):
        load(path)


class Counted:
    loads = 0

    def __init__(self, tensor):
        self.tensor = tensor

    def __setstate__(self, state):
        Counted.loads += 1
        self.saw = is_waiting(state["tensor"]), state["tensor"].device.type


def test_a_pickles_code_runs_once_and_sees_plain_tensors(target, path, cure, monkeypatch):
    monkeypatch.setattr(Counted, "loads", 0)
    saved = weights(target)
    torch.save([saved, Counted(saved["weight"])], path)
    assert load(path, weights_only=False)[1].saw == (False, target)
    assert Counted.loads == 1


def test_a_load_to_meta_reads_nothing(target, path, cure):
    torch.save(weights(), path)
    assert load(path, map_location="meta")["weight"].is_meta
    assert cure.outcomes == []


def in_memory(path, monkeypatch):
    return io.BytesIO(path.read_bytes())


def gzipped(path, monkeypatch):
    path.write_bytes(gzip.compress(path.read_bytes()))
    return gzip.open(path)


def compressed(path, monkeypatch):
    rezip(path, zipfile.ZIP_DEFLATED)
    return path


def legacy(path, monkeypatch):
    torch.save(load(io.BytesIO(path.read_bytes())), path, _use_new_zipfile_serialization=False)
    return path


def no_scratch(path, monkeypatch):
    monkeypatch.setenv("CKPT_DOCTOR_SCRATCH", str(path / "missing"))
    return path


def disk_fills_up(path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "copy_file_range", full, raising=False)
    monkeypatch.setattr(os, "pread", full)
    return path


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (in_memory, "not a whole file"),
        (gzipped, "not a whole file"),
        (compressed, "compressed"),
        (legacy, "before torch 1.6"),
        (no_scratch, "CKPT_DOCTOR_SCRATCH"),
        (disk_fills_up, "No space left"),
    ],
)
def test_what_cannot_be_made_safe_is_left_to_torch(target, path, monkeypatch, capsys, prepare, reason):
    torch.save(weights(target), path)
    file = prepare(path, monkeypatch)
    with enable_safe_resume():
        # Newer releases of torch read the old format only in full.
        loaded = load(file, weights_only=prepare is not legacy)
    (line,) = capsys.readouterr().err.splitlines()
    assert "left to torch" in line
    assert reason in line
    assert not is_waiting(loaded["weight"])
    assert_same(loaded, weights(target))


def test_leaving_the_block_puts_torch_back():
    def parts():
        owners = torch.serialization, torch.optim.Optimizer, safetensors, safetensors.torch
        return [dict(vars(owner)) for owner in owners]

    before = parts()
    with enable_safe_resume():
        assert parts() != before
    assert parts() == before


def test_an_inner_block_leaves_the_outer_one_on(target, path, cure):
    torch.save(weights(), path)
    with enable_safe_resume():
        pass
    load(path)
    assert len(cure.outcomes) == 1


def test_safetensors_load_as_they_do_without_it(target, tmp_path, cure):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(weights(), path)
    assert_same(safetensors.torch.load_file(path, target), weights(target))


def test_safetensors_wait_and_outlive_their_file(waiting_target, tmp_path, cure):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(weights(), path)
    loaded = safetensors.torch.load_file(path, waiting_target)
    with safetensors.safe_open(path, framework="pt", device=waiting_target) as file:
        one, rows = file.get_tensor("weight"), file.get_slice("other")[2:5]
        assert isinstance(file, safetensors.safe_open)
    os.truncate(path, 0)
    assert is_waiting(one)
    assert is_waiting(loaded["weight"])
    saved = weights(waiting_target)
    assert_same([loaded, one, rows], [saved, saved["weight"], saved["other"][2:5]])


def test_safe_open_is_cured_where_it_was_imported_before(waiting_target, tmp_path, cure):
    safetensors.torch.save_file(weights(), tmp_path / "model.safetensors")
    with safe_open(tmp_path / "model.safetensors", "pt", waiting_target) as file:
        assert is_waiting(file.get_tensor("weight"))


def test_safetensors_load_model_is_cured(waiting_target, tmp_path, cure):
    saved, live = (torch.nn.Linear(64, 96, device=waiting_target) for _ in range(2))
    safetensors.torch.save_model(saved, str(tmp_path / "model.safetensors"))
    safetensors.torch.load_model(live, tmp_path / "model.safetensors", device=waiting_target)
    assert_same(live, saved)
    assert cure.outcomes[0].cured_bytes == 4 * 65 * 96


OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "fused": lambda params: torch.optim.AdamW(params, fused=True),
    "SGD": lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9),
    "NAdam": torch.optim.NAdam,
    "LBFGS": lambda params: torch.optim.LBFGS(params, max_iter=3),
}


def resumed(path, device, make, map_location):
    model, optimizer = untrained(device, make, width=1024)
    loaded = load(path, map_location=map_location)
    model.load_state_dict(loaded["model"])
    optimizer.load_state_dict(loaded["optimizer"])
    return model, optimizer, loaded


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("map_location", [None, "cpu"])
def test_training_goes_on_as_after_a_plain_load(target, path, name, map_location):
    def go_on():
        model, optimizer, loaded = resumed(path, target, OPTIMIZERS[name], map_location)
        return train(model, optimizer), model.state_dict(), optimizer.state_dict(), loaded

    plain_save(path, *trained(target, OPTIMIZERS[name], width=1024))
    plain = go_on()
    with enable_safe_resume():
        assert_same(go_on(), plain)


def test_optimizer_state_is_cast_and_does_not_follow_later_writes_to_its_source(waiting_target, cure):
    saved = copy.deepcopy(trained(width=1024)[1].state_dict())
    source = saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"].double()
    expected = [source.float().to(waiting_target), saved["state"][0]["exp_avg_sq"].to(waiting_target, copy=True)]
    model, optimizer = untrained(waiting_target, width=1024)
    optimizer.load_state_dict(saved)
    state = optimizer.state[next(model.parameters())]
    source.zero_()
    if waiting_target == "cuda":
        saved["state"][0]["exp_avg_sq"].zero_()
    assert is_waiting(state["exp_avg"])
    assert_same([state["exp_avg"], state["exp_avg_sq"]], expected)


def test_the_work_of_loading_an_optimizer_is_linear_in_its_groups(waiting_target, path, cure):
    def lines_run(groups):
        params = [torch.nn.Parameter(torch.ones(256, device=waiting_target)) for _ in range(groups)]
        optimizer = torch.optim.SGD([{"params": [param]} for param in params], momentum=0.9)
        for param in params:
            optimizer.state[param]["momentum_buffer"] = torch.ones_like(param)
        torch.save(optimizer.state_dict(), path)
        saved, lines = load(path), itertools.count()

        def count(frame, event, argument):
            next(lines)
            return count if frame.f_code.co_filename.endswith(("optimizer_state.py", "optimizer.py")) else None

        sys.settrace(count)
        try:
            optimizer.load_state_dict(saved)
        finally:
            sys.settrace(None)
        assert is_waiting(optimizer.state[params[-1]]["momentum_buffer"])
        return next(lines)

    assert lines_run(400) < 11 * lines_run(40)


@pytest.mark.cuda
@pytest.mark.parametrize("waiting_target", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", ["AdamW", "fused", "SGD"])
@pytest.mark.parametrize("map_location", [None, "cpu"])
def test_a_resume_allocates_only_the_model_until_its_first_step(waiting_target, path, cure, name, map_location):
    plain_save(path, *trained("cuda", OPTIMIZERS[name], width=1024))
    model, optimizer = untrained("cuda", OPTIMIZERS[name], width=1024)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loaded = load(path, map_location=map_location)
    model.load_state_dict(loaded["model"])
    optimizer.load_state_dict(loaded["optimizer"])
    torch.save(optimizer.state_dict(), path)
    assert torch.cuda.max_memory_allocated() == before
    train(model, optimizer)
    assert not any(is_waiting(value) for state in optimizer.state.values() for value in state.values())


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_step_can_be_the_first_to_use_the_state(waiting_target, path):
    def go_on():
        torch.compiler.reset()
        model, optimizer, _ = resumed(path, waiting_target, OPTIMIZERS["SGD"], None)
        model(torch.ones(5, 6, device=waiting_target)).sum().backward()
        torch.compile(optimizer.step, backend="eager")()
        return model.state_dict(), optimizer.state_dict()

    plain_save(path, *trained(waiting_target, OPTIMIZERS["SGD"], width=1024))
    plain = go_on()
    with enable_safe_resume():
        assert_same(go_on(), plain)


def test_a_distributed_checkpoint_is_called_by_its_folder(tmp_path, cure, capsys):
    import torch.distributed.checkpoint as dcp

    state = {"weight": torch.ones(MIB)}
    with pytest.warns(UserWarning, match="torch.distributed"):
        dcp.save(state, checkpoint_id=tmp_path)
        dcp.load(state, checkpoint_id=tmp_path)
    reason = "the loads of torch.distributed.checkpoint are not cured"
    assert capsys.readouterr().err == f"ckpt-doctor: {tmp_path} is left to torch, because {reason}.\n"
