"""Draws the README's picture from a run that was recorded on a GPU: python docs/generate_picture.py"""

import contextlib
import io
import os
import shlex
import sys
from pathlib import Path
from unittest import mock

from rich.console import Console
from rich.text import Text

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import replays

PICTURE = Path(__file__).parent / "report.svg"
RUN = "compare-case1-kept-cuda"
# The picture ends before this heading.
END = "Host memory"
COLUMNS = 100
# rich's own template fetches a font.
TEMPLATE = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}">
<style>
.{unique_id}-matrix {{ font-family: Menlo, Consolas, "DejaVu Sans Mono", monospace; font-size: {char_height}px }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g class="{unique_id}-matrix" transform="translate({terminal_x}, {terminal_y})">{matrix}</g>
</svg>
"""


class Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True


def report() -> Text:
    """The command, and what it prints on a terminal."""
    arguments = replays.case(RUN)["arguments"]
    with (
        mock.patch.dict(os.environ, {"COLUMNS": str(COLUMNS), "TERM": "xterm", "NO_COLOR": ""}),
        replays._project([replays.ROOT / "fixtures"]) as folder,
        replays.replaying(replays.FOLDER / f"{RUN}.runs.xz", folder),
        contextlib.redirect_stdout(Terminal()) as terminal,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        replays.app(arguments, standalone_mode=False)
    typed = shlex.join(["ckpt-doctor", *arguments]).replace(" --resume '", " \\\n      --resume '")
    shown = Text.from_ansi(f"$ {typed}\n\n{terminal.getvalue()}")
    shown = shown[: shown.plain.index(f"\n{END}")]
    shown.rstrip()
    return shown


if __name__ == "__main__":
    console = Console(file=io.StringIO(), record=True, width=COLUMNS)
    console.print(report())
    PICTURE.write_text(console.export_svg(title="", code_format=TEMPLATE, unique_id="r"), encoding="utf-8")
