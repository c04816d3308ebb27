"""A pickle interpreter that builds only data.

The standard unpickler cannot be made safe by `find_class` alone: it sets attributes on whatever that returns, sizes
its memo from a number in the file, and hashes keys of any depth. Here a name stays a name, and a call is handed to
`Builder`, which makes plain values and placeholders.
"""

import codecs
import pickle
import struct
from collections.abc import Callable
from typing import Any

from ....base.errors import DamagedError, TruncatedError
from ...index import Source
from ...storage.file_bytes import OpenFile, read_at
from .. import limits
from .builder import Builder

_U32, _I32 = struct.Struct("<I").unpack_from, struct.Struct("<i").unpack_from


def _python2_text(raw: bytes) -> str:
    # Python 2 had one type for text and bytes. This decoding can be undone where it was bytes.
    return raw.decode("utf-8", "surrogateescape")


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _signed(raw: bytes) -> int:
    return int.from_bytes(raw, "little", signed=True)


# Opcode to (bytes in its length field, decoder).
_SIZED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    pickle.SHORT_BINUNICODE[0]: (1, _text),
    pickle.BINUNICODE8[0]: (8, _text),
    pickle.SHORT_BINSTRING[0]: (1, _python2_text),
    pickle.BINSTRING[0]: (4, _python2_text),
    pickle.SHORT_BINBYTES[0]: (1, bytes),
    pickle.BINBYTES[0]: (4, bytes),
    pickle.BINBYTES8[0]: (8, bytes),
    pickle.BYTEARRAY8[0]: (8, bytearray),
    pickle.LONG1[0]: (1, _signed),
    pickle.LONG4[0]: (4, _signed),
}


_LINES: dict[int, Callable[[bytes], Any]] = {
    pickle.INT[0]: lambda line: line == b"01" if line in (b"00", b"01") else int(line),
    pickle.LONG[0]: lambda line: int(line.rstrip(b"L")),
    pickle.FLOAT[0]: float,
    pickle.UNICODE[0]: lambda line: codecs.decode(line, "raw-unicode-escape"),
}


_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False, pickle.EMPTY_TUPLE[0]: ()}


_EMPTY: dict[int, Callable[[], Any]] = {
    pickle.EMPTY_DICT[0]: dict,
    pickle.EMPTY_LIST[0]: list,
    pickle.EMPTY_SET[0]: set,
}


def read_pickle(data: bytes, builder: Builder, complete: bool = True) -> tuple[Any, int]:
    """The tree of the pickle that `data` starts with, and its length. Unless `complete`, the data may stop short."""
    machine = _Machine(data, builder)
    try:
        return machine.run(0)
    except (IndexError, KeyError, TypeError, ValueError, AttributeError, OverflowError, struct.error) as error:
        if not complete and machine.position + 8 > len(data):
            raise TruncatedError("it ends inside its index") from None
        raise DamagedError(f"its index is malformed near byte {machine.position} ({type(error).__name__})") from None


class _Machine:
    def __init__(self, data: bytes, builder: Builder) -> None:
        self.data, self.builder = data, builder
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.position = 0

    def run(self, at: int) -> tuple[Any, int]:
        # This loop is most of an index's cost, so the opcodes of a tensor are inline, the commonest first.
        data, stack, marks, memo, builder = self.data, self.stack, self.marks, self.memo, self.builder
        push, pop = stack.append, stack.pop
        try:
            for _ in range(limits.INSTRUCTIONS):
                op = data[at]
                at += 1
                if op == 0x72:  # LONG_BINPUT
                    memo[_U32(data, at)[0]] = stack[-1]
                    at += 4
                elif op == 0x68:  # BINGET
                    push(memo[data[at]])
                    at += 1
                elif op == 0x4B:  # BININT1
                    push(data[at])
                    at += 1
                elif op == 0x28:  # MARK
                    marks.append(len(stack))
                elif op == 0x74:  # TUPLE
                    mark = marks.pop()
                    stack[mark:] = [tuple(stack[mark:])]
                elif op == 0x52:  # REDUCE
                    args = pop()
                    stack[-1] = builder.call(stack[-1], args)
                elif op == 0x58:  # BINUNICODE
                    at, begin = at + 4 + _U32(data, at)[0], at + 4
                    push(_text(self._bytes(begin, at)))
                elif op in _CONSTANTS:
                    push(_CONSTANTS[op])
                elif op == 0x6A:  # LONG_BINGET
                    push(memo[_U32(data, at)[0]])
                    at += 4
                elif 0x85 <= op <= 0x87:  # TUPLE1, TUPLE2, TUPLE3
                    stack[0x84 - op :] = [tuple(stack[0x84 - op :])]
                elif op == 0x4D:  # BININT2
                    push(data[at] | data[at + 1] << 8)
                    at += 2
                elif op == 0x51:  # BINPERSID
                    stack[-1] = builder.persistent(stack[-1])
                elif op == 0x4A:  # BININT
                    push(_I32(data, at)[0])
                    at += 4
                elif op == 0x94:  # MEMOIZE
                    memo[len(memo)] = stack[-1]
                elif op == 0x2E:  # STOP
                    return pop(), at
                else:
                    at = self._rare(op, at)
        finally:
            self.position = at
        raise limits.past_limit("pickle instructions", limits.INSTRUCTIONS)

    def _bytes(self, begin: int, end: int) -> bytes:
        if end > len(self.data):
            raise TruncatedError("it ends inside its index")
        return self.data[begin:end]

    def _line(self, at: int) -> tuple[bytes, int]:
        end = self.data.find(b"\n", at)
        if end < 0:
            raise TruncatedError("it ends inside its index")
        return self.data[at:end], end + 1

    def _marked(self) -> list[Any]:
        mark = self.marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def _rare(self, op: int, at: int) -> int:
        """Run one opcode that has an argument in the stream, and give the position after it."""
        stack, code = self.stack, bytes([op])
        if op in _SIZED:
            width, decode = _SIZED[op]
            end = at + width + int.from_bytes(self._bytes(at, at + width), "little")
            stack.append(decode(self._bytes(at + width, end)))
            return end
        if op in _LINES:
            line, at = self._line(at)
            stack.append(_LINES[op](line))
        elif code == pickle.BINPUT:
            self.memo[self.data[at]] = stack[-1]
            at += 1
        elif code == pickle.BINFLOAT:
            stack.append(struct.unpack_from(">d", self.data, at)[0])
            at += 8
        elif code in (pickle.GLOBAL, pickle.INST):
            module, at = self._line(at)
            name, at = self._line(at)
            named = self.builder.name(_text(module), _text(name))
            stack.append(named if code == pickle.GLOBAL else self.builder.call(named, tuple(self._marked())))
        elif code == pickle.PROTO:
            self.builder.protocol = self.data[at]
            at += 1
        elif code == pickle.FRAME:
            at += 8
        else:
            self._on_stack(code)
        return at

    def _on_stack(self, code: bytes) -> None:
        stack, builder = self.stack, self.builder
        if code[0] in _EMPTY:
            builder.count_container()
            stack.append(_EMPTY[code[0]]())
        elif code in (pickle.SETITEM, pickle.SETITEMS):
            flat = self._marked() if code == pickle.SETITEMS else [stack.pop(-2), stack.pop()]
            builder.set_items(stack[-1], flat)
        elif code in (pickle.APPEND, pickle.APPENDS, pickle.ADDITEMS):
            items = [stack.pop()] if code == pickle.APPEND else self._marked()
            builder.add_items(stack[-1], items)
        elif code == pickle.BUILD:
            state = stack.pop()
            builder.set_state(stack[-1], state)
        elif code == pickle.STACK_GLOBAL:
            name = stack.pop()
            stack[-1] = builder.name(stack[-1], name)
        elif code in (pickle.NEWOBJ, pickle.NEWOBJ_EX):
            keywords = [stack.pop()] if code == pickle.NEWOBJ_EX else []
            args = stack.pop()
            stack[-1] = builder.placeholder(stack[-1], (*args, *keywords) if keywords else args, called=False)
        elif code == pickle.OBJ:
            cls, *args = self._marked()
            stack.append(builder.placeholder(cls, tuple(args), called=False))
        elif code == pickle.FROZENSET:
            items = self._marked()
            stack.append(frozenset(map(builder.key, items)))
        elif code == pickle.POP:
            (self.marks if self.marks and self.marks[-1] == len(stack) else stack).pop()
        elif code == pickle.POP_MARK:
            self._marked()
        elif code == pickle.DUP:
            stack.append(stack[-1])
        else:
            raise DamagedError(f"its index has the pickle instruction {code!r}, which torch.save does not write")


def read_pickle_at(file: OpenFile, source: Source, offset: int, end: int | None = None) -> tuple[Any, int, Builder]:
    """The tree, the file position after it, and its builder. Reads little of what follows, which is tensor data."""
    end = source.size if end is None else end
    window = 2**16
    while True:
        builder = Builder(source)
        data = read_at(file, offset, min(window, end - offset))
        try:
            root, length = read_pickle(data, builder, complete=False)
            return root, offset + length, builder
        except TruncatedError:
            if offset + window >= end:
                raise
            if window >= limits.INDEX_BYTES:
                raise limits.past_limit("bytes of index", limits.INDEX_BYTES) from None
            window *= 8
