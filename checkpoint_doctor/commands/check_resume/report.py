"""The report of check-resume."""

from ...base.results import ResumeCheck, StepLoss
from ...base.text import counted, listing
from ...render.document import Block, Document, Facts, Heading, LossChart, Table
from ..report_parts import findings, notes

_ROWS = 5


def check_resume_document(result: ResumeCheck) -> Document:
    blocks: list[Block] = [*findings(result)]
    if result.lost:
        rows = [[item.name, item.kind, item.cause.replace("-", " "), item.location or "-"] for item in result.lost]
        blocks += [Heading("What differs"), Table(["name", "kind", "cause", "line"], rows, "llll")]
    if result.parts:
        rows = [
            [part.name or "(all)", part.file or "-", part.fate.replace("-", " "), part.holder or "-"]
            for part in result.parts
        ]
        blocks += [Heading("The checkpoint's parts"), Table(["part", "file", "fate", "live object"], rows, "llll")]
    facts = [("saved", listing(result.saved_files))] if result.saved_files else []
    if result.compared:
        facts.append(("state", f"{listing(result.compared, 12)}, and the script's other variables"))
    if result.steps_compared:
        diverges = f", diverging at step {result.first_divergent_step:,}" if result.first_divergent_step else ""
        facts.append(("steps", f"{counted(result.steps_compared, 'step')} after the save{diverges}"))
    facts.append(("start-ups", str(result.start_ups)))
    blocks += [*_losses(result), Heading("What was compared"), Facts(facts), *notes(result)]
    return Document("ckpt-doctor check-resume", result.verdict, blocks)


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
