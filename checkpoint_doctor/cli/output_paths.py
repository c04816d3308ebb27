"""Making sure that no output flag overwrites a user's file."""

import os
import re
import zlib
from collections.abc import Iterable

from ..core.errors import UsageError
from ..recording.snapshots import is_our_snapshot
from ..storage.paths import local_path

# How each kind of file that we write begins. Only such a file is ever replaced.
_OUR_OPENINGS = {
    "--html": re.compile(rb"<!doctype html>.*Content-Security-Policy.*<title>ckpt-doctor ", re.DOTALL),
    "--markdown": re.compile(rb"## ckpt-doctor (inspect |[a-z-]+\s+\*\*)"),
    "--output": re.compile(rb'\{"event":"recording"'),
}
_OPENING_BYTES = 400
# patch and git apply skip a line before the diff. The checksum shows whether the user has since edited the file.
_PATCH_MARK = "# Written by ckpt-doctor compare-resume. Checksum: "


def checked_outputs(paths: dict[str, str | None], inputs: Iterable[str] = (), destination: str = "") -> dict[str, str]:
    """The paths by flag, checked before any work is done."""
    checked: dict[str, str] = {}
    taken = {os.path.realpath(os.path.expanduser(path)): "an input" for path in inputs}
    if destination:
        taken[os.path.realpath(os.path.expanduser(destination))] = "the destination"
    for flag, given in paths.items():
        if given is None:
            continue
        path = checked[flag] = local_path(given)
        real = os.path.realpath(path)
        if real in taken:
            raise UsageError(f"{flag} {given} would overwrite {taken[real]}. Choose another file.")
        taken[real] = f"the file of {flag}"
        if os.path.isdir(path) or not given:
            raise UsageError(f"{flag} {given} is a folder. Give a file name.")
        if not os.path.isdir(os.path.dirname(real)):
            raise UsageError(f"{flag} {given}: its folder does not exist. Create it first.")
        if not os.access(path if os.path.exists(path) else os.path.dirname(real), os.W_OK):
            raise UsageError(f"{flag} {given} cannot be written. Check its permissions.")
        if os.path.isfile(path) and os.path.getsize(path) and not _is_ours(flag, path):
            raise UsageError(
                f"{flag} {given} would overwrite a file that is not recognised as an earlier output of {flag}, and "
                "may hold your own work. Choose another, or delete it."
            )
    return checked


def marked_patch(patch: str) -> str:
    """With a first line by which a later run knows that it may replace the file."""
    return _patch_heading(patch.encode(errors="surrogateescape")) + patch


def _patch_heading(patch: bytes) -> str:
    return f"{_PATCH_MARK}{zlib.crc32(patch):08x}\n"


def _is_ours(flag: str, path: str) -> bool:
    if not os.access(path, os.R_OK):
        return False
    if flag == "--snapshot":
        return is_our_snapshot(path)
    with open(path, "rb") as file:
        if flag == "--patch":
            heading = file.readline(_OPENING_BYTES)
            return heading.startswith(_PATCH_MARK.encode()) and heading == _patch_heading(file.read()).encode()
        return bool(_OUR_OPENINGS[flag].match(file.read(_OPENING_BYTES)))
