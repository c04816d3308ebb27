"""Comparing a user's fresh and resumed runs, and choosing the smallest edit that closes the gap."""

import math
import re
from collections.abc import Iterator

from ..core import remedies
from ..core.finding import Finding, by_importance, finding
from ..core.memory import CUDA_BLOCK_BYTES
from ..core.recording import Process
from ..core.results import Comparison, Trial
from ..core.text import capitalised, format_size, listing
from .comparison import CAUSES, failure_findings, gap_sentence, measurement_notes, memory_name
from .ranks import checkpoint_loads, most_common, step_seconds
from .resume_findings import misplaced_counters, retentions
from .trials import fill_memory, highest, need, tolerance


def fill_from_run(trial: Trial, process: Process) -> None:
    """Evaluation is left out: the two runs seldom evaluate at the same steps."""
    steps = process.all("step")
    fill_memory(trial, {"load": process.last("startup")}, steps)
    if trial.status != "ok":
        return
    trial.host_peak_bytes, trial.step_seconds = highest(steps, "host_bytes"), step_seconds(process)
    trial.load_seconds = sum(event["seconds"] for event in [*checkpoint_loads(process), *process.all("state-load")])
    if context := process.last("split").get("context_bytes"):
        trial.nvidia_smi_bytes = context + steps[-1]["reserved_bytes"]


def held_bytes(process: Process) -> dict[str, int]:
    return {
        "checkpoint-retained": sum(kept.on_device for kept in retentions(process)),
        "step-on-device": CUDA_BLOCK_BYTES * misplaced_counters(process),
    }


def losses(process: Process) -> list[float]:
    return [step["loss"] for step in process.all("step") if "loss" in step]


def loss_gap(a: list[float], b: list[float]) -> float:
    """The largest relative difference."""
    gaps = [abs(x - y) / max(abs(x), abs(y)) for x, y in zip(a, b, strict=False) if repr(x) != repr(y) and x != y]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps, default=0.0)


def why_not_comparable(fresh: Process, resumed: Process) -> list[str]:
    reasons = []
    for name, process in (("fresh", fresh), ("resumed", resumed)):
        if (
            process.all("out-of-memory")
            and process.last("step").get("step", 0) >= process.last("out-of-memory")["step"]
        ):
            reasons.append(f"the {name} run caught an out-of-memory error and went on")
    if not fresh.all("step") or not resumed.all("step"):
        return reasons
    facts = [_workload_facts(process) for process in (fresh, resumed)]
    differing = [
        name for name in facts[0] if facts[0][name] != facts[1][name] and None not in (facts[0][name], facts[1][name])
    ]
    return reasons + [
        f"the {name} is {facts[0][name]} when fresh and {facts[1][name]} when resumed" for name in differing
    ]


def _workload_facts(process: Process) -> dict[str, object]:
    steps, setup = process.all("step"), process.last("setup")
    # A fresh run's first step does not set its peak.
    largest = max((step["batch_shape"] for step in steps[1:] if step.get("batch_shape")), key=math.prod, default=None)
    return {
        "largest batch": largest and "x".join(map(str, largest)),
        "number of backward passes a step": most_common([step.get("backward_passes") for step in steps]),
        "number of ranks": setup["world_size"],
        "device": setup["device"].partition(":")[0],
        **{
            name: setup["settings"].get(name)
            for name in ("parameter count", "parameter dtype", "optimizer", "autocast")
        },
    }


def judge_commands(result: Comparison, resumed: Process, run_findings: list[Finding], reasons: list[str]) -> None:
    fresh, written, *tried = result.trials
    findings = [
        *failure_findings([trial for trial in result.trials if trial in (fresh, written) or trial.status == "failed"]),
        *run_findings,
    ]
    result.notes += measurement_notes(result.device, [fresh, written])
    has_gap = written.status == "oom" or written.removes_extra is False
    if fresh.status != "ok":
        result.verdict = "The fresh start itself runs out of memory, so there is nothing to compare resuming with."
    elif reasons:
        result.verdict = f"The two runs are not comparable: {'; '.join(reasons)}."
        findings.append(
            finding(
                "not-comparable",
                result.verdict,
                "Make both commands train the same model on the same batches. The findings about the resumed run "
                "alone still hold.",
            )
        )
    elif not has_gap:
        result.verdict = f"No problem found: resuming needs no more {memory_name(result.device)} than a fresh start."
        if serious := [item for item in run_findings if item.severity != "info"]:
            result.verdict = (
                f"Resuming needs no more {memory_name(result.device)} than a fresh start. {serious[0].message}"
            )
    else:
        result.subject = written.strategy
        result.verdict = (
            "A fresh start fits, but resuming runs out of memory."
            if written.status == "oom"
            else gap_sentence(written, fresh, result.device, "Resuming")
        )
        findings += _gap_findings(written, fresh, resumed, {item.code for item in run_findings})
        _recommend(result, fresh, written, tried)
    result.findings = by_importance(findings)


def _gap_findings(written: Trial, fresh: Trial, resumed: Process, known: set[str]) -> Iterator[Finding]:
    for cause in written.causes:
        if cause.code not in known and cause.bytes > tolerance(fresh):
            what, fix = CAUSES[cause.code]
            location = None if cause.code == "unexplained" else checkpoint_loads(resumed)[0]["location"]
            yield finding(cause.code, f"{capitalised(what)}: {format_size(cause.bytes)}.", fix, cause.bytes, location)


def _recommend(result: Comparison, fresh: Trial, written: Trial, tried: list[Trial]) -> None:
    sound = [trial for trial in tried if trial.status == "ok" and trial.state_matches is not False]
    closing = [trial for trial in sound if trial.removes_extra]
    helping = [trial for trial in sound if written.status == "oom" or need(trial) < need(written) - tolerance(fresh)]
    best = closing[0] if closing else min(helping, key=need, default=None)
    if best is None:
        result.notes.append("No fix that can be applied from outside helped.")
        return
    result.recommended, result.fix, result.tied = best.strategy, best.code, [trial.strategy for trial in closing[1:]]


def edit_for(remedy: remedies.Remedy, resumed: Process, written: Process) -> str:
    """The change to make, at the user's own lines. `resumed` is a changed run where the `written` one died early."""
    already_on_cpu = {load["location"] for load in checkpoint_loads(written) if set(load["bytes"]) <= {"cpu"}}
    loads, uses = checkpoint_loads(resumed), resumed.all("state-load")
    if remedies.LATE in remedy.changes:
        places = listing(dict.fromkeys(event["location"] for event in [*loads, *uses]), 8)
        return (
            f"# replace the loading at {places} with:\nfrom checkpoint_doctor import "
            f"safe_resume\n{_safe_resume_call(loads, uses)}"
        )
    lines = [f"# run with {remedies.EXPANDABLE_SETTING}"] * (remedies.EXPANDABLE in remedy.changes)
    for load in loads if remedies.TO_CPU in remedy.changes else ():
        if load["location"] not in already_on_cpu:
            lines += [f"# at {load['location']}, load to the CPU:", _loading_to_cpu(load)]
    for kept in retentions(resumed) if remedies.RELEASE in remedy.changes else ():
        if kept.release_code:
            lines += [
                f"# after {kept.last_use or kept.load['location']}, once nothing else reads it, add:",
                kept.release_code,
            ]
    if remedies.EMPTY_CACHE in remedy.changes:
        lines += [f"# after {(uses or loads)[-1]['location']}, and after any del, add:", "torch.cuda.empty_cache()"]
    return "\n".join(lines)


def _loading_to_cpu(load: dict[str, str]) -> str:
    name, source = "device" if load["kind"] == "safetensors" else "map_location", load["source"] or ""
    simple = r"(?:[^(),]|\([^()]*\))+"
    for pattern, replacement in (
        (rf"{name}\s*={simple}", f'{name}="cpu"'),
        (rf"(load(?:_file)?\({simple})(?=\)|,\s*\w+\s*=)", rf'\1, {name}="cpu"'),
    ):
        edited, count = re.subn(pattern, replacement, source, count=1)
        if count and not load["via"]:
            return edited
    return f'# pass {name}="cpu"' + (f" to the load inside {load['via']}" if load["via"] else "")


def _safe_resume_call(loads: list[dict[str, str]], uses: list[dict[str, str]]) -> str:
    """With the script's own names, where its lines show them."""

    def found(pattern: str, events: list[dict[str, str]], default: str) -> str:
        return next((match[1] for event in events if (match := re.search(pattern, event["source"] or ""))), default)

    path = found(r"load(?:_file)?\(((?:[^(),]|\([^()]*\))+)[,)]", loads, "path")
    model, optimizer = (
        found(r"([\w.]+)\.load_state_dict", [use for use in uses if use["target"] == kind], kind)
        for kind in ("model", "optimizer")
    )
    has_optimizer = any(use["target"] == "optimizer" for use in uses)
    return (
        f"resumed = safe_resume({path}, {model}{f', {optimizer}' if has_optimizer else ''})  # other entries: "
        "resumed.extras"
    )
