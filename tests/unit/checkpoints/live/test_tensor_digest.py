"""The digest sees every change, and depends on nothing but the values."""

import random

import numpy
import pytest
import torch

from checkpoint_doctor.checkpoints.tensors import digests
from checkpoint_doctor.checkpoints.tensors.digests import digest, digest_of_bytes
from checkpoint_doctor.probe import budgets
from checkpoint_doctor.probe.state.values import Describer

NAMES = (
    "bool uint8 int8 int16 int32 int64 float8_e4m3fn float8_e5m2 float16 bfloat16 float32 float64 complex64 complex128"
)
DTYPES = [getattr(torch, name) for name in NAMES.split()]
# Below a row, whole rows, rows and a rest, and several pieces.
SIZES = [2, 2**6, 2**12, 2**14, 2**14 + 3, 2**19]


def random_values(size, dtype, device):
    numbers = torch.rand(size, dtype=torch.float64, generator=torch.Generator().manual_seed(size))
    return (numbers > 0.5 if dtype == torch.bool else 1 + 100 * numbers).to(dtype).to(device)


def rows_of_bytes(tensor):
    return tensor.view(torch.uint8).view(len(tensor), -1)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_flipped_bits_signs_and_swaps_are_seen(device, dtype, size):
    draw, tensor = random.Random(size), random_values(size, dtype, device)
    data, seen = rows_of_bytes(tensor), [digest(tensor)]
    bits = range(1 if dtype == torch.bool else 8 * dtype.itemsize)
    # Each bit of one element, and then the same bit of all elements. The last one is the sign.
    for bit in bits if size < 2**19 else {bits[0], bits[-1]}:
        for rows in (draw.randrange(size), slice(None)):
            data[rows, bit // 8] ^= 1 << bit % 8
            seen.append(digest(tensor))
            data[rows, bit // 8] ^= 1 << bit % 8
    assert len(set(seen)) == len(seen)
    for distance in (2**power for power in range(size.bit_length() - 1)):
        one = draw.randrange(size - distance)
        pair = [one, one + distance]
        data[pair] = data[pair[::-1]]
        assert (digest(tensor) == seen[0]) == torch.equal(*data[pair])
        data[pair] = data[pair[::-1]]
    assert digest(tensor) == seen[0]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_constant_tensors_of_each_size_differ(device, dtype):
    filled = [torch.full((2**power,), number, device=device) for power in range(21) for number in (1, -1, 2)]
    found = {digest(tensor.to(dtype)) for tensor in filled}
    assert len(found | {digest(torch.zeros(512, 1024, dtype=dtype, device=device))}) == len(filled) + 1


def test_no_two_columns_have_keys_that_a_swap_or_two_signs_could_cancel():
    keys = numpy.frombuffer(digests._KEYS, "<u8").tolist()
    assert all(key % 2 for key in keys)
    assert len({sign * key % 2**33 for key in keys for sign in (1, -1)}) == 2 * len(keys)


def test_the_value_is_the_one_that_recordings_hold(device):
    assert digest(torch.arange(2**22 + 5, device=device, dtype=torch.int32)) == 0x440974D0E1E914A2


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_gpu_gives_the_value_of_the_cpu_for_any_bits(dtype):
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(2 if dtype == torch.bool else 256, (3 * 2**22 + 48,), dtype=torch.uint8, generator=generator)
    assert digest(data.view(dtype).cuda()) == digest(data.view(dtype))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_large_tensor_needs_little_device_memory(dtype):
    tensor = torch.ones(2**14, 2**13, dtype=dtype, device="cuda").t()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    digest(tensor)
    assert torch.cuda.max_memory_allocated() - before < 64 * 2**20
    assert torch.cuda.memory_allocated() == before


def test_strides_cuts_and_a_cast_that_loses_nothing_do_not_count(device):
    tensor = random_values(3 * 700 * 501, torch.bfloat16, device).view(3, 700, 501)
    for view in (tensor.permute(2, 0, 1), tensor[:1, :, ::2], tensor[:, :1].expand(-1, 300, -1), tensor[0, 0, 1]):
        assert digest(view) == digest(view.float().contiguous()) == digest(view, on_host=True)
    data = tensor.view(-1).view(torch.uint8)[1:]
    assert digest_of_bytes(data.split(10_001), len(data)) == digest(data.clone()) == digest(data)


ARRAYS = [
    "bool",
    "int64",
    "uint16",
    "float16",
    "float64",
    ">f4",
    "complex64",
    "longdouble",
    "U3",
    "M8[s]",
    "i4,f4",
    "O",
]


@pytest.mark.parametrize("dtype", ARRAYS)
def test_the_last_element_of_an_array_counts(dtype):
    arrays = [numpy.zeros((40, 30), dtype).T for _ in range(3)]
    arrays[2][-1, -1] = 1
    first, same, other = (Describer(False).describe(array, "").digest for array in arrays)
    assert first == same != other


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (numpy.array([2**60, 0]), numpy.array([2**60 + 1, 0])),
        (numpy.zeros(2**22 + 1, "uint8"), numpy.append(numpy.zeros(2**22, "uint8"), numpy.uint8(1))),
        ("x" * 300 + "a" + "x" * 300, "x" * 300 + "b" + "x" * 300),
        ([0] * 20_000, [0] * 20_001),
    ],
    ids=["large integers", "a long array", "a long text", "a long list"],
)
def test_large_values_are_told_apart(one, other):
    assert Describer(False).describe(one, "").digest != Describer(False).describe(other, "").digest


@pytest.mark.parametrize("make", [numpy.ones, torch.ones])
def test_a_value_that_is_read_only_in_part_says_so(monkeypatch, make):
    monkeypatch.setattr(budgets, "LOOSE_BYTES", 1000)
    monkeypatch.setattr(budgets, "FIRST_ELEMENTS", 10)
    small, large = (Describer(False).describe_loose(make((rows, 20)), "") for rows in (2, 50))
    assert (small.is_partial, large.is_partial, large.shape) == (None, True, [50, 20])
