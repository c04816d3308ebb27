"""Telling from a frame's current instruction what it is asking about a waiting tensor."""

import dis
import functools
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

import torch

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
# In some versions of Python these go with a call or a jump, which stands for their effect on the stack.
_COMPANIONS = ("PRECALL", "KW_NAMES", "NOT_TAKEN")
# Classes such as torch.cuda.FloatTensor. For them, `isinstance` reads the tensor's device.
_LEGACY_CLASS = type(torch.FloatTensor)
_LEGACY_NAME = re.compile(r"(Double|Float|Half|BFloat16|Long|Int|Short|Char|Byte|Bool)Tensor")


def is_asking_isinstance(frame: FrameType) -> bool:
    """Whether the frame is in a call of `isinstance` itself, and not of C++ code that is about to use the tensor.

    A wrong "no" only wakes the tensor early.
    """
    if frame.f_code.co_name == "__instancecheck__":
        return True
    names = _isinstance_calls(frame.f_code).get(frame.f_lasti)
    if names is None:
        return False
    return not any(_LEGACY_NAME.fullmatch(name) or type(frame.f_globals.get(name)) is _LEGACY_CLASS for name in names)


def is_reading_class(frame: FrameType) -> bool:
    """Whether the frame spells out `t.__class__`, or is in a call of `getattr`."""
    code, at = frame.f_code.co_code, frame.f_lasti
    # In code that has run a few times, Python 3.12 points into the cache that follows the instruction.
    while dis.opname[code[at]] == "CACHE":
        at -= 2
    return dis.opname[code[at]] in ("LOAD_ATTR", "LOAD_METHOD") or at in _getattr_calls(frame.f_code)


@functools.lru_cache(maxsize=512)
def _getattr_calls(code: CodeType) -> set[int]:
    return {offset for arguments in (2, 3) for _, call, _ in _calls(code, "getattr", arguments) for offset in call}


@functools.lru_cache(maxsize=4096)
def type_lookups(code: CodeType) -> set[int]:
    """The offsets at which the code looks up the name `type` in order to call it with one argument."""
    return {offset for lookup, _, _ in _calls(code, "type", 1) for offset in lookup}


@functools.lru_cache(maxsize=512)
def _isinstance_calls(code: CodeType) -> dict[int, list[str]]:
    """The names in the arguments of each call of `isinstance`, by the call's offset."""
    return {offset: names for _, call, names in _calls(code, "isinstance", 2) for offset in call}


def _calls(code: CodeType, function: str, arguments: int) -> Iterator[tuple[list[int], list[int], list[str]]]:
    """For each call: the offsets that look the function up, those that call it, and the names between."""
    instructions = list(dis.get_instructions(code))

    def offsets(at: int, prefix: str) -> list[int]:
        has_prefix = instructions[at - 1].opname == prefix
        return [instruction.offset for instruction in instructions[at - has_prefix : at + 1]]

    for start, first in enumerate(instructions):
        if first.opname not in _LOADS or first.argval != function:
            continue
        # How many values are on the stack above the function. One path through the arguments is followed.
        depth, skip_to = 0, 0
        names: list[str] = []
        for at in range(start + 1, len(instructions)):
            instruction = instructions[at]
            name = instruction.opname
            if instruction.offset < skip_to or name in _COMPANIONS:
                continue
            if at == start + 1 and name == "PUSH_NULL" and sys.version_info >= (3, 13):
                continue
            if name in ("CALL", "CALL_FUNCTION") and depth == instruction.arg == arguments:
                yield offsets(start, "EXTENDED_ARG"), offsets(at, "PRECALL"), names
                break
            if name == "JUMP_FORWARD":
                skip_to = instruction.argval
            if isinstance(instruction.argval, str):
                names.append(instruction.argval)
            if name == "CALL":
                depth -= (instruction.arg or 0) + 1
            else:
                depth += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
            # The function itself has been used for something else. A condition leaves it alone.
            is_condition = "JUMP" in name or name in ("POP_TOP", "EXTENDED_ARG")
            if depth < 0 or (depth == 0 and not is_condition) or name.startswith(("RETURN", "RAISE")):
                break
