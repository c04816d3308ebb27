"""The zip that a save writes, against torch.save and Python's own zip reader."""

import gzip
import io
import os
import threading
import warnings
import zipfile

import pytest
import torch
from support import MIB, assert_same, trained, untrained

from checkpoint_doctor import CheckpointError, inspect_checkpoint, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.formats import zip_layout
from checkpoint_doctor.checkpoints.save import zip_writer
from checkpoint_doctor.checkpoints.save.pickling import Record
from checkpoint_doctor.checkpoints.tensors import reading
from checkpoint_doctor.checkpoints.threads import share

both_ways = pytest.mark.parametrize("background", [False, True])


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Tiny tensors then take the path of huge ones, on several threads."""
    monkeypatch.setattr(reading, "CHUNK_BYTES", 128)
    monkeypatch.setattr(reading, "thread_count", lambda most: min(most, 3))
    monkeypatch.setattr(zip_writer, "_SMALL_BYTES", 32)
    monkeypatch.setattr(zip_writer, "_SYNC_EVERY_BYTES", 4096)


def save(*arguments, **options):
    if future := save_checkpoint(*arguments, **options):
        future.result()


def every_kind(device):
    torch.manual_seed(0)
    base, numbers = torch.randn(12, 20, device=device), torch.randn(50, dtype=torch.complex64, device=device)
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    dtypes += [torch.float16, torch.bfloat16, torch.float64, torch.complex128, torch.float8_e4m3fn]
    # In older versions torch.save refuses these too.
    dtypes += [torch.uint16, torch.uint32, torch.uint64] if torch.__version__ >= "2.11" else []
    raw = torch.randint(2, (320,), dtype=torch.uint8, device=device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {
            "base": base,
            "again": base,
            "views": (base.T, base[3:5, ::2], base[0].expand(4, 20)),
            "dtypes": [raw.clone().view(dtype) for dtype in dtypes],
            "conjugated": numbers.conj(),
            "negated": numbers.clone().conj().imag,
            "scalar": torch.tensor(3.5, device=device),
            "empty": torch.empty(0, 3, device=device),
            "parameter": torch.nn.Parameter(base.clone()),
            "needs_grad": base.clone().requires_grad_(),
            "coo": base.relu().to_sparse(),
            "csr": base.relu().to_sparse_csr(),
            "csc": base.relu().to_sparse_csc(),
            "quantized": torch.quantize_per_tensor(base.cpu(), 0.1, 3, torch.qint8),
            "by_channel": torch.quantize_per_channel(
                base.cpu(), torch.ones(12), torch.zeros(12).long(), 0, torch.qint8
            ),
        }


@both_ways
@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_torch_loads_every_kind_of_tensor(path, device, background, mmap):
    tensors = every_kind(device)
    save(path, extras=tensors, background=background)
    loaded = torch.load(path, weights_only=True, mmap=mmap)
    assert_same(tensors, {key: loaded[key] for key in tensors})
    assert [view.stride() for view in loaded["views"]] == [view.stride() for view in tensors["views"]]
    assert {view.untyped_storage().data_ptr() for view in loaded["views"]} == {loaded["base"].data_ptr()}
    assert loaded["again"] is loaded["base"]
    assert type(loaded["parameter"]) is torch.nn.Parameter
    assert loaded["needs_grad"].requires_grad
    assert loaded["coo"].is_coalesced()


@both_ways
def test_a_meta_tensor_stays_one(path, background):
    save(path, extras={"meta": torch.empty(3, device="meta")}, background=background)
    assert torch.load(path, weights_only=True)["meta"].is_meta


@pytest.mark.filterwarnings("ignore")
def test_its_records_are_those_of_torch_save():
    ours, theirs, tensors = io.BytesIO(), io.BytesIO(), every_kind("cpu")
    zip_writer.write_values(ours, [tensors], zip_writer.Writing())
    torch.save(tensors, theirs)
    with zipfile.ZipFile(ours) as written, zipfile.ZipFile(theirs) as expected:
        names = [name for name in expected.namelist() if not name.startswith("archive/.")]
        records = {name: expected.read(name) for name in names}
        assert {name: written.read(name) for name in written.namelist()} == records


def test_every_way_of_writing_gives_the_same_bytes(tmp_path, device):
    pair, in_memory = trained(device), io.BytesIO()
    save(tmp_path / "threads.pt", *pair)
    save(tmp_path / "background.pt", *pair, background=True)
    save(in_memory, *pair)
    assert (tmp_path / "threads.pt").read_bytes() == in_memory.getvalue()
    assert (tmp_path / "background.pt").read_bytes() == in_memory.getvalue()


def test_the_checksums_are_right_and_are_checked(path):
    save(path, *trained(width=64))
    with zipfile.ZipFile(path) as written:
        assert written.testzip() is None
    assert "checksum-mismatch" not in {finding.code for finding in inspect_checkpoint(path, verify=True).findings}


def test_a_record_past_4_gib_and_those_after_it(path):
    """The large record is a hole in the file, so this takes no time and no disk."""
    large = torch.empty(2**30 + 16, device="meta")
    records = zip_writer.records_of({"first": [torch.empty(1)], "after": [torch.arange(5)]})
    records.insert(2, Record("data/large", reading.Run(large.untyped_storage(), 0, large.nbytes), crc32=1))
    with open(path, "wb") as file:
        for part in zip_layout.zip_parts(records):
            if part is records[2]:
                file.seek(part.nbytes, os.SEEK_CUR)
            elif isinstance(part, Record):
                zip_writer._write_data(file, part, reading.Reader(memoryview(bytearray(128))))
            else:
                file.write(part)
    with zipfile.ZipFile(path) as written:
        assert written.getinfo("archive/data/large").file_size == large.nbytes
        assert written.read("archive/data/1") == torch.arange(5).numpy().tobytes()
    assert torch.load(path, weights_only=True)["after"][0].tolist() == [0, 1, 2, 3, 4]
    assert safe_resume(path).extras["after"][0].tolist() == [0, 1, 2, 3, 4]


class Trickle(io.RawIOBase):
    """Takes a few bytes at a time, as a pipe may."""

    def __init__(self):
        self.taken = bytearray()

    def writable(self):
        return True

    def write(self, data):
        self.taken += data[:50]
        return min(len(data), 50)


def test_open_files_of_any_kind(tmp_path, path):
    pair, trickle = trained(), Trickle()
    save(path, *pair)
    save(trickle, *pair)
    with gzip.open(tmp_path / "packed", "wb") as packed:
        save(packed, *pair, background=True)
    (tmp_path / "appended").write_bytes(b"before")
    with open(tmp_path / "appended", "ab") as appended:
        save(appended, *pair)
        assert (tmp_path / "appended").read_bytes() == b"before" + path.read_bytes()
    assert trickle.taken == path.read_bytes()
    assert gzip.decompress((tmp_path / "packed").read_bytes()) == path.read_bytes()


@pytest.mark.parametrize("mode", ["w", "rb"])
def test_a_file_that_is_not_open_for_writing_bytes_is_refused(path, mode):
    path.touch()
    with open(path, mode) as file, pytest.raises(CheckpointError, match="open for writing bytes"):
        save(file, *untrained())
    with pytest.raises(CheckpointError, match="is closed"):
        save(file, *untrained())


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_an_open_file_that_cannot_be_written_says_why():
    with open("/dev/full", "wb", buffering=0) as full, pytest.raises(CheckpointError, match="No space left"):
        save(full, *untrained())


def test_an_interrupt_waits_for_the_other_threads():
    started, done, main = threading.Event(), [], threading.current_thread()

    def work(tasks):
        if threading.current_thread() is main:
            started.wait()
            raise KeyboardInterrupt
        for task in tasks:
            started.set()
            threading.Event().wait(0.05)
            done.append(task)

    with pytest.raises(KeyboardInterrupt):
        share(range(100), work, 2)
    assert 1 <= len(done) < 100


def test_it_writes_alone_where_python_refuses_threads(path, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    first, second = trained(), untrained()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        save(path, *first)
    safe_resume(path, *second)
    assert_same(first, second)


@both_ways
@pytest.mark.cuda
def test_nothing_is_allocated_on_the_gpu(path, monkeypatch, background):
    monkeypatch.setattr(reading, "CHUNK_BYTES", MIB)
    pair, tensors = trained("cuda", width=2**16), every_kind("cuda")
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    save(path, *pair, extras=tensors, background=background)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@both_ways
@pytest.mark.cuda
def test_it_waits_for_work_that_is_queued_on_the_callers_stream(path, monkeypatch, background):
    monkeypatch.setattr(reading, "CHUNK_BYTES", MIB)
    with torch.cuda.stream(torch.cuda.Stream()):
        values = torch.zeros(4 * MIB, device="cuda")
        torch.cuda._sleep(200_000_000)
        values.fill_(1)
        save(path, extras={"values": values}, background=background)
    assert torch.load(path, weights_only=True)["values"].min() == 1
