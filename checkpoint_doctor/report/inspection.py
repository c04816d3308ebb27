"""The report of inspect."""

from ..core.results import Inspection, OptimizerSummary, TensorSummary
from ..core.text import counted, format_size, listing
from .document import BarChart, Block, Document, Facts, Findings, Heading, Paragraph, Table

_SHOWN_SECTIONS = 12
_SHOWN_TENSORS = 3


def inspection_document(result: Inspection) -> Document:
    blocks: list[Block] = [Facts(_facts(result))]
    sections = (
        sorted(result.sections, key=lambda section: -section.storage_bytes)
        if len(result.sections) > _SHOWN_SECTIONS
        else result.sections
    )
    rows = [
        [
            item.role,
            item.key or "(whole file)",
            f"{item.tensor_count:,}",
            format_size(item.storage_bytes),
            listing(item.dtypes, 2) or "-",
        ]
        for item in sections[:_SHOWN_SECTIONS]
    ]
    if rest := sections[_SHOWN_SECTIONS:]:
        rows.append(
            [
                "",
                f"{len(rest):,} more, listed by --json",
                f"{sum(item.tensor_count for item in rest):,}",
                format_size(sum(item.storage_bytes for item in rest)),
                "",
            ]
        )
    blocks.append(Table(["taken for", "key", "tensors", "size", "dtype"], rows, "llrrl", clips=1))
    if result.tensors is None:
        blocks.append(_tensor_table("largest tensors", result.largest[:_SHOWN_TENSORS], clips=0))
    else:
        blocks += [
            Heading(f"{len(result.tensors):,} of {counted(result.tensor_count, 'tensor')}"),
            _tensor_table("name", result.tensors, clips=None),
        ]
    if result.forecast:
        rows = [
            [
                item.strategy,
                format_size(item.extra_allocated_bytes, signed=True),
                format_size(item.load_peak_bytes),
                format_size(item.host_peak_bytes),
                format_size(item.host_kept_bytes)
                + (" mapped" if item.host_file_backed and item.host_kept_bytes else ""),
            ]
            for item in result.forecast
        ]
        blocks += [
            Heading("Forecast for a model on a GPU"),
            Table(["strategy", "GPU extra", "GPU at load", "host peak", "host kept"], rows, "lrrrr"),
            Paragraph(
                " ".join(
                    ["Rows are torch.load's map_location, and whether its dict is kept or deleted.", *result.notes]
                )
            ),
            BarChart(
                "Forecast: GPU memory held beyond a fresh start",
                {item.strategy: {"held": item.extra_allocated_bytes} for item in result.forecast},
            ),
        ]
    blocks.append(Findings(result.findings))
    return Document(f"ckpt-doctor inspect {result.path}", result.verdict, blocks)


def _facts(result: Inspection) -> list[tuple[str, str]]:
    facts = [("file", f"{result.path} ({result.format}, {format_size(result.file_bytes)})")]
    reached = [
        f"{name} {value:,}" for name, value in (("step", result.step), ("epoch", result.epoch)) if value is not None
    ]
    if result.producer or reached:
        facts.append(
            ("written by", ", at ".join(filter(None, [result.producer or "an unknown writer", ", ".join(reached)])))
        )
    for label, sizes in (("dtypes", result.dtypes), ("saved on", result.devices)):
        if sizes:
            facts.append((label, listing((f"{name} {format_size(nbytes)}" for name, nbytes in sizes.items()), 6)))
    facts += [("optimizer", _optimizer(item)) for item in result.optimizers[:4]]
    if result.verified is not None:
        without = result.verified["bytes_without_checksum"]
        facts.append(
            (
                "verified",
                f"{format_size(result.verified['checked_bytes'])} read"
                + (f", of which {format_size(without)} has no checksum" if without else ""),
            )
        )
    return facts


def _optimizer(summary: OptimizerSummary) -> str:
    first = summary.groups[0] if summary.groups else {}
    settings = [f"{key}={value}" for key, value in first.items() if value and key != "decoupled_weight_decay"]
    groups = f" in {len(summary.groups)} groups, the first with" if len(summary.groups) > 1 else ","
    kind = summary.kind or f"unknown kind (state: {listing(summary.state_keys) or 'none'})"
    return f"{kind}, {counted(summary.parameter_count, 'parameter')}{groups} {listing(settings, 8)}".rstrip(", ")


def _tensor_table(title: str, tensors: list[TensorSummary], clips: int | None) -> Table:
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
    return Table([title, "shape", "dtype", "device", "size"], rows, "llllr", clips)
