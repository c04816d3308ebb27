"""ckpt-doctor convert"""

from typing import Annotated

import typer

from ...base.errors import UsageError
from ..options import FailOn, HtmlFile, JsonFlag, MarkdownFile, OnlySections
from ..output import Output, checked_outputs
from ..progress import percent_lines, progress_bar


def convert(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A checkpoint file or folder. It is never changed.")],
    destination: Annotated[str, typer.Argument(metavar="DESTINATION", help="A new .pt or .safetensors file.")],
    only: OnlySections = None,
    dtype: Annotated[
        str | None,
        typer.Option("--dtype", metavar="DTYPE", help="Cast the weights to float16, bfloat16, float32 or float64."),
    ] = None,
    rename: Annotated[
        list[str] | None,
        typer.Option("--rename", metavar="OLD=NEW", help="Change a prefix of the weights' keys. May be repeated."),
    ] = None,
    as_json: JsonFlag = False,
    html: HtmlFile = None,
    markdown: MarkdownFile = None,
) -> int:
    """Write any checkpoint as one file. Merges the shards of FSDP, DeepSpeed and Hugging Face. Needs no GPU, process
    group or model code, and little memory.

    \b
    Examples:
      ckpt-doctor convert out/checkpoint-500 model.safetensors
      ckpt-doctor convert last.pt ema.pt --only ema --dtype bfloat16
      ckpt-doctor convert last.pt plain.pt --rename module.=
    """
    from ..changes_report import mended_document
    from .convert import convert_checkpoint

    files = checked_outputs({"--html": html, "--markdown": markdown}, [source], destination)
    with progress_bar(percent_lines()) as progress:
        result = convert_checkpoint(
            source, destination, only=only, dtype=dtype, rename=_rules(rename or []), progress=progress
        )
    return Output(as_json, files, FailOn.error.value).emit(result, lambda: mended_document(result))


def _rules(given: list[str]) -> dict[str, str]:
    rules: dict[str, str] = {}
    for rule in given:
        old, equals, new = rule.partition("=")
        if not equals:
            raise UsageError(f"--rename {rule} is not OLD=NEW. To remove a prefix, write --rename {rule}=")
        if rules.setdefault(old, new) != new:
            raise UsageError(f"--rename gives {old!r} two new names. Keep one.")
    return rules
