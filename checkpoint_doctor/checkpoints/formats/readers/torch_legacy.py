"""The two formats without a zip: what torch.save wrote before 1.6, and what pickle.dump writes for tensors."""

import itertools
import pickle
import struct
from functools import cache
from typing import Any

from ....base.errors import DamagedError, TruncatedError, UnreadableError
from ...index import Damage, DenseTensor, Global, Index, Placeholder, Span
from ...storage.file_bytes import OpenFile, Spool, expect_small_read, opened, read_at
from .. import limits
from ..pickles.builder import Builder
from ..pickles.pickle_machine import read_pickle, read_pickle_at

_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_LOAD_FROM_BYTES = "torch.storage._load_from_bytes"
_BYTES_CODES = pickle.SHORT_BINBYTES + pickle.BINBYTES + pickle.BINBYTES8
_WINDOW_BYTES = 2**16
# An instruction's length is told by this many of its first bytes, and so is a storage.
_LOOKAHEAD_BYTES = 2**11


def looks_like_torch_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and _MAGIC in head[:32]


def read_torch_legacy(file: OpenFile, span: Span) -> Index:
    source, at = span.source, span.start
    for _ in ("magic number", "version", "system"):
        _, at, _ = read_pickle_at(file, source, at, span.end)
    root, at, builder = read_pickle_at(file, source, at, span.end)
    index = Index(source.path, "torch-legacy", root, [source], None, builder.globals, builder.protocol)
    try:
        keys, at, _ = read_pickle_at(file, source, at, span.end)
    except TruncatedError:
        keys = []
    index.parsed_bytes = at - span.start
    if not isinstance(keys, list) or not all(isinstance(key, str) and key in builder.storages for key in keys):
        raise DamagedError("its list of storages does not match its index")
    for size_at in itertools.accumulate((8 + builder.storages[key].nbytes for key in keys[:-1]), initial=at):
        expect_small_read(source, size_at, 8)
    for key in keys:
        storage = builder.storages[key]
        if at + 8 + storage.nbytes > span.end:
            break
        if int.from_bytes(read_at(file, at, 8), "little") * builder.element_bytes[key] != storage.nbytes:
            raise DamagedError(f"the storage at byte {at:,} does not have the size that its index gives")
        storage.offset = at + 8
        at += 8 + storage.nbytes
    if any(storage.offset is None for storage in builder.storages.values()):
        index.damage.append(Damage("truncated", f"it ends at byte {span.size:,}, inside its tensor data"))
    return index


def looks_like_pickle(head: bytes) -> bool:
    return head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def mentions_tensors(head: bytes) -> bool:
    return b"_load_from_bytes" in head


def read_plain_pickle(file: OpenFile, span: Span) -> Index:
    skeleton, stored = _without_storages(file, span)
    builder = _StorageBuilder(span, stored)
    root, _ = read_pickle(skeleton, builder)
    if not builder.tensors:
        raise UnreadableError("it is a plain pickle that holds no tensors. Give a file from torch.save")
    index = Index(span.source.path, "pickle", root, [span.source], "pickle.dump", builder.globals, builder.protocol)
    index.parsed_bytes = len(skeleton) + builder.parsed_bytes
    return index


def _without_storages(file: OpenFile, span: Span) -> tuple[bytes, list[Span]]:
    """The pickle with a number in each storage's place, and where the storages are. Their data is not read."""
    skeleton = bytearray()
    stored: list[Span] = []
    at = window_start = window_end = span.start
    window = b""
    for _ in range(limits.INSTRUCTIONS):
        if at >= span.end:
            raise TruncatedError("it is a plain pickle that ends early")
        if at + _LOOKAHEAD_BYTES > window_end and window_end < span.end:
            window = read_at(file, at, min(_WINDOW_BYTES, span.end - at))
            window_start, window_end = at, at + len(window)
        here = at - window_start
        code = window[here : here + 1]
        header_bytes, payload_bytes = _instruction_size(window, here)
        payload, end = at + header_bytes, at + header_bytes + payload_bytes
        if end > span.end:
            raise TruncatedError("it is a plain pickle that ends early")
        head = window[here + header_bytes : here + header_bytes + min(32, payload_bytes)]
        if code in _BYTES_CODES and looks_like_torch_legacy(head):
            skeleton += pickle.BININT + struct.pack("<i", len(stored)) + pickle.BINPERSID
            stored.append(Span(span.source, payload, end))
        elif len(skeleton) + end - at > limits.INDEX_BYTES:
            raise limits.past_limit("bytes of index", limits.INDEX_BYTES)
        elif end <= window_end:
            skeleton += window[here : end - window_start]
        else:
            skeleton += read_at(file, at, end - at)
        if code == pickle.STOP:
            return bytes(skeleton), stored
        at = end
    raise limits.past_limit("pickle instructions", limits.INSTRUCTIONS)


@cache
def _argument_sizes() -> dict[int, tuple[int, int, int]]:
    """For each opcode: the bytes of its fixed argument, the bytes of its length field, and its lines of text."""
    import pickletools

    length_fields = {
        pickletools.TAKEN_FROM_ARGUMENT1: 1,
        pickletools.TAKEN_FROM_ARGUMENT4: 4,
        pickletools.TAKEN_FROM_ARGUMENT4U: 4,
        pickletools.TAKEN_FROM_ARGUMENT8U: 8,
    }
    sizes = {}
    for opcode in pickletools.opcodes:
        size = opcode.arg.n if opcode.arg else 0
        if size == pickletools.UP_TO_NEWLINE:
            sizes[ord(opcode.code)] = (0, 0, 2 if opcode.name in ("GLOBAL", "INST") else 1)
        else:
            sizes[ord(opcode.code)] = (max(size, 0), length_fields.get(size, 0), 0)
    return sizes


def _instruction_size(window: bytes, at: int) -> tuple[int, int]:
    """The bytes of the instruction at `at` up to its payload, and those of its payload."""
    try:
        fixed_bytes, length_bytes, lines = _argument_sizes()[window[at]]
    except (KeyError, IndexError):
        raise DamagedError("it is a plain pickle with an unknown instruction") from None
    end = at + 1 + fixed_bytes + length_bytes
    for _ in range(lines):
        end = window.find(b"\n", end) + 1
        if not end:
            raise TruncatedError("it is a plain pickle that ends early")
    return end - at, int.from_bytes(window[end - length_bytes : end], "little")


class _StorageBuilder(Builder):
    """Reads the call that would load a storage from bytes as a reference to those bytes."""

    def __init__(self, span: Span, stored: list[Span]) -> None:
        super().__init__(span.source)
        # A stand-in stays inert where such bytes are an ordinary value, and no storage.
        self._stand_ins = [Placeholder("builtins.bytes") for _ in stored]
        self._places = dict(zip(self._stand_ins, stored, strict=True))
        self._spool = Spool(span.source.path)
        self.tensors: dict[Placeholder | bytes, DenseTensor] = {}
        self.parsed_bytes = 0

    def persistent(self, saved_id: Any) -> Placeholder:
        if type(saved_id) is not int:
            raise UnreadableError("it is a plain pickle that refers to data outside it. Give a file from torch.save")
        return self._stand_ins[saved_id]

    def call(self, function: Any, args: Any) -> Any:
        if type(function) is not Global or function.name != _LOAD_FROM_BYTES:
            return super().call(function, args)
        (saved,) = args
        if not isinstance(saved, Placeholder | bytes):
            raise TypeError("not bytes")
        if saved not in self.tensors:
            # Protocol 2 spells bytes as text, so the file does not hold them as they are.
            place = self._spool.append([saved]) if isinstance(saved, bytes) else self._places[saved]
            self.tensors[saved] = self._read_storage(place)
        return self.tensors[saved]

    def _read_storage(self, place: Span) -> DenseTensor:
        with opened(place.source) as file:
            inner = read_torch_legacy(file, place)
        if inner.damage or not isinstance(inner.root, DenseTensor):
            raise DamagedError("one of its storages is malformed")
        self.parsed_bytes += inner.parsed_bytes
        if self.parsed_bytes > limits.INDEX_BYTES:
            raise limits.past_limit("bytes of index", limits.INDEX_BYTES)
        if len(self.tensors) >= limits.TENSORS:
            raise limits.past_limit("tensors", limits.TENSORS)
        return inner.root
