"""A document as Markdown, to paste into a GitHub issue."""

import re

from .document import Block, Code, Document, Facts, Findings, Heading, Paragraph, Table, visible

# Besides markup: what GitHub would turn into a mention, an issue link, an emoji, maths or a bare link.
_SPECIAL = re.compile(r"[\\`*_\[\]|~$]|^[#+=-](?= |$|[#=-])|(?<=^\d)[.)](?= )|:(?=//|\w+:)|(?<=www)\.")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}


def escape(text: str) -> str:
    text = _SPECIAL.sub(
        lambda match: f"\\{match[0]}", re.sub("[&<>]", lambda match: _ENTITIES[match[0]], visible(text))
    )
    return re.sub(r"([@#])(?=\w)", r"\1<!-- -->", text)


def render_markdown(document: Document) -> str:
    parts = [f"## {escape(document.title)}", f"**{escape(document.verdict)}**", *map(_block, document.blocks)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return f"### {escape(block.text)}"
    if isinstance(block, Paragraph):
        return escape(block.text)
    if isinstance(block, Code):
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
        return "\n".join([fence + block.language, *block.lines, fence])
    if isinstance(block, Facts):
        return "\n".join(f"- **{escape(label.strip())}**: {escape(text)}" for label, text in block.rows)
    if isinstance(block, Findings):
        return "\n".join(
            f"- **{item.severity}** `{item.code}`: {escape(item.message)}\n  - Fix: {escape(item.fix)}"
            for item in block.items
        )
    if isinstance(block, Table) and block.rows:
        headers = list(map(escape, block.one_line_headers))
        rule = [":--" if letter == "l" else "--:" for letter in block.align]
        return "\n".join(
            f"| {' | '.join(row)} |" for row in [headers, rule, *([escape(cell) for cell in row] for row in block.rows)]
        )
    return ""
