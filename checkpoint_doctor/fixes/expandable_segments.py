"""Lets the CUDA allocator grow a segment, so that its layout matters less."""

import os
from collections.abc import Mapping, MutableMapping

from .edits.files import NoEdit
from .edits.rewrite import Change
from .edits.script import Script
from .release import Release
from .trial.edited_source import Edit

# Where both are set, torch reads only the first.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
SETTING = "expandable_segments:True"


class ExpandableSegments(Edit):
    name = "expandable-segments"
    summary = "any loaded dict released, with expandable segments"
    advice = f"{_VARIABLES[0]}={SETTING}"
    suggested_by = ("cache-growth", "fragmentation")

    def set_environment(self, environment: MutableMapping[str, str]) -> None:
        super().set_environment(environment)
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


def allocator_settings(environment: Mapping[str, str]) -> str | None:
    return environment.get(_variable_in(environment))


def add_expandable_segments(environment: MutableMapping[str, str]) -> None:
    """Keeps the user's own allocator settings."""
    name = _variable_in(environment)
    environment[name] = ",".join(filter(None, [environment.get(name), SETTING]))


def _variable_in(environment: Mapping[str, str]) -> str:
    return next((name for name in _VARIABLES if name in environment), _VARIABLES[0])
