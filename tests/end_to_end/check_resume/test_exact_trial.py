"""check-resume recommends `run --exact` only where a trial under it was exact."""

import pytest
from small_loops import check_script

SHUFFLED = """
loader = torch.utils.data.DataLoader(data, batch_size=4, shuffle=True)
if resuming:
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"]); optimizer.load_state_dict(saved["optimizer"])
for epoch in range(resuming, 3):
    for batch in loader: step(batch + SHIFT)
    if epoch == 0: save()
"""


@pytest.fixture
def no_trial_of_run_exact():
    pass


@pytest.mark.parametrize(("shift", "helps"), [("0", True), ("resuming", False)])
def test_lost_random_numbers(replayed, shift, helps):
    result, _ = check_script(replayed, SHUFFLED.replace("SHIFT", shift))
    assert (result.exact, result.lost[0].kind) == (False, "rng")
    assert any("run --exact" in item.fix for item in result.findings) is helps
    assert ("\n    ckpt-doctor run --exact -- python" in str(result)) is helps
    assert ("was not enough" in " ".join(result.notes)) is not helps
