"""convert, judged by what torch and safetensors make of its file."""

import errno
import os
import sys
import tracemalloc
import warnings
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from stores import memory_url, s3, store_url  # noqa: F401
from support import MIB, SAMPLES, assert_same, flip_byte, plain_save, rezip, run, train, trained, untrained

from checkpoint_doctor import (
    CheckpointError,
    DamagedError,
    TruncatedError,
    UnreadableError,
    UsageError,
    convert_checkpoint,
    diff_checkpoints,
    repair_checkpoint,
    safe_resume,
    save_checkpoint,
)
from checkpoint_doctor.checkpoints.rewrite import values, writing
from checkpoint_doctor.checkpoints.rewrite.casting import cast


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.pt"


@pytest.fixture
def flat(tmp_path):
    return tmp_path / "out.safetensors"


def load(path, **options):
    return torch.load(path, weights_only=True, **options)


def odd_tensors():
    base = torch.randn(4, 6, dtype=torch.complex64)
    return {
        "conj": base.conj(),
        "neg": base.clone().conj().imag,
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "expanded": torch.randn(3, 1).expand(3, 50),
        "fp8": torch.randn(5).to(torch.float8_e4m3fn),
        "bool": torch.rand(3) > 0.5,
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 3),
        "parameter": torch.nn.Parameter(torch.randn(3).bfloat16()),
    }


@pytest.mark.parametrize("deflated", [False, True])
def test_every_kind_of_tensor_comes_out_as_it_went_in(path, out, flat, deflated):
    dense = odd_tensors()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scales, zeros = torch.rand(2) + 0.1, torch.zeros(2, dtype=torch.long)
        others = {
            "coo": torch.eye(3).to_sparse(),
            "csr": torch.eye(3).to_sparse_csr(),
            "quantized": torch.quantize_per_tensor(torch.randn(2, 3), 0.1, 2, torch.quint8),
            "by_channel": torch.quantize_per_channel(torch.randn(2, 3), scales, zeros, 0, torch.qint8),
        }
        torch.save({"dense": dense, "others": others, "meta": torch.empty(2, 3, device="meta")}, path)
        if deflated:
            rezip(path, zipfile.ZIP_DEFLATED)
        convert_checkpoint(path, out)
        saved = load(out, mmap=True)
    assert zipfile.ZipFile(out).testzip() is None
    assert_same([saved["dense"], saved["others"]], [dense, others])
    assert saved["dense"]["channels_last"].stride() == dense["channels_last"].stride()
    assert type(saved["dense"]["parameter"]) is torch.nn.Parameter
    assert saved["dense"]["parameter"].requires_grad
    assert saved["meta"].is_meta
    assert diff_checkpoints(path, out).identical
    with pytest.raises(UsageError, match=r"coo is sparse, which safetensors cannot hold"):
        convert_checkpoint(path, flat, only="others")
    convert_checkpoint(path, flat, only="dense")
    assert_same(load_file(flat), dense)


def test_a_big_endian_file(path, out):
    def swapped(name, data):
        if name.endswith("byteorder"):
            return b"big"
        return np.frombuffer(data, "u4").byteswap().tobytes() if "/data/" in name else data

    state = {"a.weight": torch.randn(3, 4).T, "b.weight": torch.randn(2, dtype=torch.complex64)}
    torch.save(state, path)
    rezip(path, change=swapped)
    convert_checkpoint(path, out)
    assert_same(load(out), state)


@settings(max_examples=60)
@given(st.data())
def test_any_view_is_gathered_in_any_size_of_block(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 6), max_size=4))
    stride = [data.draw(st.sampled_from([0, 1, 2, 7, 40])) for _ in shape]
    view = torch.arange(3000).short().as_strided(shape, stride, data.draw(st.integers(0, 9)))
    folder = tmp_path_factory.mktemp("view")
    torch.save({"view": view}, folder / "a.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(values, "BLOCK_BYTES", data.draw(st.sampled_from([2, 14, 100, 4096])))
        patch.setattr(values, "_GAP_BYTES", data.draw(st.sampled_from([8, 4096])))
        convert_checkpoint(folder / "a.pt", folder / "b.safetensors")
        convert_checkpoint(folder / "a.pt", folder / "b.pt")
    assert_same([load_file(folder / "b.safetensors"), load(folder / "b.pt")], [{"view": view}] * 2)


@pytest.mark.parametrize("target", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("saved", ["float16", "bfloat16", "float32", "float64"])
def test_casts_round_as_torchs_do(saved, target):
    every_short = torch.arange(-(2**15), 2**15).short()
    ties = ((every_short.int() << 16) | 0x8000).view(torch.float32)
    random_bits = torch.randint(-(2**31), 2**31, (2**17,), generator=torch.Generator().manual_seed(0)).int()
    parts = [every_short.view(torch.float16), every_short.view(torch.bfloat16), ties, random_bits.view(torch.float32)]
    numbers = torch.cat([*(part.double() for part in parts), ties.double() * (1 + 2**-40)]).to(getattr(torch, saved))
    # Torch 2.16 would round float64 straight to the short types.
    rounded = (numbers if target == "float64" else numbers.float()).to(getattr(torch, target))
    fits = rounded.isfinite() | ~numbers.isfinite()
    numbers, expected = numbers[fits], rounded[fits]
    ours = torch.from_numpy(cast(numbers.view(torch.uint8).numpy(), saved, target, "").view("u1")).view(expected.dtype)
    assert torch.equal(ours.isnan(), expected.isnan())
    assert_same(ours[~ours.isnan()], expected[~expected.isnan()])


@pytest.mark.parametrize(("dtype", "value"), [("float16", 65520.0), (torch.bfloat16, torch.finfo().min)])
def test_a_value_that_would_overflow_is_refused(path, out, dtype, value):
    torch.save({"model": {"a.weight": torch.tensor([1.0, float("inf"), value])}}, path)
    with pytest.raises(UsageError, match=r"model\.a\.weight holds .*would overflow"):
        convert_checkpoint(path, out, dtype=dtype)
    assert list(path.parent.iterdir()) == [path]


def test_a_cast_leaves_the_optimizer_and_integers_and_keeps_ties(path, out):
    model, optimizer = trained()
    state = model.state_dict()
    state["tied.weight"] = state["0.weight"].view_as(state["0.weight"])
    torch.save({"model": state, "optimizer": optimizer.state_dict()}, path)
    convert_checkpoint(path, out, dtype="bf16")
    saved = load(out)
    assert_same(
        saved["model"], {key: item.bfloat16() if item.is_floating_point() else item for key, item in state.items()}
    )
    assert saved["model"]["tied.weight"].data_ptr() == saved["model"]["0.weight"].data_ptr()
    assert_same(saved["optimizer"], optimizer.state_dict())


def test_only_keeps_sections_by_role_or_key(path, tmp_path):
    (model, optimizer), (average, _) = trained(), trained(seed=1)
    plain_save(path, model, optimizer, state_dict_ema=average.state_dict(), epoch=3)
    result = convert_checkpoint(path, tmp_path / "ema.pt", only="ema")
    assert_same(load(tmp_path / "ema.pt"), average.state_dict())
    assert [item.name for item in result.dropped] == ["model", "optimizer", "epoch"]
    convert_checkpoint(path, tmp_path / "two.pt", only=["optimizer", "epoch", "model.0"])
    expected = {"optimizer": optimizer.state_dict(), "epoch": 3, "model": {"0": model[0].state_dict()}}
    assert_same(load(tmp_path / "two.pt"), expected)
    with pytest.raises(UsageError, match=r"no section 'scaler'.* state_dict_ema \(ema\)"):
        convert_checkpoint(path, tmp_path / "none.pt", only="scaler")


def test_weights_among_other_entries(path, out, flat):
    state = trained()[0].state_dict()
    torch.save({**state, "epoch": 3}, path)
    convert_checkpoint(path, out, rename={"": "net."})
    assert_same(load(out), {"epoch": 3, **{f"net.{key}": value for key, value in state.items()}})
    assert [item.name for item in convert_checkpoint(path, flat).dropped] == ["epoch"]
    assert_same(load_file(flat), state)


def test_rename_takes_the_modules_versions_along(path, out):
    model, _ = trained()
    torch.save(torch.nn.ModuleDict({"module": model}).state_dict(), path)
    with pytest.raises(UsageError, match=r"no key of its weights begins with 'net\.'"):
        convert_checkpoint(path, out, rename={"net.": ""})
    with pytest.raises(UsageError, match=r"two of its tensors the name 'module\.4\.weight'"):
        convert_checkpoint(path, out, rename={"module.0.": "module.4."})
    convert_checkpoint(path, out, rename={"module.": ""})
    assert_same(load(out), model.state_dict())
    assert load(out)._metadata == model.state_dict()._metadata


def test_our_own_file_still_resumes_with_fewer_sections_and_new_names(path, out):
    model, optimizer = trained()
    save_checkpoint(path, torch.nn.ModuleDict({"net": model}), optimizer, extras={"epoch": 3})
    convert_checkpoint(path, out, only=["model", "optimizer"], rename={"net.": ""})
    assert load(out)["checkpoint_doctor"]["parameter_names"]["optimizer"][0][0] == "0.weight"
    fresh = untrained()
    safe_resume(out, *fresh, placement="now")
    assert_same(list(fresh), [model, optimizer])


def test_our_own_folder_becomes_a_file_that_resumes(out):
    convert_checkpoint(SAMPLES / "sharded-v1", out)
    model = torch.nn.Linear(1, 3, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    assert safe_resume(out, model, optimizer).rng_restored
    assert model.weight.tolist() == load(out)["model"]["weight"].tolist() == [[0], [1], [2]]
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1]] * 3
    assert diff_checkpoints(SAMPLES / "sharded-v1", out).identical


def test_state_that_each_rank_saved_for_itself_is_not_passed_off_as_merged(out):
    folder = SAMPLES / "per-rank-v2"
    for write in (convert_checkpoint, repair_checkpoint, partial(convert_checkpoint, only=["model", "optimizer"])):
        with pytest.raises(UsageError, match=r"cannot be merged.*--only other_ranks\.1\.model"):
            write(folder, out)
    convert_checkpoint(folder, out, only="other_ranks.1.model")
    assert load(out)["weight"].tolist() == [[1.5, 2.5]]


def test_safetensors_keeps_its_metadata(tmp_path, flat):
    save_file({"a.weight": torch.ones(2)}, tmp_path / "a.safetensors", metadata={"licence": "MIT"})
    convert_checkpoint(tmp_path / "a.safetensors", flat, dtype="float16")
    with safe_open(flat, "pt") as file:
        assert file.metadata() == {"format": "pt", "licence": "MIT"}


def test_a_tensor_subclass_is_refused_by_name(path, out):
    from torch.testing._internal.two_tensor import TwoTensor

    torch.save({"model": {"a.weight": TwoTensor(torch.ones(2), torch.ones(2))}}, path)
    with pytest.raises(UnreadableError, match=r"model\.a\.weight is a .*TwoTensor"):
        convert_checkpoint(path, out)
    assert diff_checkpoints(path, path).identical


def test_damage_stops_it_unless_the_chosen_sections_are_whole(path, out):
    model = torch.nn.Linear(6, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    plain_save(path, model, optimizer)
    moment = optimizer.state[model.bias]["exp_avg"]
    at = path.read_bytes().index(moment.numpy().tobytes())
    flip_byte(path, moment)
    with pytest.raises(DamagedError, match=r"optimizer\.state\.1\.exp_avg does not match its checksum"):
        convert_checkpoint(path, out)
    os.truncate(path, at)
    for only in (None, "optimizer"):
        with pytest.raises(TruncatedError, match="ckpt-doctor repair"):
            convert_checkpoint(path, out, only=only)
    convert_checkpoint(path, out, only="model")
    assert_same(load(out), model.state_dict())


@pytest.mark.parametrize("command", [convert_checkpoint, repair_checkpoint])
def test_nothing_is_overwritten(path, out, tmp_path, command):
    plain_save(path, *trained())
    before = path.read_bytes()
    (tmp_path / "link.pt").symlink_to(tmp_path / "gone.pt")
    refusals = {path: "is the source", tmp_path / "link.pt": "exists", tmp_path: "not the name of a file"}
    for destination, reason in refusals.items():
        with pytest.raises(UsageError, match=reason):
            command(path, destination)

    def take_the_name(label, done, total):
        out.write_text("mine")

    with pytest.raises(CheckpointError, match="appeared"):
        command(path, out, progress=take_the_name)
    assert (path.read_bytes(), out.read_text()) == (before, "mine")


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failure_leaves_no_file(path, out, error):
    def fail(label, done, total):
        if done > total / 2:
            raise error

    plain_save(path, *trained())
    with pytest.raises(CheckpointError if isinstance(error, OSError) else KeyboardInterrupt):
        convert_checkpoint(path, out, progress=fail)
    assert list(path.parent.iterdir()) == [path]


def test_a_sync_that_fails_on_the_way_is_not_lost(path, out, monkeypatch):
    failures = [OSError(errno.EIO, "Input/output error")]

    def sync(descriptor):
        if failures:
            raise failures.pop()

    plain_save(path, *trained())
    monkeypatch.setattr(writing, "_SYNC_EVERY_BYTES", 1)
    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(CheckpointError, match="Input/output error"):
        convert_checkpoint(path, out)
    assert not out.exists()


def test_urls(path, out, store_url):  # noqa: F811
    state = {"a.weight": torch.randn(300, 400).T, "b.weight": torch.randn(3)}
    torch.save(state, path)
    repair_checkpoint(path, f"{store_url}/a.pt")
    convert_checkpoint(f"{store_url}/a.pt", f"{store_url}/b.safetensors")
    with pytest.raises(UsageError, match="exists"):
        convert_checkpoint(path, f"{store_url}/a.pt")
    assert diff_checkpoints(f"{store_url}/b.safetensors", path).identical
    convert_checkpoint(f"{store_url}/b.safetensors", out)
    assert_same(load(out), state)


def test_memory_does_not_follow_a_tensors_size(path, tmp_path, monkeypatch):
    torch.save({"a.weight": torch.ones(2**23), "b.weight": torch.ones(2**10, 2**10).T}, path)
    monkeypatch.setattr(values, "BLOCK_BYTES", MIB // 4)
    tracemalloc.start()
    try:
        convert_checkpoint(path, tmp_path / "a.pt")
        convert_checkpoint(path, tmp_path / "b.safetensors", dtype="bfloat16")
        diff_checkpoints(path, tmp_path / "b.safetensors")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 * MIB


def test_the_commands_need_no_torch(path, tmp_path):
    plain_save(path, *trained())
    code = "import sys; sys.modules['torch'] = None; from checkpoint_doctor.commands.main import main; main()"

    def doctor(*arguments):
        done = run(sys.executable, "-c", code, *arguments, cwd=tmp_path)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    status, text = doctor("repair", path, "a.pt")
    assert (status, "nothing to mend" in text) == (0, True)
    status, text = doctor("convert", "a.pt", "b.safetensors", "--dtype", "float16", "--rename", "0.=first.")
    assert (status, "'0.' became 'first.' at the start of 2 keys" in text) == (0, True)
    status, text = doctor("diff", "a.pt", "b.safetensors", "--only", "model", "--fail-on", "warning")
    assert (status, "2 only in A, 2 only in B, 6 in dtype" in text) == (1, True)
    assert doctor("convert", "a.pt", "c.pt", "--html", "c.pt")[0] == 2
