"""Reads the user's loops around a running pass, to tell later why a resumed run never entered them."""

import ast
import linecache
from collections.abc import Iterator

from ...recording.check_events import Loop
from ...recording.places import is_users, place_at, running_lines


def running_loops() -> Iterator[Loop]:
    """From the outermost inwards."""
    for filename, line in reversed(running_lines()):
        try:
            tree = ast.parse("".join(linecache.getlines(filename) if is_users(filename) else ()))
        except (SyntaxError, ValueError):
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.For | ast.While) and node.lineno < line <= (node.end_lineno or 0):
                yield Loop(
                    **vars(place_at(filename, node.lineno)),
                    reads=_names_in(node.iter if isinstance(node, ast.For) else node.test),
                    sets=_names_in(node.target) if isinstance(node, ast.For) else [],
                )


def _names_in(tree: ast.AST) -> list[str]:
    return [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute | ast.Subscript)]
