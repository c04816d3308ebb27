"""Resumes late on a filesystem with reflinks, and saves over the file before the first step."""

import os
import shutil
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent.parent))
from support import assert_same, flip_byte, plain_save, trained, untrained

from checkpoint_doctor import CheckpointError, safe_resume

path = Path(sys.argv[1], "last.pt")
first, second = trained(width=2**17), untrained(width=2**17)
plain_save(path, *first)
os.sync()
used = shutil.disk_usage(path.parent).used
resumed = safe_resume(path, *second, placement="late")
assert shutil.disk_usage(path.parent).used - used < path.stat().st_size // 10

flip_byte(path, first[1].state[first[0][0].weight]["exp_avg"])
with pytest.raises(CheckpointError, match=r"exp_avg does not match its checksum.*Nothing was changed"):
    safe_resume(path, *untrained(width=2**17), placement="late")
plain_save(path, *untrained())
assert_same(first, second)
print(resumed.placement_reason)
