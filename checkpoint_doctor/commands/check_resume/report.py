"""The report of check-resume."""

from ...base.results import ResumeCheck, StepLoss
from ...base.text import counted, listing
from ...render.document import Block, Code, Document, Facts, Heading, LossChart, Paragraph, Table
from ..report_parts import findings, notes

_ROWS = 5


def check_resume_document(result: ResumeCheck) -> Document:
    blocks = [*_fix(result), *findings(result)]
    if result.lost:
        rows = [[item.name, item.kind, item.cause.replace("-", " "), item.location or "-"] for item in result.lost]
        blocks += [Heading("What differs"), Table(["name", "kind", "cause", "line"], rows, "llll")]
    if result.parts:
        rows = [
            [part.name or "(all)", part.file or "-", part.fate.replace("-", " "), part.holder or "-"]
            for part in result.parts
        ]
        blocks += [Heading("The checkpoint's parts"), Table(["part", "file", "fate", "live object"], rows, "llll")]
    else:
        blocks += [*_losses(result), *_compared(result)]
    return Document("ckpt-doctor check-resume", result.verdict, [*blocks, *notes(result)])


def _fix(result: ResumeCheck) -> list[Block]:
    if not result.fix:
        return []
    caveat = "That was exact in a trial. It cannot help a checkpoint that was saved without it."
    heading = Heading("Fix: start the job under run --exact, from its first run on")
    return [heading, Code(result.fix, "shell"), Paragraph(caveat)]


def _compared(result: ResumeCheck) -> list[Block]:
    facts = [("files", listing(result.saved_files))] if result.saved_files else []
    if result.compared:
        facts.append(("state", f"{listing(result.compared, 12)}, and the script's other variables"))
    if result.steps_compared:
        diverges = f", diverging at step {result.first_divergent_step:,}" if result.first_divergent_step else ""
        facts.append(("steps", f"{counted(result.steps_compared, 'step')} after the save{diverges}"))
    return [Heading("What was compared"), Facts([*facts, ("start-ups", str(result.start_ups))])]


def _losses(result: ResumeCheck) -> list[Block]:
    """The table has the steps around the first that differs, and the chart has all."""
    if not result.losses:
        return []
    differing = [number for number, item in enumerate(result.losses) if _gap(item)]
    first = max(0, differing[0] - 1) if differing else 0
    rows = [[f"{item.step:,}", _number(item.fresh), _number(item.resumed), _gap(item)] for item in result.losses]
    series = {
        "fresh": [(float(item.step), item.fresh) for item in result.losses if item.fresh is not None],
        "resumed": [(float(item.step), item.resumed) for item in result.losses if item.resumed is not None],
    }
    chart = LossChart("Loss after the save", series, marks={"saved": result.saved_at_step or 0})
    table = Table(["step", "fresh", "resumed", "difference"], rows[first : first + _ROWS], "rrrr")
    return [Heading("Losses"), table, chart] if differing else [chart]


def _number(loss: float | None) -> str:
    return "-" if loss is None else f"{loss:.6g}"


def _gap(item: StepLoss) -> str:
    # As text, so that NaN equals NaN.
    if item.fresh is None or item.resumed is None or repr(item.fresh) == repr(item.resumed):
        return ""
    return f"{item.resumed - item.fresh:+.3g}"
