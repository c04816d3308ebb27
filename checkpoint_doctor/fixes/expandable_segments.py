"""Lets the CUDA allocator grow a segment, so that its layout matters less."""

import os
from collections.abc import Mapping, MutableMapping, Sequence

from .edits.changes import Change
from .edits.files import NoEdit
from .edits.script import Script
from .fix import Fix, Outcome
from .release import Release

# Where both are set, torch reads only the first.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
SETTING = "expandable_segments:True"


class ExpandableSegments(Fix):
    name = "expandable-segments"
    summary = "any loaded dict released, with expandable segments"
    advice = f"{_VARIABLES[0]}={SETTING}"
    suggested_by = ("cache-growth", "fragmentation")
    asks_little = True

    def set_environment(self, environment: MutableMapping[str, str]) -> None:
        add_expandable_segments(environment)

    def edit(self, script: Script) -> list[Change]:
        try:
            return Release().edit(script)
        except NoEdit:
            return []

    def command(self, resume: list[str]) -> list[str]:
        environment = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        add_expandable_segments(environment)
        name = _variable_in(environment)
        return ["env", f"{name}={environment[name]}", *resume]

    def skip_reason(self, script: Script, tried: Sequence[Outcome]) -> str | None:
        return super().skip_reason(script, tried) or already_expandable()


def already_expandable() -> str | None:
    return "expandable segments are on already" if SETTING in (allocator_settings(os.environ) or "") else None


def allocator_settings(environment: Mapping[str, str]) -> str | None:
    return environment.get(_variable_in(environment))


def add_expandable_segments(environment: MutableMapping[str, str]) -> None:
    """Keeps the user's own allocator settings."""
    name = _variable_in(environment)
    environment[name] = ",".join(filter(None, [environment.get(name), SETTING]))


def _variable_in(environment: Mapping[str, str]) -> str:
    return next((name for name in _VARIABLES if name in environment), _VARIABLES[0])
