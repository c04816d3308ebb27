"""Whether a variable's value may still be read, at each statement of one function or module."""

import ast
from collections.abc import Container
from typing import NamedTuple

from .files import Loop, last_name


class _Jumps(NamedTuple):
    """Whether the value is live where each way of leaving a block leads."""

    returned: bool
    raised: bool
    broken: bool = False
    continued: bool = False


class Liveness:
    def __init__(
        self, body: list[ast.stmt], reads: Container[ast.stmt], replaces: Container[ast.stmt], at_exit: bool
    ) -> None:
        """`reads` and `replaces` are the statements that do so themselves, and not in a block of theirs."""
        self._reads, self._replaces = reads, replaces
        self.before: dict[ast.stmt, bool] = {}
        self.after: dict[ast.stmt, bool] = {}
        self._block(body, at_exit, _Jumps(at_exit, at_exit))

    def _block(self, block: list[ast.stmt], live: bool, jumps: _Jumps) -> bool:
        """Given whether it is live after the block, says whether it is live before."""
        for statement in reversed(block):
            self.after[statement] = live or jumps.raised
            live = self._statement(statement, live, jumps) or statement in self._reads or jumps.raised
            self.before[statement] = live
        return live

    def _any_of(self, blocks: list[list[ast.stmt]], live: bool, jumps: _Jumps) -> bool:
        # Every block is gone through, so that its statements are noted.
        answers = [self._block(block, live, jumps) for block in blocks]
        return any(answers)

    def _statement(self, statement: ast.stmt, live: bool, jumps: _Jumps) -> bool:
        match statement:
            case ast.Return():
                # What asks about the statement's end is a call in it, which returns before the function does.
                self.after[statement] = jumps.returned or jumps.raised
                return jumps.returned
            case ast.Raise():
                return jumps.raised
            case ast.Break():
                return jumps.broken
            case ast.Continue():
                return jumps.continued
            case ast.If():
                return self._any_of([statement.body, statement.orelse], live, jumps)
            case ast.Match():
                return self._any_of([case.body for case in statement.cases], live, jumps) or live
            case ast.With() | ast.AsyncWith():
                if any(last_name(item.context_expr) == "suppress" for item in statement.items):
                    jumps = jumps._replace(raised=jumps.raised or live)
                return self._block(statement.body, live, jumps)
            case ast.ClassDef():
                return self._block(statement.body, live, jumps)
        if isinstance(statement, Loop):
            return self._loop(statement, live, jumps)
        # `except*` has a class of its own, from Python 3.11.
        if hasattr(statement, "handlers"):
            return self._try(statement, live, jumps)  # type: ignore[arg-type]
        return live and statement not in self._replaces

    def _loop(self, loop: Loop, live: bool, jumps: _Jumps) -> bool:
        at_head = self._block(loop.orelse, live, jumps) or (isinstance(loop, ast.While) and loop in self._reads)
        while True:
            in_body = self._block(loop.body, at_head, jumps._replace(broken=live, continued=at_head))
            if at_head or not in_body or loop in self._replaces:
                return at_head
            at_head = True

    def _try(self, statement: ast.Try, live: bool, jumps: _Jumps) -> bool:
        if statement.finalbody:
            live = self._block(statement.finalbody, live or any(jumps), jumps)
            jumps = _Jumps(live, live, live, live)
        handled = self._any_of([handler.body for handler in statement.handlers], live, jumps)
        live = self._block(statement.orelse, live, jumps)
        raised = jumps.raised or handled or statement in self._reads
        return self._block(statement.body, live, jumps._replace(raised=raised))
