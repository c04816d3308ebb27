"""What is no checkpoint gets one clear line, and what is hostile costs little."""

import copy
import gzip
import io
import json
import os
import pickle
import random
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import doctor

from checkpoint_doctor import CheckpointError, inspect_checkpoint, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.formats import limits
from fuzz import fuzz_reader


def written_by(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.pt"))


def zipped(name, data):
    def write(file):
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(name, data)

    return written_by(write)


NOT_CHECKPOINTS = {
    "it is empty": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "web page": b"\n<!DOCTYPE html><html>Sign in</html>",
    "gzip archive": gzip.compress(b"x"),
    "tar archive": written_by(tar),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(99),
    "GGUF": b"GGUF\3\0\0\0",
    "ONNX": b"\x08\x07\x12\x07pytorch",
    "NumPy .npz": written_by(lambda file: np.savez(file, a=np.ones(1))),
    "it holds last.pt": zipped("last.pt", b"x"),
    "plain pickle": pickle.dumps({"a": 1}),
    "no weight_map": b'{"architectures": []}',
    "zeros only": bytes(4096),
    "format is unknown": bytes(range(1, 256)),
}


@pytest.mark.parametrize("cause", NOT_CHECKPOINTS)
def test_one_line_names_the_cause(path, cause):
    path.write_bytes(NOT_CHECKPOINTS[cause])
    with pytest.raises(CheckpointError, match=cause) as raised:
        inspect_checkpoint(path)
    assert "\n" not in str(raised.value)


def test_the_command_prints_only_that_line(path):
    cause = "zeros only"
    path.write_bytes(NOT_CHECKPOINTS[cause])
    done = doctor("inspect", "--json", path)
    assert done.returncode == 2
    assert done.stdout == ""
    assert done.stderr.count("\n") == 1
    assert cause in done.stderr


def test_paths_that_are_no_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("gone")
    for name, cause in {
        "missing": "no such file",
        "pipe": "not a regular file",
        "link": "is gone",
        ".": "no checkpoint in it",
    }.items():
        with pytest.raises(CheckpointError, match=cause):
            inspect_checkpoint(tmp_path / name)


@pytest.mark.parametrize("shard", ["../outside.pt", "sub/../../outside.pt", "{outside}", "..\\outside.pt"])
def test_a_shard_index_cannot_leave_its_folder(tmp_path, shard):
    torch.save({"a": torch.ones(1)}, tmp_path / "outside.pt")
    (tmp_path / "model" / "sub").mkdir(parents=True)
    weight_map = {"a": shard.format(outside=tmp_path / "outside.pt")}
    (tmp_path / "model" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(CheckpointError, match="outside its folder"):
        inspect_checkpoint(tmp_path / "model")


HOSTILE = {
    "nest more than": b"]" * 100_000 + b"a" * 99_999,
    "parts in one dict key": b"})" + b"\x85" * 100_000 + b"Ns",
    "in one dict key": b"})" + b"2\x86" * 200 + b"Ns",
    "objects": b"]" * 60_000,
    "pickle instructions": b"N0" * 600_000,
    "copied values": b"c__builtin__\nset\nq\0](" + b"N" * 50_000 + b"e\x85q\1" + b"h\0h\1R" * 1000,
    "bytes of index": b"N" * 2**21,
}


@pytest.mark.parametrize("limit", HOSTILE)
def test_past_a_limit(path, monkeypatch, limit):
    monkeypatch.setattr(limits, "INSTRUCTIONS", 10**6)
    monkeypatch.setattr(limits, "INDEX_BYTES", 2**21)
    monkeypatch.setattr(limits, "CONTAINERS", 50_000 if limit == "objects" else 10**6)
    path.write_bytes(zipped("a/data.pkl", b"\x80\x02" + HOSTILE[limit] + b"."))
    with pytest.raises(CheckpointError, match=f"{limit}.*past the reader's limit"):
        inspect_checkpoint(path)


def test_too_many_tensors(path, monkeypatch):
    monkeypatch.setattr(limits, "TENSORS", 50)
    torch.save([torch.ones(1) for _ in range(51)], path)
    with pytest.raises(CheckpointError, match="more than 50 tensors"):
        inspect_checkpoint(path)


def test_a_huge_memo_index_allocates_nothing(path):
    path.write_bytes(zipped("a/data.pkl", b"\x80\x02Nr\xff\xff\xff\xff."))
    assert inspect_checkpoint(path).tensor_count == 0


def test_cycles_and_a_billion_shared_references(path):
    shared = {"leaf": [torch.ones(1)]}
    for _ in range(60):
        shared = {"a": shared, "b": shared}
    cycle = {"shared": shared}
    cycle["self"] = [cycle]
    torch.save(cycle, path)
    assert inspect_checkpoint(path, tensors=True, verify=True).storage_bytes == 4
    extras = safe_resume(path).extras
    assert extras["shared"]["a"] is extras["shared"]["b"]


def test_a_module_that_shares_its_children_exponentially(path, monkeypatch):
    monkeypatch.setattr(limits, "TENSORS", 1000)
    module = torch.nn.Linear(1, 1)
    for _ in range(40):
        module = torch.nn.Sequential(module, module)
    torch.save(module, path)
    with pytest.raises(CheckpointError, match="limit"):
        inspect_checkpoint(path)


@pytest.mark.filterwarnings("ignore")
def test_mutated_files_never_crash_the_reader(tmp_path):
    generator, outcomes = random.Random(0), set()
    for seed in fuzz_reader.seeds():
        for _ in range(60):
            data = bytearray(seed)
            for _ in range(generator.randint(1, 3)):
                data[generator.randrange(1, len(data))] = generator.randrange(256)
            outcomes.add(fuzz_reader.check(bytes(data), tmp_path))
    assert outcomes == {True, False}


class Pickled:
    pass


def pickled(fields):
    instance = Pickled()
    vars(instance).update({str(key): value for key, value in fields.items()})
    return instance


MEANINGFUL_KEYS = (
    "state param_groups params param_names lr betas eps amsgrad decoupled_weight_decay step exp_avg epoch weight "
    "bias model "
    "optimizer ema rng _modules _parameters _buffers last_epoch base_lrs scale growth_factor zero_stage "
    "base_optimizer_state "
    "shadow_params checkpoint_doctor format_version sections parameter_names per_rank __checkpoint_doctor__ value"
)
KEYS = st.sampled_from([*MEANINGFUL_KEYS.split(), 0, 1, None, (1,)])
ODD_VALUES = st.recursive(
    st.sampled_from(
        [
            None,
            0,
            1,
            -1,
            True,
            2**200,
            float("nan"),
            "model",
            "optimizer",
            "set",
            b"",
            (),
            torch.ones(1),
            torch.ones(2, 2),
            torch.tensor(1.0),
        ]
    ),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(KEYS, inner, max_size=4)
        | st.dictionaries(KEYS, inner, max_size=3).map(pickled)
    ),
    max_leaves=6,
)


def slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from slots(node[key])


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200)
@given(
    changes=st.lists(st.tuples(st.integers(0, 10**6), st.none() | KEYS, ODD_VALUES), min_size=1, max_size=3),
    own=st.booleans(),
)
def test_odd_values_in_the_right_places_raise_only_our_errors(path, changes, own):
    def build():
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}

    save_checkpoint(path, **build(), extras={"tags": {1}})
    content = torch.load(path, weights_only=True)
    if not own:
        del content["checkpoint_doctor"], content["rng"][0]["numpy"]
    for number, key, value in changes:
        places = list(slots(content))
        container, old_key = places[number % len(places)]
        container[key if key and isinstance(container, dict) else old_key] = copy.deepcopy(value)
    torch.save(content, path)
    fuzz_reader.check(b"\0" + path.read_bytes(), path.parent)
    objects = build()
    before = copy.deepcopy(objects["model"])
    try:
        safe_resume(path, **objects, placement="late")
    except CheckpointError as error:
        assert "overwritten" in str(error) or torch.equal(before.weight, objects["model"].weight)
