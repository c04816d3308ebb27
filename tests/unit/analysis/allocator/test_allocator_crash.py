"""Explaining real out-of-memory snapshots, and the data for charts."""

import pickle

import pytest
from allocator_samples import FOLDER, MIB, event, own_segment, runs, snapshot_of, trace

from checkpoint_doctor.analysis.allocator import explain, from_snapshot, peak, read_snapshot, segments_at, timeline

# What record.py held these runs to.
LIMIT = 440 * MIB


def explained(name, limit_bytes=None):
    return explain(read_snapshot(FOLDER / f"{name}.pickle", limit_bytes=limit_bytes))


def loaded(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("limit_bytes", [None, LIMIT])
@pytest.mark.parametrize(
    ("name", "cause", "expandable_fits"),
    [
        ("fragmented", "fragmentation", True),
        ("bare", "fragmentation", True),
        ("filled", "tensors", False),
        ("filled-expandable", "tensors", False),
    ],
)
def test_the_cause_and_whether_expandable_segments_cure_it(name, cause, expandable_fits, limit_bytes):
    explanation = explained(name, limit_bytes)
    assert explanation.cause == cause
    assert explanation.expandable_fits == expandable_fits


def test_the_missing_memory_is_what_the_real_run_needed_more():
    fitted_from = min(limit for limit, fitted, _ in runs("crashes")["fragmented"]["outcomes"] if fitted)
    assert LIMIT + explained("fragmented", LIMIT).failure.missing_bytes == fitted_from * MIB


def test_the_need_with_expandable_segments_is_the_real_one():
    failed = max(limit for limit, fitted, _ in runs("crashes-expandable")["fragmented"]["outcomes"] if not fitted)
    assert failed < explained("fragmented").expandable_needed_bytes / MIB <= failed + 10


def test_the_line_that_pins_segments_is_named():
    (pin,) = explained("fragmented").pins
    assert pin.line.rpartition("/")[2] == "record.py:92"
    assert len(pin.blocks) == 4
    assert pin.stranded_bytes == 280 * MIB


def test_a_full_card_shows_its_own_limit():
    snapshot = loaded("fragmented")
    next(entry for entry in snapshot["device_traces"][0] if entry["action"] == "oom")["device_free"] = 40 * MIB
    assert explain(from_snapshot(snapshot)).limit_bytes == LIMIT


def test_a_snapshot_without_segments_is_explained_alike():
    snapshot = loaded("fragmented")
    del snapshot["segments"], snapshot["allocator_settings"]
    assert explain(from_snapshot(snapshot)) == explained("fragmented")


@pytest.mark.parametrize("name", ["wrapped", "wrapped-expandable", "late", "late-expandable", "graph"])
def test_the_layout_at_the_end_is_the_snapshots_own(name):
    recorded = read_snapshot(FOLDER / f"{name}.pickle")
    ours = [
        (segment.address, segment.nbytes, [block.address for block in segment.blocks])
        for segment in segments_at(recorded, len(recorded.events))
    ]
    torchs = [
        (
            segment["address"],
            segment["total_size"],
            [b["address"] for b in segment["blocks"] if b["state"] != "inactive"],
        )
        for segment in loaded(name)["segments"]
    ]
    assert ours == sorted(torchs)


def test_a_cut_history_is_measured_but_not_forecast():
    explanation = explained("wrapped", 500 * MIB)
    assert explanation.reserved_bytes == 434 * MIB
    assert explanation.needed_bytes is None


def test_a_cut_history_without_segments_names_no_cause():
    explanation = explain(from_snapshot({"device_traces": loaded("wrapped")["device_traces"]}))
    assert not explanation.complete
    assert explanation.cause == "unknown"


def test_a_snapshot_without_history_shows_its_segments():
    explanation = explain(from_snapshot({"segments": loaded("fragmented")["segments"]}))
    assert explanation.reserved_bytes == 400 * MIB
    assert explanation.stranded_bytes == 280 * MIB


def test_free_pages_of_an_expandable_segment_are_not_stranded():
    segment = {"address": 0, "total_size": 100 * MIB, "is_expandable": True, "blocks": [{"size": 30 * MIB}]}
    assert explain(from_snapshot({"segments": [segment]})).stranded_bytes == 10 * MIB


def test_an_error_that_the_program_caught_is_marked():
    events = [*own_segment(100, 40), event("oom", 0, 500), *own_segment(200, 20)]
    assert explain(from_snapshot(snapshot_of(events))).failure.caught


def test_without_an_error_the_peak_is_explained():
    real = runs("transformer-expandable")["fresh"]["peak_allocated_mib"]
    assert explain(trace("transformer-expandable", "fresh")).tensor_bytes // MIB == real


def test_a_timeline_is_bounded():
    assert len(timeline(trace("transformer", "fresh"), most_points=30)) <= 30


def test_a_short_timeline_keeps_the_peak():
    recorded = trace("transformer", "fresh")
    assert max(point.tensor_bytes for point in timeline(recorded, most_points=30)) == peak(recorded).tensor_bytes
