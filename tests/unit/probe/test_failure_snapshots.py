"""A failure after the history has ended is explained from the segments alone."""

import pickle

import pytest
from allocator_samples import FOLDER, MIB

from checkpoint_doctor.analysis.allocator import explain, from_snapshot
from checkpoint_doctor.probe.memory.allocator_history import with_failure

LIMIT = 440 * MIB


def explained(snapshot, **options):
    return explain(from_snapshot(snapshot, 0, limit_bytes=LIMIT, **options))


def facts(found):
    return found.cause, found.tensor_bytes, found.stranded_bytes, found.failure.missing_bytes


def test_the_segments_give_what_the_whole_history_gives():
    snapshot = pickle.loads((FOLDER / "fragmented.pickle").read_bytes())
    failure = next(entry for entry in reversed(snapshot["device_traces"][0]) if entry["action"] == "oom")
    late = explained(with_failure(snapshot, 0, failure["size"], failure["device_free"]), max_entries=1)
    assert facts(late) == facts(explained(snapshot))
    assert late.needed_bytes is None


@pytest.mark.parametrize("segment_mib", [2, 20, 22])
def test_the_request_asks_for_the_segment_that_was_lacking(segment_mib):
    trace = from_snapshot(with_failure({"segments": []}, 1, segment_mib * MIB, 0), 1)
    (failure,) = trace.events
    assert trace.settings.segment_bytes(failure.nbytes) == segment_mib * MIB
