"""A recording is checked once, as it is read."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SAMPLES

from checkpoint_doctor import UnreadableError
from checkpoint_doctor.base.errors import TooNewError
from checkpoint_doctor.commands.diff.recordings import diff_recordings
from checkpoint_doctor.commands.diff.report import diff_document
from checkpoint_doctor.commands.watch.recordings import report
from checkpoint_doctor.commands.watch.report import run_document
from checkpoint_doctor.recording.events import Step
from checkpoint_doctor.recording.reader import read_recording
from checkpoint_doctor.recording.writer import RECORDING_VERSION, Writer
from checkpoint_doctor.render.terminal import render_text

SAMPLE = SAMPLES / "recording-v1.jsonl"
SAVED_AGAIN = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom and blank lines": lambda text: text.replace("\n", "\n\n").encode("utf-8-sig"),
    "cut in its last line": lambda text: text[:-9].encode(),
    "with unknown events and keys": lambda text: (
        text.replace('"pid"', '"x":1,"pid"') + '{"event":"y","pid":1}'
    ).encode(),
}


@pytest.mark.parametrize("way", SAVED_AGAIN)
def test_a_recording_that_was_saved_again(path, way):
    path.write_bytes(SAVED_AGAIN[way](SAMPLE.read_text()))
    assert report(path).ranks == report(SAMPLE).ranks


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "loss,step\n", "is not a recording"),
        (lambda text: text.replace('"format_version":1', '"format_version":0'), "is not a recording"),
        (lambda text: text.replace('"phases"', '"other"'), "missing or wrong fields"),
        (lambda text: text.replace('"covers":1', '"covers":0'), "missing or wrong fields"),
        (lambda text: text.replace('"step":3', '"step":2'), "out of order"),
        (lambda text: text.replace('"setup"', '"other"'), "no setup"),
        (lambda text: text.replace("\n", "\noops\n", 1), "Line 2"),
        (lambda text: text + text, "more than one recording"),
    ],
)
def test_a_bad_recording(path, change, message):
    path.write_text(change(SAMPLE.read_text()))
    with pytest.raises(UnreadableError, match=message):
        report(path)


def test_the_next_version_is_too_new_whatever_its_other_fields(path):
    path.write_text(json.dumps({"event": "recording", "format_version": RECORDING_VERSION + 1, "command": 7}) + "\n")
    with pytest.raises(TooNewError, match="Upgrade"):
        read_recording(str(path))


def test_what_follows_a_very_long_line_is_read(path):
    header, rest = SAMPLE.read_text().split("\n", 1)
    path.write_text("\n".join([header, json.dumps({"event": "y", "pid": 1, "text": "x" * 17 * 2**20}), rest]))
    assert len(read_recording(str(path)).processes[0].all(Step)) == 4


@pytest.mark.parametrize("versions", list(itertools.product([1, 2], repeat=2)))
def test_only_digests_of_one_version_are_compared(versions):
    result = diff_recordings(*(SAMPLES / f"recording-v{version}.jsonl" for version in versions))
    is_mixed = versions[0] != versions[1]
    assert (result.first_divergent_step, result.steps_compared == 0) == (None, is_mixed)
    assert any(item.code == "not-comparable" for item in result.findings) == is_mixed


def test_each_event_is_written_with_the_keys_and_values_of_version_1(path):
    recording, writer = read_recording(str(SAMPLE)), Writer(str(path))
    for event in [recording.header, *itertools.chain(*recording.processes[0].events.values()), recording.ending]:
        writer.write(event)
    writer.close()
    before, after = ([json.loads(line) for line in file.read_text().splitlines()] for file in (SAMPLE, path))
    for old, new in zip(*(sorted(lines, key=lambda line: line["event"]) for lines in (before, after)), strict=True):
        assert_within({**old, "pid": new["pid"]}, new)


def assert_within(old, new):
    if isinstance(old, dict):
        for key, value in old.items():
            assert_within(value, new[key])
    else:
        assert new == old


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 9999), st.sampled_from([None, 0, -1, 7, "x", [], [0], {}, ...])), max_size=3))
def test_whatever_the_reader_accepts_can_be_diagnosed(tmp_path_factory, changes):
    events = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
    for number, value in changes:
        every = list(places(events))
        container, key = every[number % len(every)]
        if value is ...:
            del container[key]
        else:
            container[key] = value
    path = tmp_path_factory.getbasetemp() / "changed.jsonl"
    path.write_text("\n".join(map(json.dumps, events)))
    try:
        read_recording(str(path))
    except UnreadableError:
        return
    assert render_text(run_document(report(path)))
    assert render_text(diff_document(diff_recordings(path, SAMPLE)))
