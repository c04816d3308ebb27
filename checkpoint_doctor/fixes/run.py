"""`ckpt-doctor run`, which cures the resume from outside and needs no edit."""

from collections.abc import MutableMapping

from ..recording.plan import ProbePlan
from .expandable_segments import add_expandable_segments
from .fix import Fix


class Run(Fix):
    name = "run"
    summary = "started by ckpt-doctor run"
    needs_cuda = False

    def install(self, plan: ProbePlan) -> None:
        from .cure.switch import enable_safe_resume

        enable_safe_resume()

    def command(self, resume: list[str]) -> list[str]:
        return ["ckpt-doctor", "run", "--", *resume]


class RunExpandable(Run):
    name = "run-expandable"
    summary = "started by ckpt-doctor run --expandable-segments"
    needs_cuda = True

    def set_environment(self, environment: MutableMapping[str, str]) -> None:
        add_expandable_segments(environment)

    def command(self, resume: list[str]) -> list[str]:
        return ["ckpt-doctor", "run", "--expandable-segments", "--", *resume]
