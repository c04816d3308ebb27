import pytest
import replays


@pytest.mark.parametrize("name", replays.NAMES)
def test_a_real_runs_diagnosis_stays_as_it_was(name):
    """After a deliberate change, run `python tests/replays.py accept`, and read the diff."""
    assert replays.replay(name) == replays.case(name)["result"]
