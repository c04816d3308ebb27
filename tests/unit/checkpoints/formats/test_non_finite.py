"""NaN and Inf are told by their bits."""

import pytest
import torch

from checkpoint_doctor.checkpoints.formats.non_finite import is_all_finite


@pytest.mark.parametrize("big_endian", [False, True])
@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16", "float8_e5m2"])
def test_either_sign_is_found_and_the_largest_numbers_are_finite(dtype, big_endian):
    kind = getattr(torch, dtype)
    largest = torch.finfo(kind).max

    def judged(*numbers):
        rows = torch.tensor(numbers, dtype=torch.float64).to(kind).view(torch.uint8).view(len(numbers), -1)
        return is_all_finite((rows.flip(1) if big_endian else rows).numpy().tobytes(), dtype, big_endian)

    assert judged(largest, -largest, 0.0, -0.0)
    for value in (torch.inf, -torch.inf, torch.nan, -torch.nan):
        assert not judged(value)
        assert not judged(largest, value, -largest)
