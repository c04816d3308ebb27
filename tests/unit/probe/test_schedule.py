"""Which steps are sampled, given what the counters show."""

import pytest
from recordings import a_step

from checkpoint_doctor.probe.recorder.schedule import Schedule

GIB = 2**30


def sampled(figures, on_cpu=False, last_step=None, seconds=1e6):
    """Of 200 steps, those with a census and those with a split. By default a census uses up the optional time."""
    schedule, censuses, splits = Schedule(last_step), [], [1]
    for step in range(1, 201):
        steady = {"step": step, "phases": {}, "allocated_bytes": GIB, "peak_reserved_bytes": GIB, "host_bytes": GIB}
        schedule.note_step(a_step(**steady | figures(step)), on_cpu, step in splits)
        if schedule.wants_census(saw_growth=False):
            schedule.note_census(seconds)
            censuses.append(step)
        if schedule.splits_next_step(saw_growth=False):
            splits.append(step + 1)
    return censuses, splits


def test_a_steady_run_on_cuda_is_left_alone_until_its_last_step():
    assert sampled(lambda _: {}, last_step=200) == ([2, 4, 200], [1, 2, 3, 200])


def test_an_optional_census_is_taken_only_if_it_fits_in_the_time_left():
    def varying(step):
        return {"phases": {"forward": step}} if step <= 7 else {}

    assert sampled(varying, seconds=0.015)[0] == [2, 4, 8]
    assert sampled(varying, seconds=0.0045)[0] == [2, 3, 4, 5, 8]


def test_a_steady_run_on_cuda_gets_no_optional_census_however_cheap():
    assert sampled(lambda _: {}, seconds=0)[0] == [2, 4]


def test_the_cpu_has_no_counters_to_show_that_it_is_steady():
    assert sampled(lambda _: {}, on_cpu=True) == ([2, 4, 8, 16, 32, 64, 128], [1, 2, 3, 4, 8, 16, 32, 64, 128])


@pytest.mark.parametrize(
    "change", [{"phases": {"optimizer": GIB}}, {"peak_reserved_bytes": 2 * GIB}, {"host_bytes": GIB + 2**22}]
)
def test_any_change_brings_a_sample(change):
    assert sampled(lambda step: change if step == 40 else {}) == ([2, 4, 64], [1, 2, 3, 64])


@pytest.mark.parametrize("figure", ["host_bytes", "allocated_bytes"])
def test_a_large_rise_is_sampled_at_once(figure):
    censuses, _ = sampled(lambda step: {figure: 2 * GIB} if step == 40 else {}, on_cpu=True)
    assert 40 in censuses


def test_rising_memory_is_followed_closely():
    censuses, _ = sampled(lambda step: {"allocated_bytes": GIB + 512 * max(0, step - 69)})
    assert censuses == [2, 4, 70, 88, 110, 128, 160, 200]
    _, splits = sampled(lambda step: {"allocated_bytes": GIB * max(1, step - 68)})
    assert splits == [1, 2, 3, 71, 89, 112, 140, 175]
