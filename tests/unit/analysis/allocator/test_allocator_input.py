"""Getting a trace: from a snapshot, from its file, and from a recording's text."""

import base64
import contextlib
import os
import pickle
import random
import zlib
from dataclasses import replace

import pytest
from allocator_samples import FOLDER, MIB, event, own_segment, runs, snapshot_of, trace

from checkpoint_doctor.analysis.allocator import (
    decode,
    encode,
    encoding,
    explain,
    from_snapshot,
    read_snapshot,
    timeline,
)
from checkpoint_doctor.analysis.allocator.trace import WAIT
from checkpoint_doctor.base.errors import CheckpointError, DamagedError, UnreadableError, UsageError
from checkpoint_doctor.checkpoints.formats import limits

SNAPSHOT = (FOLDER / "fragmented.pickle").read_bytes()


@pytest.mark.parametrize("name", ["record-stream", "empty-cache", "streams+pressure"])
def test_the_counters_give_the_position_of_the_end(name):
    run = runs("patterns")[name]
    recorded = from_snapshot(snapshot_of(run["events"]), marks=[("end", run["end"]), ("before", run["end"] - 1)])
    assert [event.kind != WAIT for event in recorded.events[recorded.position("before") :]].count(True) == 1


def test_marks_of_a_late_history_are_shifted():
    recorded = from_snapshot(snapshot_of(own_segment(100, 40)), marks=[("early", 3), ("inside", 11)], count=12)
    assert recorded.marks == (("early", 0), ("inside", 1))


def test_counters_that_were_reset_are_noticed():
    assert "reset" in from_snapshot(snapshot_of(own_segment(100, 40)), count=1).obstacle


def test_an_unknown_mark_is_named():
    with pytest.raises(UsageError, match="'load'"):
        trace("transformer", "fresh").position("load")


def test_expandable_segments_are_inferred_from_the_events():
    assert from_snapshot(snapshot_of(runs("patterns-expandable")["streams"]["events"])).settings.expandable


def test_the_device_that_ran_out_of_memory_is_chosen():
    busy, failed = (snapshot_of(events)["device_traces"][0] for events in (own_segment(2, 40), [event("oom", 0, 7)]))
    assert from_snapshot({"device_traces": [busy, failed]}).events[0].nbytes == 7 * MIB


def test_a_device_with_no_history_is_refused():
    with pytest.raises(UsageError, match="nothing for device 3"):
        from_snapshot(snapshot_of(own_segment(100, 40)), 3)


@pytest.mark.parametrize(
    ("paths", "line"),
    [
        (
            ["Alloc.cpp", "/e/site-packages/torch/nn/linear.py", "/e/site-packages/timm/vit.py", "/me/a.py"],
            "/me/a.py:7",
        ),
        (["/e/site-packages/torch/nn/linear.py", "/e/site-packages/timm/vit.py"], "/e/site-packages/timm/vit.py:7"),
        (["engine.cpp", "??"], None),
    ],
)
def test_an_allocation_gets_the_users_own_line(paths, line):
    snapshot = snapshot_of(own_segment(100, 40))
    snapshot["device_traces"][0][1]["frames"] = [{"filename": path, "line": 7} for path in paths]
    assert from_snapshot(snapshot).events[1].line == line


def test_a_snapshots_code_does_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "s.pickle").write_bytes(pickle.dumps(snapshot_of(own_segment(100, 40), extra=MakesAFolder())))
    read_snapshot(tmp_path / "s.pickle")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "cut short"),
        (SNAPSHOT[:2000], "cut short"),
        (b"some text\n", "not a pickle"),
        (pickle.dumps({"model": {}}), "not from torch.cuda.memory._dump_snapshot"),
        (pickle.dumps({"device_traces": [[3]]}), "not a list of dicts"),
        (pickle.dumps(snapshot_of([("alloc", 1, -5)])), "no valid 'size'"),
    ],
    ids=["empty", "truncated", "text", "another-pickle", "no-dicts", "negative-size"],
)
def test_a_bad_file_gets_a_clear_error(tmp_path, data, message):
    (tmp_path / "s.pickle").write_bytes(data)
    with pytest.raises(CheckpointError, match=f"s.pickle: .*{message}"):
        read_snapshot(tmp_path / "s.pickle")


@pytest.mark.parametrize("key", ["action", "addr", "size", "stream"])
def test_a_tuple_that_would_take_ages_to_hash_is_refused(tmp_path, key):
    nested = (1,)
    for _ in range(30):
        nested = (nested, nested)
    entry = {"action": "alloc", "addr": 1, "size": 1, "stream": 0, key: nested}
    (tmp_path / "s.pickle").write_bytes(pickle.dumps({"device_traces": [[entry]]}))
    with pytest.raises(CheckpointError, match=f"no valid '{key}'"):
        read_snapshot(tmp_path / "s.pickle")


def test_a_missing_file_gets_a_clear_error(tmp_path):
    with pytest.raises(UnreadableError, match="No such file"):
        read_snapshot(tmp_path / "s.pickle")


def test_an_oversized_file_is_refused(tmp_path):
    with open(tmp_path / "s.pickle", "wb") as file:
        file.truncate(limits.INDEX_BYTES + 1)
    with pytest.raises(UnreadableError, match="smaller max_entries"):
        read_snapshot(tmp_path / "s.pickle")


def damaged(data, seed):
    chance, changed = random.Random(seed), bytearray(data)
    for _ in range(chance.randint(1, 3)):
        changed[chance.randrange(len(changed))] = chance.randrange(256)
    return bytes(changed)


def outcomes(read, inputs):
    """Any error that is not ours ends the test."""
    seen = set()
    for data in inputs:
        outcome = "refused"
        with contextlib.suppress(CheckpointError):
            recorded = read(data)
            timeline(recorded)
            outcome = "replayed" if explain(recorded).not_replayed is None else "measured"
        seen.add(outcome)
    return seen


SEEDS = range(150)


@pytest.mark.parametrize("name", ["fragmented", "wrapped-expandable"])
def test_a_snapshot_with_changed_bytes_is_refused_or_explained(tmp_path, name):
    def read(data):
        (tmp_path / "s.pickle").write_bytes(data)
        return read_snapshot(tmp_path / "s.pickle")

    original = (FOLDER / f"{name}.pickle").read_bytes()
    assert outcomes(read, (damaged(original, seed) for seed in SEEDS)) >= {"refused", "measured"}


@pytest.mark.parametrize("name", ["fragmented", "late"])
def test_text_with_changed_contents_is_refused_or_explained(name):
    recorded = read_snapshot(FOLDER / f"{name}.pickle")
    raw = zlib.decompress(base64.b64decode(encode(replace(recorded, events=recorded.events[:40]))))
    texts = (base64.b64encode(zlib.compress(damaged(raw, seed))).decode() for seed in SEEDS)
    assert outcomes(decode, texts) >= {"refused", "measured"}


@pytest.mark.parametrize(
    "recorded",
    [
        trace("transformer", "cuda-del"),
        trace("patterns-roundup", "one-stream"),
        read_snapshot(FOLDER / "fragmented.pickle", limit_bytes=440 * MIB),
        read_snapshot(FOLDER / "wrapped-expandable.pickle"),
    ],
)
def test_a_trace_survives_encoding(recorded):
    assert decode(encode(recorded)) == recorded


def test_the_text_takes_a_few_bytes_an_event():
    recorded = trace("transformer", "fresh")
    assert len(encode(recorded)) < 6 * len(recorded.events)


@pytest.mark.parametrize("spoil", [lambda text: text[:-8], lambda text: text[:40] + "AAAA" + text[44:], lambda _: "é"])
def test_damaged_text_is_refused(spoil):
    with pytest.raises(DamagedError):
        decode(spoil(encode(trace("patterns", "streams"))))


def test_text_that_unpacks_past_the_limit_is_refused(monkeypatch):
    text = encode(trace("patterns", "streams"))
    monkeypatch.setattr(encoding, "_MAX_RAW_BYTES", 1000)
    with pytest.raises(DamagedError):
        decode(text)


def test_a_trace_too_large_for_a_line_is_not_encoded(monkeypatch):
    monkeypatch.setattr(encoding, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(UnreadableError, match="Record fewer steps"):
        encode(trace("patterns", "streams"))
