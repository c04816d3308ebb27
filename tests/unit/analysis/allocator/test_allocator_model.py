"""The model against what a real allocator did: the self-check, runs under a limit, and the need."""

import tracemalloc
from dataclasses import replace

import pytest
from allocator_samples import FOLDER, MIB, event, names, need_mib, own_segment, requests, runs, snapshot_of, trace

from checkpoint_doctor.analysis import allocator
from checkpoint_doctor.analysis.allocator import ReplayError, find_need, from_snapshot, read_snapshot, replay, verify

PATTERNS = [(file, name) for file, name in names("patterns*") + names("crashes*") if "+pressure" not in name]
PRESSED = [(file, name) for file, name in names("patterns*") if "+pressure" in name]


@pytest.mark.parametrize(("file", "name"), PATTERNS + names("transformer*") + names("convolutions"))
def test_peak_reserved_is_the_real_one(file, name):
    assert replay(requests(file, name)).peak_reserved_bytes == runs(file)[name]["peak_reserved_mib"] * MIB


@pytest.mark.parametrize(
    ("file", "name"), [run for run in PATTERNS + names("transformer*") if run[1] != "record-stream"]
)
def test_a_run_fits_under_exactly_the_limits_that_it_really_fitted_under(file, name):
    real = {limit: fitted for limit, fitted, _ in runs(file)[name]["outcomes"]}
    assert {limit: replay(requests(file, name), limit * MIB).fits for limit in real} == real


@pytest.mark.parametrize("file", ["patterns", "patterns-expandable"])
def test_with_record_stream_the_need_is_not_too_low(file):
    """When a shared block is freed depends on timing, so these runs do not repeat exactly."""
    failed = [limit for limit, fitted, _ in runs(file)["record-stream"]["outcomes"] if not fitted]
    assert need_mib(requests(file, "record-stream")) >= 0.995 * (max(failed) + 2)


@pytest.mark.parametrize(("file", "name"), PRESSED)
def test_a_run_under_pressure_gives_the_need_of_the_run_without(file, name):
    assert need_mib(requests(file, name)) == need_mib(requests(file, name.removesuffix("+pressure")))


@pytest.mark.parametrize(("file", "name"), names("transformer*"))
def test_a_transformers_need_is_within_one_percent(file, name):
    assert need_mib(requests(file, name)) == pytest.approx(runs(file)[name]["smallest_cap_mib"], rel=0.01)


@pytest.mark.parametrize(("file", "name"), names("convolutions"))
def test_a_convolutional_models_need_is_not_too_low(file, name):
    assert need_mib(requests(file, name)) >= 0.995 * runs(file)[name]["smallest_cap_mib"]


@pytest.mark.parametrize("file", ["patterns", "patterns-max-split", "patterns-expandable"])
def test_the_need_is_just_above_the_highest_limit_that_fails(file):
    one_order = replace(requests(file, "another-seed"), ranks={})
    highest_failing = max(limit for limit in range(350, 600, 2) if not replay(one_order, limit * MIB).fits)
    assert need_mib(one_order) == highest_failing + 2


@pytest.fixture
def fits_in_an_island():
    """A limit under 220 MiB frees the first segment early. A higher one keeps it, and a small tensor then pins it."""
    events = [*own_segment(100, 100), event("free_completed", 100, 100), *own_segment(300, 120)]
    events += [event("alloc", 100, 12), event("free_completed", 300, 120), *own_segment(500, 160)]
    return verify(from_snapshot(snapshot_of(events)))


def test_fitting_under_one_limit_does_not_mean_fitting_under_a_higher_one(fits_in_an_island):
    assert [replay(fits_in_an_island, limit * MIB).fits for limit in (170, 180, 240, 260)] == [False, True, False, True]


def test_the_need_lies_above_an_island(fits_in_an_island):
    assert need_mib(fits_in_an_island) == 260


def test_a_search_with_little_effort_says_that_it_skipped_limits():
    assert find_need(requests("patterns-max-split", "one-stream"), effort=0).skipped_bytes > 0


def test_a_search_with_little_effort_still_ends_at_an_edge():
    few = replace(requests("patterns-max-split", "one-stream"), ranks={})
    needed = find_need(few, effort=0).needed_bytes
    assert not replay(few, needed - 1).fits
    assert replay(few, needed).fits


@pytest.mark.parametrize(("taken", "oldest_first"), [(100, False), (300, True)])
def test_the_trace_shows_how_ties_are_broken(taken, oldest_first):
    events = [*own_segment(300, 40), *own_segment(100, 40)]
    events += [event("free_completed", 300, 40), event("free_completed", 100, 40), event("alloc", taken, 40)]
    assert verify(from_snapshot(snapshot_of(events))).oldest_first is oldest_first


def test_under_pressure_a_block_that_waits_for_a_stream_is_given_back():
    events = [*own_segment(100, 40), event("free_requested", 100, 40), *own_segment(200, 40)]
    assert find_need(verify(from_snapshot(snapshot_of(events)))) == allocator.Need(40 * MIB, 80 * MIB, 0)


@pytest.mark.parametrize(("retries", "reserved_mib"), [(None, 100), (0, 60)])
def test_retries_tell_empty_cache_at_the_peak_from_pressure(retries, reserved_mib):
    events = [*own_segment(100, 40), event("free_completed", 100, 40), event("segment_free", 100, 40)]
    recorded = from_snapshot(snapshot_of([*events, *own_segment(200, 60)]), retries=retries)
    assert replay(verify(recorded)).peak_reserved_bytes == reserved_mib * MIB


@pytest.mark.parametrize(("later", "needed_mib"), [([], 540), (own_segment(200, 20), 60)])
def test_a_failed_request_is_needed_unless_the_program_went_on_without_it(later, needed_mib):
    events = [*own_segment(100, 40), event("oom", 0, 500), *later]
    assert need_mib(verify(from_snapshot(snapshot_of(events)))) == needed_mib


def test_a_history_that_begins_after_the_model_is_built_counts_the_model():
    assert replay(verify(read_snapshot(FOLDER / "late.pickle"))).peak_reserved_bytes == 704 * MIB


@pytest.mark.parametrize(
    ("file", "reason"),
    [("graph", "CUDA graphs"), ("wrapped", "cut"), ("wrapped-expandable", "cut"), ("late-expandable", "cut")],
)
def test_a_real_snapshot_that_cannot_be_replayed_says_why(file, reason):
    with pytest.raises(ReplayError, match=reason):
        verify(read_snapshot(FOLDER / f"{file}.pickle"))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"garbage_collection_threshold": 0.6}, "garbage_collection_threshold"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend: cudaMallocAsync"}, "cudaMallocAsync"),
        ({"max_split_size": 5}, "does not accept"),
    ],
)
def test_settings_that_are_not_modelled_are_refused(settings, reason):
    with pytest.raises(ReplayError, match=reason):
        verify(from_snapshot(snapshot_of(own_segment(100, 40), allocator_settings=settings)))


@pytest.mark.parametrize("file", ["max-split", "non-split", "roundup", "large-segment"])
def test_settings_that_were_not_saved_fail_the_self_check(file):
    with pytest.raises(ReplayError, match="at event"):
        verify(from_snapshot(snapshot_of(runs(f"patterns-{file}")["one-stream"]["events"])))


def test_a_history_without_its_start_or_segments_is_refused():
    with pytest.raises(ReplayError, match="cut"):
        verify(from_snapshot(snapshot_of(runs("patterns")["one-stream"]["events"][200:])))


def test_a_full_ring_buffer_is_refused():
    with pytest.raises(ReplayError, match="only the last 2 events"):
        verify(from_snapshot(snapshot_of(own_segment(100, 40)), max_entries=2))


def test_a_history_with_a_gap_is_refused():
    whole = trace("patterns", "one-stream")
    with pytest.raises(ReplayError):
        verify(replace(whole, events=[*whole.events[:100], *whole.events[140:]]))


def test_the_models_memory_follows_the_live_blocks():
    cache = requests("patterns", "one-stream").new_cache()
    tracemalloc.start()
    for allocation in range(5000):
        cache.allocate(allocation, 512 * (1 + allocation % 100), 1, 2**40)
        cache.free(allocation - 10)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 50_000


@pytest.mark.cuda
def test_this_gpus_allocator_is_reproduced():
    import torch

    torch.cuda.empty_cache()
    torch.cuda.memory._record_memory_history(context=None)
    try:
        before = allocator.event_count(torch.cuda.memory_stats())
        blocks = [torch.empty(size * 700_001, dtype=torch.uint8, device="cuda") for size in range(1, 90)]
        del blocks[::2]
        blocks += [torch.empty(size * 500_003, dtype=torch.uint8, device="cuda") for size in range(1, 140)]
        count = allocator.event_count(torch.cuda.memory_stats())
        recorded = from_snapshot(torch.cuda.memory._snapshot(), 0, marks=[("before", before)], count=count)
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert replay(verify(recorded)).peak_reserved_bytes == torch.cuda.memory_reserved()
