"""The report of check-resume."""

from ...base.results import ResumeCheck
from ...base.text import counted, listing
from ...render.document import Block, Document, Facts, Heading, Table
from ..report_parts import findings, notes


def check_resume_document(result: ResumeCheck) -> Document:
    blocks: list[Block] = [*findings(result)]
    if result.lost:
        rows = [[item.name, item.kind, item.cause.replace("-", " "), item.location or "-"] for item in result.lost]
        blocks += [Heading("What differs"), Table(["name", "kind", "cause", "line"], rows, "llll", clips=0)]
    facts = [("saved", listing(result.saved_files))]
    if result.compared:
        facts.append(("state", f"{listing(result.compared, 12)}, and the script's other variables"))
    if result.steps_compared:
        diverges = f", diverging at step {result.first_divergent_step:,}" if result.first_divergent_step else ""
        facts.append(("steps", f"{counted(result.steps_compared, 'step')} after the save{diverges}"))
    blocks += [Heading("What was compared"), Facts(facts), *notes(result)]
    return Document("ckpt-doctor check-resume", result.verdict, blocks)
