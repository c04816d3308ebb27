"""The run with no fix."""

from .fix import Fix


class Unchanged(Fix):
    """The probe records its call stacks, from which the other fixes' edits are made."""

    name = "unchanged"
    summary = "no change"
    needs_cuda = False
