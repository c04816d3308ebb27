"""What the guard refused in a trial, in words. None of it is a fault of the user's script."""

import errno
import os
import time
from typing import cast

from ...base.secrets import hide_secrets
from ...base.text import clip, listing
from ...recording.guard_plan import GuardPlan, Level, Refusal, RefusalKind
from .programs import LAUNCHERS

_RECENT_SECONDS = 10


def read_refusals(plan: GuardPlan, log: str) -> list[Refusal]:
    found = []
    if os.path.exists(plan.refusals_path):
        with open(plan.refusals_path, "rb") as file:
            records = [os.fsdecode(record).partition("\t") for record in file.read().split(b"\0") if record]
        found = [Refusal(cast(RefusalKind, kind), hide_secrets(target)) for kind, _, target in records]
    if plan.level == "view" and os.getuid():
        # The kernel's word for a file that it will not copy for an ordinary user. Only the program that got it knows.
        sign = os.strerror(errno.EOVERFLOW)
        found += [Refusal("write", f"({clip(line.strip(), 200)})") for line in log.splitlines() if sign in line]
    return list(dict.fromkeys(found))


def may_explain_failure(plan: GuardPlan, refusals: list[Refusal], log: str) -> bool:
    """Unless they were writes, long before the end, of which the command's output says nothing."""
    if not log or not os.path.exists(plan.refusals_path) or any(item.kind != "write" for item in refusals):
        return True
    is_recent = time.time() - os.path.getmtime(plan.refusals_path) < _RECENT_SECONDS
    return is_recent or any(os.path.basename(item.target) in log for item in refusals)


def explain(refusals: list[Refusal], level: Level, why_no_view: str) -> str:
    targets = {kind: [item.target for item in refusals if item.kind == kind] for kind, _ in refusals}
    sentences = [explain_launcher(name) for name in targets.get("launcher", ())]
    if daemons := targets.get("daemon"):
        sentences.append(
            "ckpt-doctor refused to let the command hand its work to a process outside the trial "
            f"({listing(daemons, 3)}), where nothing would guard your files. Start ckpt-doctor where the training runs."
        )
    if paths := targets.get("write"):
        sentences.append(f"ckpt-doctor's guard refused a write to {listing(map(_short, paths))}.")
        if level != "view":
            sentences.append(f"With no private view here ({why_no_view}), only Python's writes can go to scratch.")
    if uploads := targets.get("upload"):
        sentences.append(f"ckpt-doctor's guard refused to change a remote store: {listing(uploads, 3)}.")
    return " ".join(sentences)


def explain_launcher(name: str) -> str:
    return (
        f"ckpt-doctor refused to run {name}, because nothing would guard your files from what that starts. "
        f"{LAUNCHERS[name]}."
    )


def _short(path: str) -> str:
    return os.path.relpath(path) if path.startswith(os.path.join(os.getcwd(), "")) else path
