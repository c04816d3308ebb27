"""The reader against torch.load."""

import io
import mmap
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import assert_same, net, rezip

from checkpoint_doctor import inspect_checkpoint, safe_resume
from checkpoint_doctor.checkpoints.formats.reader import read_index
from checkpoint_doctor.checkpoints.formats.weights_only import refusals
from checkpoint_doctor.checkpoints.resume.loader import Loader
from checkpoint_doctor.checkpoints.storage import file_bytes
from checkpoint_doctor.checkpoints.tensors import transfer
from checkpoint_doctor.probe.tensors import storages_in

DTYPES = [
    getattr(torch, name)
    for name in ["float32", "float64", "float16", "bfloat16", "int64", "int16", "uint8", "bool", "complex64"]
]
VIEWS = [
    lambda tensor: tensor,
    lambda tensor: tensor.permute(list(reversed(range(tensor.dim())))),
    lambda tensor: tensor[1:] if tensor.dim() else tensor,
    lambda tensor: tensor[..., ::2] if tensor.dim() else tensor,
    lambda tensor: tensor.expand(3, *tensor.shape),
    lambda tensor: tensor.conj(),
    lambda tensor: torch.nn.Parameter(tensor, requires_grad=False),
]


@st.composite
def views_of_one_storage(draw):
    shape = draw(st.lists(st.integers(0, 6), max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    dtype = draw(st.sampled_from(DTYPES))
    base = (torch.randn(shape, generator=generator, dtype=dtype if dtype.is_complex else None).abs() * 50).to(dtype)
    base = base * (1 + 2j) if dtype.is_complex else base
    return [view(base) for view in draw(st.lists(st.sampled_from(VIEWS), min_size=1, max_size=3))]


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(max_size=300)
TREES = st.recursive(
    SCALARS | views_of_one_storage(),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=5) | st.integers(), inner, max_size=4)
    ),
    max_leaves=10,
)


def load_all(path):
    return Loader(verify=True).load("", read_index(path).root)


@settings(max_examples=150)
@given(
    tree=TREES,
    protocol=st.integers(2, 5),
    container=st.sampled_from(["zip", "legacy", "stored", "deflated"]),
    chunk=st.sampled_from([16, 64, 2**20]),
)
def test_generated_checkpoints(tmp_path, monkeypatch, tree, protocol, container, chunk):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", chunk)
    monkeypatch.setattr(file_bytes, "CHUNK_BYTES", chunk)
    path = tmp_path / "any name.txt"
    torch.save(tree, path, pickle_protocol=protocol, _use_new_zipfile_serialization=container != "legacy")
    if container in ("stored", "deflated"):
        rezip(path, zipfile.ZIP_DEFLATED if container == "deflated" else zipfile.ZIP_STORED)
    expected = torch.load(path, weights_only=False)
    assert_same(expected, load_all(path))
    found = inspect_checkpoint(path, verify=True)
    assert found.storage_bytes == sum(storage.nbytes() for storage in storages_in(expected).values())
    assert not [item for item in found.findings if item.severity == "error"]


@pytest.mark.filterwarnings("ignore")
def test_every_kind_of_tensor(path):
    dense = torch.randn(4, 6).relu()
    saved = {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "bsr": dense.to_sparse_bsr((2, 2)),
        "per tensor": torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8),
        "per channel": torch.quantize_per_channel(
            dense, torch.rand(4) + 0.1, torch.zeros(4, dtype=torch.long), 0, torch.qint8
        ),
        "fp8": dense.to(torch.float8_e4m3fn),
        "negated": torch.randn(3, dtype=torch.complex64).conj().imag,
        "with attributes": torch.ones(2),
    }
    saved["with attributes"].note = "x"
    if torch.__version__ >= "2.6":
        saved["uint16"] = dense.to(torch.uint16)
    torch.save({**saved, "meta": torch.empty(10**6, 10**6, device="meta")}, path)
    loaded = load_all(path)
    assert loaded.pop("meta").is_meta
    assert_same(saved, loaded)
    kinds = {item.name: item.kind for item in inspect_checkpoint(path, tensors=True, verify=True).tensors}
    assert [kinds[name] for name in ("coo", "per channel", "meta", "fp8")] == ["sparse", "quantized", "meta", "dense"]


def test_safetensors(path):
    saved = {str(dtype): (torch.rand(3, 5) * 9).to(dtype) for dtype in [*DTYPES[:-1], torch.float8_e5m2]} | {
        "empty": torch.ones(0, 2)
    }
    save_file(saved, path, metadata={"format": "pt"})
    assert_same(saved, load_all(path))


def test_big_endian(path):
    saved = {"a": torch.randn(5), "b": torch.randn(2, dtype=torch.complex64), "step": torch.tensor(7.0)}
    torch.save(saved, path)
    rezip(
        path,
        change=lambda name, data: (
            b"big"
            if name.endswith("byteorder")
            else np.frombuffer(data, "u4").byteswap().tobytes()
            if "/data/" in name
            else data
        ),
    )
    assert_same(saved, torch.load(path, weights_only=True))
    assert_same(saved, load_all(path))
    assert inspect_checkpoint(path).step == 7


def test_without_checksums(path):
    if not hasattr(torch.serialization, "set_crc32_options"):
        pytest.skip("torch writes checksums always before 2.6")
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"weight": torch.ones(4)}, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert inspect_checkpoint(path, verify=True).verified == {"checked_bytes": 16, "bytes_without_checksum": 16}


class Sparse(io.FileIO):
    def write(self, data):
        return self.seek(len(data), os.SEEK_CUR) and len(data) if len(data) > 2**30 else super().write(data)


def test_past_4_gib(path):
    # Untouched pages and a sparse file: this takes neither memory nor disk.
    huge = torch.frombuffer(mmap.mmap(-1, 2**32 + 4096, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    model, again = net(), net(seed=1)
    with Sparse(path, "w") as file:
        torch.save({"huge": huge, "model": model.state_dict()}, file)
    assert safe_resume(path, again).skipped == ["huge"]
    assert_same(model, again)
    assert inspect_checkpoint(path).largest[0].bytes == 2**32 + 4096


def test_a_python_2_file(path):
    def text(value):
        return b"U" + bytes([len(value)]) + value

    storage = (
        b"(" + text(b"storage") + b"ctorch.cuda\nFloatStorage\n" + text(b"7") + text(b"cuda:0") + b"\x8a\x01\x02NtQ"
    )
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\x00\x8a\x01\x02\x85\x8a\x01\x01\x85tR"
    state = b"ccollections\nOrderedDict\n]](" + text("é.weight".encode()) + tensor + b"ea\x85R"
    pickles = [
        b"\x8a\x0a" + 0x1950A86A20F9469CFC6C.to_bytes(10, "little"),
        b"M\xe9\x03",
        b"}",
        state,
        b"]" + text(b"7") + b"a",
    ]
    path.write_bytes(
        b"".join(b"\x80\x02" + body + b"." for body in pickles)
        + (2).to_bytes(8, "little")
        + np.float32([1, 2]).tobytes()
    )
    assert_same(torch.load(path, "cpu", weights_only=False), load_all(path))
    assert inspect_checkpoint(path).devices == {"cuda:0": 8}


@pytest.mark.skipif(torch.__version__ < "2.6", reason="the list is that of torch 2.6 and later")
@pytest.mark.filterwarnings("ignore")
def test_we_know_what_weights_only_refuses(path):
    values = [
        1,
        b"a",
        b"",
        {1},
        frozenset(),
        1j,
        range(2),
        np.float32(1),
        np.ones(1),
        torch.Size([1]),
        torch.float16,
        torch.device("cpu"),
        bytearray(b"a"),
    ]
    values += [
        torch.ones(2).to_sparse(),
        torch.ones(1).to(torch.float8_e5m2),
        net(),
        torch.nn.Parameter(torch.ones(1)),
        torch.quantize_per_tensor(torch.ones(1), 1, 0, torch.qint8),
    ]
    for value, protocol in [*((value, 2) for value in values), (1, 4)]:
        torch.save({"value": value}, path, pickle_protocol=protocol)
        try:
            accepted = bool(torch.load(path, weights_only=True))
        except pickle.UnpicklingError:
            accepted = False
        assert accepted != bool(refusals(read_index(path))), value
