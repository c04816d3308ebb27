"""The report of inspect."""

from ...base.results import Inspection, OptimizerSummary, SectionSummary, TensorSummary
from ...base.text import counted, format_size, listing
from ...render.document import BarChart, Block, Document, Facts, Findings, Heading, Paragraph, Table

_SHOWN_SECTIONS = 12
_LACKING = {
    "model": "the weights",
    "scheduler": "the state of the scheduler that this optimizer had",
    "rng": "the state of the random generators",
}
_CHECK_RESUME = "which an exact resume needs. check-resume shows whether yours is exact."


def inspection_document(result: Inspection) -> Document:
    blocks: list[Block] = [Findings(result.findings), Facts(_facts(result)), _section_table(result.sections)]
    if result.tensors is not None:
        blocks.append(Heading(f"{len(result.tensors):,} of {counted(result.tensor_count, 'tensor')}"))
        blocks.append(_tensor_table(result.tensors))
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
    return Table(["taken for", "key", "tensors", "size", "dtype"], rows, "llrrl")


def _forecast_blocks(result: Inspection) -> list[Block]:
    rows = []
    # As saved is the same as one of the other two, unless the file mixes devices.
    shown = [item for item in result.forecast if len(result.devices) > 1 or not item.strategy.startswith("saved-")]
    for item in shown:
        kept = format_size(item.host_kept_bytes)
        if item.host_file_backed and item.host_kept_bytes:
            kept += " mapped"
        extra = format_size(item.extra_allocated_bytes, signed=True)
        rows.append([item.strategy, extra, format_size(item.load_peak_bytes), format_size(item.host_peak_bytes), kept])
    legend = (
        "A row says where torch.load puts the tensors, and whether its dict is then kept or deleted. mmap is "
        "torch.load(mmap=True), and safe-resume is safe_resume()."
    )
    return [
        Heading("Forecast for a model on a GPU"),
        Table(["strategy", "GPU extra", "GPU at load", "host peak", "host kept"], rows, "lrrrr"),
        Paragraph(" ".join([legend, *result.notes])),
        BarChart(
            "Forecast: GPU memory held beyond a fresh start",
            {item.strategy: {"held": item.extra_allocated_bytes} for item in shown},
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
        facts.append(("lacks", f"{' and '.join(_LACKING[role] for role in result.lacks)}, {_CHECK_RESUME}"))
    if result.verified is not None:
        read = f"{format_size(result.verified['checked_bytes'])} read"
        if without := result.verified["bytes_without_checksum"]:
            read += f", of which {format_size(without)} has no checksum"
        facts.append(("verified", read))
    return facts


def _optimizer(summary: OptimizerSummary) -> str:
    first = summary.groups[0] if summary.groups else {}
    settings = [
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in first.items()
        if value and key != "decoupled_weight_decay"
    ]
    groups = f" in {len(summary.groups)} groups, the first with" if len(summary.groups) > 1 else ","
    kind = summary.kind or f"unknown kind (state: {listing(summary.state_keys) or 'none'})"
    return f"{kind}, {counted(summary.parameter_count, 'parameter')}{groups} {listing(settings, 8)}".rstrip(", ")


def _tensor_table(tensors: list[TensorSummary]) -> Table:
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
    return Table(["name", "shape", "dtype", "device", "size"], rows, "llllr")
