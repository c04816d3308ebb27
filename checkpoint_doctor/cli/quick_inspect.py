"""Running inspect. Its plainest forms go around typer, which takes as long to start as a 4 GB file takes to inspect."""

from .output import Output
from .progress import progress_bar


def run_inspect(path: str, output: Output, verify: bool = False, tensors: bool | str = False) -> int:
    from ..api.inspect import inspect_checkpoint
    from ..report.inspection import inspection_document

    with progress_bar(verify) as progress:
        result = inspect_checkpoint(path, verify=verify, tensors=tensors, progress=progress)
    return output.emit(result, lambda: inspection_document(result))


def run_if_plain(arguments: list[str]) -> int | None:
    """The exit status of `inspect PATH [--json]`. None for any other command line."""
    paths = [word for word in arguments[1:] if word != "--json"]
    if arguments[:1] != ["inspect"] or len(paths) != 1 or paths[0].startswith("-"):
        return None
    return run_inspect(paths[0], Output("--json" in arguments, {}, "error"))
