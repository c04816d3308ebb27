"""A first step that peaks above the others: by cuDNN's search for kernels, or by other work that is done once."""

import copy
import json
import lzma
from dataclasses import replace

import pytest
import replays
from recordings import a_process, a_recording, a_step
from support import MIB

from checkpoint_doctor.analysis import allocator
from checkpoint_doctor.analysis.allocator import trace as kinds
from checkpoint_doctor.analysis.config_diff import RunPair
from checkpoint_doctor.analysis.memory_diff.shares import shares_between
from checkpoint_doctor.analysis.memory_diff.subtraction import ledger_of, peaks_of
from checkpoint_doctor.analysis.need.crash import last_crash
from checkpoint_doctor.analysis.need.replayed import replayed, search_notes
from checkpoint_doctor.analysis.run.verdict import diagnose_run
from checkpoint_doctor.base.results import Trial
from checkpoint_doctor.commands.compare_resume.evidence import Evidence, forecast_from, measure_command
from checkpoint_doctor.commands.compare_resume.verdict import judge
from checkpoint_doctor.commands.diff.recordings import diagnose_pair
from checkpoint_doctor.recording.events import Split, Step
from checkpoint_doctor.recording.memory_events import AllocatorTrace, Entry, Ledger
from checkpoint_doctor.recording.reader import read_recording

WORKSPACE = 36_000 * MIB


@pytest.fixture
def kept(tmp_path):
    """A resume on a real GPU that keeps its checkpoint."""
    runs = json.loads(lzma.decompress((replays.FOLDER / "compare-case1-kept-cuda.runs.xz").read_bytes()))
    (tmp_path / "run.jsonl").write_text(runs[0]["recording"])
    return read_recording(str(tmp_path / "run.jsonl")).processes[-1]


def add_search(process, benchmark=True):
    """Gives the first forward pass the requests that torch makes for a search."""
    process.setup.settings["cudnn.benchmark"] = benchmark
    (event,) = process.all(AllocatorTrace)
    trace = allocator.decode(event.trace)
    at = trace.position("forward")
    order = (kinds.SEGMENT_ALLOC, kinds.ALLOC, kinds.FREE, kinds.SEGMENT_FREE)
    search = [kinds.Event(kind, 2**50, WORKSPACE, trace.events[0].stream) for kind in order]
    marks = tuple(allocator.Mark(name, position + 4 * (position > at)) for name, position in trace.marks)
    event.trace = allocator.encode(
        replace(trace, events=[*trace.events[:at], *search, *trace.events[at:]], marks=marks)
    )
    event.optimizer_state = [position + 4 * (position >= at) for position in event.optimizer_state]
    held = [entry for entry in ledger_of(process, "training").entries if entry.lasts and entry.category != "gradients"]
    workspace = Entry(category="activations", bytes=WORKSPACE, lasts=False)
    process.add(Ledger(span="first-step", step=3, at_peak=True, entries=[*held, workspace]))
    first, before = process.all(Step)[0], allocator.segments_at(trace, at)
    first.peak_allocated_bytes = first.phases["forward"] = sum(one.used_bytes for one in before) + WORKSPACE
    first.peak_reserved_bytes = sum(one.nbytes for one in before) + WORKSPACE
    split = process.all(Split)[0]
    split.splits["forward"]["activations"] += first.phases["forward"] - sum(split.splits["forward"].values())
    split.peak_reserved_bytes = first.peak_reserved_bytes


def against_its_forecast(process):
    written = measure_command(Trial("as-written", "ok"), process)
    setup = {"device": "cuda", "workload": "", "memory_limit_bytes": None, "environment": {}}
    return judge(Evidence(fresh=forecast_from(written.process), resumes=[written], **setup))


def test_a_search_is_no_need_and_hides_no_extra(kept):
    plain = against_its_forecast(kept)
    add_search(kept)
    searched = against_its_forecast(kept)
    assert searched.verdict == plain.verdict
    assert [item.code for item in searched.findings] == ["checkpoint-retained"]
    for one, other in zip(searched.trials, plain.trials, strict=True):
        assert (one.needed_bytes, one.peak_reserved_bytes) == (other.needed_bytes, other.peak_reserved_bytes)
        assert one.peak_allocated_bytes == pytest.approx(other.peak_allocated_bytes, abs=MIB)


def test_watch_leaves_a_search_out_of_the_peaks_and_the_need_and_says_so(kept):
    plain = diagnose_run(a_recording(kept))
    add_search(kept)
    searched = diagnose_run(a_recording(kept))
    assert (searched.verdict, searched.findings) == (plain.verdict, plain.findings)
    for figure in ("needed_bytes", "peak_allocated_bytes", "peak_reserved_bytes", "highest_bytes", "categories"):
        assert getattr(searched.ranks[0], figure) == getattr(plain.ranks[0], figure)
    assert "took up to 35.16 GiB" in searched.notes[-1]


def test_diff_charges_no_run_with_a_search(kept):
    plain = copy.deepcopy(kept)
    add_search(kept)
    result = diagnose_pair(a_recording(plain), a_recording(kept))
    assert result.causes == [] and "The runs allocate the same memory" in result.verdict


def test_without_cudnn_benchmark_the_same_request_is_needed(kept):
    add_search(kept, benchmark=False)
    assert replayed(kept).need.needed_bytes > WORKSPACE
    assert search_notes(kept, "the need") == []


def test_a_forecast_charges_a_first_steps_peak_to_the_optimizers_state(kept):
    add_search(kept, benchmark=False)
    state = sum(entry.bytes for entry in ledger_of(kept, "training").entries if entry.category == "optimizer_state")
    (cause,) = (one for one in against_its_forecast(kept).trials[1].causes if one.code == "extra-tensors")
    assert cause.bytes == pytest.approx(state, abs=MIB)
    assert "already has its optimizer state" in cause.description


def test_the_forecast_after_a_crash_leaves_a_search_out(kept):
    add_search(kept)
    (event,) = kept.all(AllocatorTrace)
    trace = allocator.decode(event.trace)
    failure = kinds.Event(kinds.OUT_OF_MEMORY, 0, 200 * MIB, trace.events[0].stream)
    at = trace.position("forward")
    crashed = replace(trace, events=[*trace.events[: at + 4], failure], marks=(allocator.Mark("forward", at),))
    event.trace, event.out_of_memory = allocator.encode(crashed), True
    assert last_crash(kept).expandable_needed_bytes < WORKSPACE / 10


def test_without_a_trace_the_search_is_said_to_be_unknown(kept):
    add_search(kept)
    del kept.events[AllocatorTrace]
    assert "may include cuDNN's search" in search_notes(kept, "the need")[0]


def a_run(once_mib, starts_with_state):
    """100 MiB each of weights and of state, 300 of activations, and `once_mib` more in the first step."""

    def ledger(span, has_state, activations_mib):
        sizes = {"parameters": 100, "optimizer_state": 100 * has_state, "activations": activations_mib}
        entries = [Entry(category=name, bytes=mib * MIB) for name, mib in sizes.items() if mib]
        return Ledger(span=span, step=3, at_peak=True, entries=entries)

    first = 400 + once_mib + 100 * starts_with_state
    ledgers = [ledger("startup", starts_with_state, 0), ledger("training", True, 300)]
    ledgers += [ledger("first-step", starts_with_state, 300 + once_mib)] if first > 500 else []
    return a_process(a_step(1, first * MIB), a_step(2, 500 * MIB), *ledgers, device="cuda:0")


@pytest.mark.parametrize(
    ("resumed", "fresh", "expected"),
    [
        (a_run(900, True), a_run(900, False), {"optimizer_state": 100}),
        # The fresh run's first step stays below its later ones.
        (a_run(40, True), a_run(40, False), {"optimizer_state": 40}),
        # Only the resumed run does that work.
        (a_run(900, True), a_run(0, False), {None: 900}),
        (a_run(900, True), a_run(600, False), {"optimizer_state": 100, None: 300}),
        # An optimizer that makes its state in the constructor.
        (a_run(40, True), a_run(0, True), {None: 40}),
    ],
)
def test_state_that_only_a_resume_has_in_its_first_step_is_named(resumed, fresh, expected):
    shares = shares_between(RunPair(resumed, fresh), peaks_of(resumed), peaks_of(fresh))
    assert {share.category: share.bytes // MIB for share in shares} == expected
