"""Makes changes with LibCST, which keeps the encoding, line endings, indentation and comments of a file."""

import ast
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import libcst as cst

from .changes import Change, Insert, SetArgument
from .files import NoEdit, SourceFile

_Line = TypeVar("_Line", cst.SimpleStatementLine, cst.SimpleStatementSuite)
_Statement = cst.BaseSmallStatement | cst.BaseCompoundStatement


def transformed(file: SourceFile, changes: Sequence[Change]) -> bytes:
    name = os.path.basename(file.path)
    try:
        module = cst.parse_module(file.data)
        transformer = _Transformer(file, changes)
        edited = module.visit(transformer).bytes
    except (cst.ParserSyntaxError, cst.CSTValidationError, RecursionError, UnicodeError):
        raise NoEdit(f"LibCST cannot parse {name}") from None
    if module.bytes != file.data or transformer.count != len(file.statements):
        raise NoEdit(f"LibCST would change other lines of {name} too")
    return edited


class _Transformer(cst.CSTTransformer):
    """Both kinds of tree have the same statements in the same order, so a statement is found by counting."""

    def __init__(self, file: SourceFile, changes: Sequence[Change]) -> None:
        self._file, self._changes = file, changes
        self.count = 0
        self._open: list[ast.stmt] = []
        self._originals: dict[cst.CSTNode, ast.stmt] = {}

    def on_visit(self, node: cst.CSTNode) -> bool:
        if isinstance(node, _Statement):
            self._originals[node] = self._file.statements[self.count]
            self._open.append(self._originals[node])
            self.count += 1
        return True

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if isinstance(original_node, _Statement):
            self._open.pop()
        if isinstance(original_node, cst.Call):
            return self._with_arguments(original_node, updated_node)
        if isinstance(original_node, cst.SimpleStatementSuite):
            return self._within_line(original_node.body, updated_node, slice(None))
        if isinstance(original_node, cst.SimpleStatementLine):
            line = self._within_line(original_node.body, updated_node, slice(1, -1))
            return self._between_lines(original_node.body[0], line, original_node.body[-1])
        if isinstance(original_node, cst.BaseCompoundStatement):
            return self._between_lines(original_node, updated_node, original_node)
        return updated_node

    def _added(self, node: cst.CSTNode, is_before: bool) -> list[cst.BaseSmallStatement]:
        wanted = (self._file, self._originals[node], is_before)
        codes = [change.code for change in self._changes if isinstance(change, Insert) and change.position == wanted]
        deleted = [code.removeprefix("del ") for code in codes if code.startswith("del ")]
        if deleted:
            codes = [f"del {', '.join(deleted)}", *(code for code in codes if not code.startswith("del "))]
        return [cst.ensure_type(cst.parse_statement(code), cst.SimpleStatementLine).body[0] for code in codes]

    def _between_lines(
        self, first: cst.CSTNode, node: cst.SimpleStatementLine | cst.BaseCompoundStatement, last: cst.CSTNode
    ) -> object:
        before = [cst.SimpleStatementLine([added]) for added in self._added(first, is_before=True)]
        after = [cst.SimpleStatementLine([added]) for added in self._added(last, is_before=False)]
        if before:
            # Blank lines and comments stay at the top of what they introduce.
            before[0] = before[0].with_changes(leading_lines=node.leading_lines)
            node = node.with_changes(leading_lines=[])
        return cst.FlattenSentinel([*before, node, *after]) if before or after else node

    def _within_line(self, originals: Sequence[cst.BaseSmallStatement], line: _Line, gaps: slice) -> _Line:
        """For `a; b` and `if x: a`. `gaps` leaves out the two ends, where they can have lines of their own."""
        parts: list[list[cst.BaseSmallStatement]] = []
        for original, statement in zip(originals, line.body, strict=True):
            parts += [self._added(original, is_before=True), [statement], self._added(original, is_before=False)]
        return line.with_changes(body=[statement for part in parts[gaps] for statement in part])

    def _with_arguments(self, original: cst.Call, call: cst.Call) -> cst.Call:
        for change in self._changes:
            if isinstance(change, SetArgument) and self._file.statement_of(change.call) is self._open[-1]:
                code = cst.Module([]).code_for_node(original)
                if ast.dump(ast.parse(f"({code})", mode="eval").body) == ast.dump(change.call):
                    call = _with_argument(call, change)
        return call


def _with_argument(call: cst.Call, change: SetArgument) -> cst.Call:
    value, arguments = cst.parse_expression(change.code), list(call.args)
    is_given_by_name = any(keyword.arg == change.keyword for keyword in change.call.keywords)
    for index, argument in enumerate(arguments):
        is_positional = not argument.keyword and not argument.star
        is_named = argument.keyword is not None and argument.keyword.value == change.keyword
        if is_named or (is_positional and index == change.index and not is_given_by_name):
            arguments[index] = argument.with_changes(value=value)
            return call.with_changes(args=arguments)
    return _with_new_last_argument(call, change.keyword, value)


def _with_new_last_argument(call: cst.Call, keyword: str, value: cst.BaseExpression) -> cst.Call:
    tight, arguments = cst.SimpleWhitespace(""), list(call.args)
    # The new last argument takes over what followed the old one: a comma, a comment, a line break.
    last = arguments.pop()
    added = last.with_changes(value=value, keyword=cst.Name(keyword), equal=cst.AssignEqual(tight, tight))
    indented = call.whitespace_before_args
    if isinstance(last.comma, cst.Comma) and isinstance(indented, cst.ParenthesizedWhitespace):
        ending = last.comma.whitespace_after
        if isinstance(ending, cst.ParenthesizedWhitespace):
            # One argument a line: the comment stays with its own.
            plain = ending.with_changes(first_line=cst.TrailingWhitespace())
            added = added.with_changes(comma=cst.Comma(whitespace_after=plain))
            own_line = indented.with_changes(first_line=ending.first_line, empty_lines=[])
            last = last.with_changes(comma=cst.Comma(whitespace_after=own_line))
            return call.with_changes(args=[*arguments, last, added])
    last = last.with_changes(comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=tight)
    return call.with_changes(args=[*arguments, last, added])
