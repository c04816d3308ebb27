"""Recommends `run --exact` for what it keeps, where a trial under it was exact."""

import dataclasses

from ...analysis.state_diff.causes import HASH_ORDER
from ...base.results import Lost, ResumeCheck
from ...base.secrets import command_text
from ...base.text import counted

RUN_EXACT = "`ckpt-doctor run --exact`"
_KEPT_KINDS = ("rng", "data", "scaler")


def is_worth_trying_exact(lost: list[Lost], command: list[str]) -> bool:
    is_kept = all(item.kind in _KEPT_KINDS and item.cause != HASH_ORDER for item in lost)
    return bool(lost) and is_kept and "--exact" not in " ".join(command).split()


def add_outcome(result: ResumeCheck, trial: ResumeCheck, commands: list[list[str]], ran_out: bool) -> None:
    if trial.exact is None and trial.steps_compared and not trial.first_divergent_step:
        agree = f"the {counted(trial.steps_compared, 'step')} after the save agree with the fresh run's"
        result.notes.append(
            f"Under {RUN_EXACT} {agree}. {trial.verdict}" + (" Raise --max-trials to try that." * ran_out)
        )
        return
    if not trial.exact:
        result.notes.append(f"Both commands were also tried under {RUN_EXACT}, which was not enough. {trial.verdict}")
        return
    result.verdict += f" Under {RUN_EXACT} the resume is exact."
    result.fix = "\n".join(command_text(["ckpt-doctor", "run", "--exact", "--", *words]) for words in commands)
    advice, names = f"Or use {RUN_EXACT}, which cured this in a trial.", {item.name for item in result.lost}
    result.findings = [
        dataclasses.replace(item, fix=f"{item.fix} {advice}") if item.holder in names else item
        for item in result.findings
    ]
