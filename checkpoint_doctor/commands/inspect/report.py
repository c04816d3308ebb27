"""The report of inspect."""

from itertools import combinations

from ...base.results import Inspection, OptimizerSummary, SectionSummary, TensorSummary
from ...base.text import clip, counted, format_size, listing
from ...render.document import BarChart, Block, Document, Facts, Findings, Heading, Paragraph, Table

_SHOWN_SECTIONS = 12
_SHOWN_TENSORS = 3
_TERMINAL_WIDTH = 80
_LEAST_NAME_WIDTH = 16
_LACKING = {
    "model": "the weights",
    "scheduler": "the state of the scheduler that this optimizer had",
    "rng": "the state of the random generators",
}
_CHECK_RESUME = "An exact resume must get that elsewhere. check-resume shows whether yours does."
_MOST_WORDS_TRIED = 64
_LEAST_TAIL = 10


def inspection_document(result: Inspection) -> Document:
    blocks: list[Block] = [Findings(result.findings), Facts(_facts(result)), _section_table(result.sections)]
    if result.tensors is None:
        blocks.append(_narrowed(_tensor_table("largest tensors", result.largest[:_SHOWN_TENSORS]), column=0))
    else:
        blocks.append(Heading(f"{len(result.tensors):,} of {counted(result.tensor_count, 'tensor')}"))
        blocks.append(_tensor_table("name", result.tensors))
    if result.forecast:
        blocks += _forecast_blocks(result)
    else:
        blocks += [Paragraph(note) for note in result.notes]
    return Document(f"ckpt-doctor inspect {result.path}", result.verdict, blocks)


def _section_table(sections: list[SectionSummary]) -> Table:
    if len(sections) > _SHOWN_SECTIONS:
        sections = sorted(sections, key=lambda section: -section.storage_bytes)
    rows = [
        [
            item.role if item.whole else f"{item.role}, damaged",
            item.key or "(whole file)",
            f"{item.tensor_count:,}",
            format_size(item.storage_bytes),
            listing(item.dtypes, 2) or "-",
        ]
        for item in sections[:_SHOWN_SECTIONS]
    ]
    if rest := sections[_SHOWN_SECTIONS:]:
        count, nbytes = sum(item.tensor_count for item in rest), sum(item.storage_bytes for item in rest)
        rows.append(["", f"{len(rest):,} more, listed by --json", f"{count:,}", format_size(nbytes), ""])
    return _narrowed(Table(["taken for", "key", "tensors", "size", "dtype"], rows, "llrrl"), column=1)


def _narrowed(table: Table, column: int) -> Table:
    """A terminal cuts the middle out of a long name. Where that could hide what sets two apart, it is done here."""
    names = [row[column] for row in table.rows]
    widths = range(_LEAST_NAME_WIDTH, _TERMINAL_WIDTH)
    if all(len({clip(name, width) for name in names}) == len(set(names)) for width in widths):
        table.clips = column
        return table
    # Each column is as wide as its longest cell, or its header and two spaces. Two more spaces follow it.
    taken = sum(
        max(len(header) + 2, *(len(row[number]) for row in table.rows)) + 2
        for number, header in enumerate(table.headers)
        if number != column
    )
    for row, name in zip(table.rows, shortened(names, _TERMINAL_WIDTH - taken), strict=True):
        row[column] = name
    return table


def _forecast_blocks(result: Inspection) -> list[Block]:
    rows = []
    for item in result.forecast:
        kept = format_size(item.host_kept_bytes)
        if item.host_file_backed and item.host_kept_bytes:
            kept += " mapped"
        extra = format_size(item.extra_allocated_bytes, signed=True)
        rows.append([item.strategy, extra, format_size(item.load_peak_bytes), format_size(item.host_peak_bytes), kept])
    legend = "Rows are torch.load's map_location, and whether its dict is kept or deleted."
    return [
        Heading("Forecast for a model on a GPU"),
        Table(["strategy", "GPU extra", "GPU at load", "host peak", "host kept"], rows, "lrrrr"),
        Paragraph(" ".join([legend, *result.notes])),
        BarChart(
            "Forecast: GPU memory held beyond a fresh start",
            {item.strategy: {"held": item.extra_allocated_bytes} for item in result.forecast},
        ),
    ]


def _facts(result: Inspection) -> list[tuple[str, str]]:
    facts = [("file", f"{result.path} ({result.format}, {format_size(result.file_bytes)})")]
    reached = [
        f"{name} {value:,}" for name, value in (("step", result.step), ("epoch", result.epoch)) if value is not None
    ]
    if result.producer or reached:
        writer = result.producer or "an unknown writer"
        facts.append(("written by", f"{writer}, at {', '.join(reached)}" if reached else writer))
    for label, sizes in (("dtypes", result.dtypes), ("saved on", result.devices)):
        if sizes:
            facts.append((label, listing((f"{name} {format_size(nbytes)}" for name, nbytes in sizes.items()), 6)))
    facts += [("optimizer", _optimizer(item)) for item in result.optimizers[:4]]
    if result.lacks:
        facts.append(("not found", f"{'; '.join(_LACKING[role] for role in result.lacks)}. {_CHECK_RESUME}"))
    if result.verified is not None:
        read = f"{format_size(result.verified['checked_bytes'])} read"
        if without := result.verified["bytes_without_checksum"]:
            read += f", of which {format_size(without)} has no checksum"
        facts.append(("verified", read))
    return facts


def _optimizer(summary: OptimizerSummary) -> str:
    first = summary.groups[0] if summary.groups else {}
    settings = [f"{key}={value}" for key, value in first.items() if value and key != "decoupled_weight_decay"]
    groups = f" in {len(summary.groups)} groups, the first with" if len(summary.groups) > 1 else ","
    kind = summary.kind or f"unknown kind (state: {listing(summary.state_keys) or 'none'})"
    return f"{kind}, {counted(summary.parameter_count, 'parameter')}{groups} {listing(settings, 8)}".rstrip(", ")


def _tensor_table(title: str, tensors: list[TensorSummary]) -> Table:
    rows = [
        [
            item.name or "(whole file)",
            "x".join(map(str, item.shape)) or "scalar",
            item.dtype if item.kind == "dense" else f"{item.dtype} {item.kind}",
            item.device,
            format_size(item.bytes),
        ]
        for item in tensors
    ]
    return Table([title, "shape", "dtype", "device", "size"], rows, "llllr")


def shortened(names: list[str], width: int) -> list[str]:
    """Words are left out from the left until the names fit. Numbers, last words and words that differ stay.

    A name stays longer than `width` where shortening it further would make it look like another.
    """
    split = [name.split(".") for name in names]
    telling = _words_that_differ(split)
    words = [word for parts in split for word in parts[:-1] if not word.isdecimal() and word not in telling]
    left_out: set[str] = set()
    texts = list(names)
    for word in list(dict.fromkeys(words))[:_MOST_WORDS_TRIED]:
        tried = [
            text if len(text) <= width else _without(parts, left_out | {word})
            for parts, text in zip(split, texts, strict=True)
        ]
        if len(set(tried)) == len(set(names)):
            left_out.add(word)
            texts = tried
    return _cut(texts, width)


def _cut(texts: list[str], width: int) -> list[str]:
    """Cut the names that are still too long, at the first place from the right where they stay apart."""
    for tail in range(_LEAST_TAIL, width - _LEAST_TAIL):
        cut = [text if len(text) <= width else f"{text[: width - tail - 3]}...{text[-tail:]}" for text in texts]
        if len(set(cut)) == len(set(texts)):
            return cut
    return texts


def _words_that_differ(split: list[list[str]]) -> set[str]:
    """Such as q_proj and k_proj, at the same place in two names of the same depth."""
    found: set[str] = set()
    for one, other in combinations(split, 2):
        if len(one) == len(other):
            found.update(word for pair in zip(one, other, strict=True) if pair[0] != pair[1] for word in pair)
    return found


def _without(parts: list[str], left_out: set[str]) -> str:
    text = ""
    for part in parts[:-1]:
        if part not in left_out:
            text += f"{part}."
        elif not text.endswith("..."):
            text = f"{text.removesuffix('.')}..."
    return text + parts[-1]
