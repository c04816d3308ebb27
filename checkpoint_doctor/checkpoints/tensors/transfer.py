"""Streaming file bytes into tensors that already exist.

Each thread has one buffer of CHUNK_BYTES, so host memory does not grow with the file. Casts and changes of layout
happen on the host, because a temporary on the GPU would change the allocator's layout for the rest of the run.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from zlib_ng.zlib_ng import crc32

from ...base.dtypes import ITEM_BYTES, word_bytes
from ...base.errors import CheckpointError, DamagedError, MismatchError
from ...base.host import memory_at
from ...base.memory import ALIGNMENT, CHUNK_BYTES, rounded_up
from ...base.text import MIB, listing
from ..formats.non_finite import scan_chunk
from ..index import DenseTensor, Storage
from ..storage.file_bytes import OpenFile, opened, plan_reads, read_into, reading_threads
from ..storage.private_copy import NoPrivateCopy, make_private
from ..threads import share
from .buffers import allows_threads, host_buffer
from .pieces import Copy, Piece, checksum_matches, cover, split

# Bytes that are read only for their checksum are then still in the core's cache.
_CHECKED_AT_ONCE_BYTES = 2 * MIB


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise MismatchError(
            f"The checkpoint holds {name} tensors, which torch {torch.__version__} lacks. Upgrade torch."
        )
    return dtype


def transfer(copies: list[Copy], verify: bool) -> dict[str, bool]:
    """Fill every target. Raises DamagedError, naming the tensors, once all are written.

    Returns the names of the scanned copies that are not finite, each with whether it has NaN and not only Inf.
    """
    by_storage: dict[Storage, list[Piece]] = {}
    names: dict[Storage, str] = {}
    for copy in copies:
        if copy.saved.storage is not None:
            names.setdefault(copy.saved.storage, copy.name)
    _inflate({storage: name for storage, name in names.items() if storage.encoding == "deflate"}, verify)
    for copy in copies:
        for piece in split(copy.saved, copy.target, CHUNK_BYTES):
            piece.scanned_for = copy if copy.is_scanned else None
            by_storage.setdefault(piece.storage, []).append(piece)
    pieces = _read_all(by_storage, names, verify, {copy.target.device for copy in copies})
    non_finite: dict[str, bool] = {}
    for piece in pieces:
        if piece.scanned_for and (piece.has_nan or piece.has_inf):
            non_finite[piece.scanned_for.name] = piece.has_nan or non_finite.get(piece.scanned_for.name, False)
    return non_finite


def check(names: dict[Storage, str]) -> None:
    """Raises DamagedError unless each raw storage matches its checksum."""
    _read_all({storage: [] for storage in names}, names, True, set())


def _read_all(
    by_storage: dict[Storage, list[Piece]], names: dict[Storage, str], verify: bool, devices: set[torch.device]
) -> list[Piece]:
    checked = [storage for storage in by_storage if verify and storage.crc32 is not None]
    for storage in checked:
        by_storage[storage] = cover(storage, by_storage[storage], min(CHUNK_BYTES, _CHECKED_AT_ONCE_BYTES))
    # The caller's streams order our writes after any queued kernel that still uses the same memory.
    streams = {device: torch.cuda.current_stream(device) for device in devices if device.type == "cuda"}
    # In the order of the file, the kernel reads ahead, and a batch of small pieces is one request to a store.
    pieces = list(itertools.chain.from_iterable(by_storage.values()))
    pieces.sort(key=lambda piece: (id(piece.storage.source), _place_in_file(piece)))
    batches = _batches(pieces)
    # Less does not pay for threads and pinning, even from several files. Late placement moves each group by itself.
    is_large = sum(_padded(piece.nbytes) for piece in pieces) > CHUNK_BYTES
    if is_large and allows_threads(devices):
        fetching_threads = reading_threads({storage.source for storage in by_storage})
        share(batches, partial(_work, streams, len(batches) > 1), fetching_threads, in_runs=not fetching_threads)
    elif batches:
        _work(streams, False, iter(batches))
    if damaged := [names[storage] for storage in checked if not checksum_matches(storage, by_storage[storage])]:
        raise DamagedError(f"the data of {listing(damaged)} does not match its checksum")
    return pieces


def _inflate(names: dict[Storage, str], verify: bool) -> None:
    """Deflated data can be read only from its start, so it is unpacked before it is cut into pieces."""
    try:
        if names:
            make_private(names, verify, check)
    except NoPrivateCopy as reason:
        raise CheckpointError(f"Its compressed data cannot be unpacked: {reason}.") from None


def _padded(nbytes: int) -> int:
    return rounded_up(nbytes, ALIGNMENT)


def _place_in_file(piece: Piece) -> tuple[int, int]:
    assert piece.storage.offset is not None
    start = piece.storage.offset + piece.start
    return start, start + piece.nbytes


def _batches(pieces: list[Piece]) -> list[list[Piece]]:
    """Small pieces of one file share a buffer, and so one wait for the device."""
    batches: list[list[Piece]] = []
    room = 0
    for piece in pieces:
        if _padded(piece.nbytes) > room or piece.storage.source is not batches[-1][0].storage.source:
            batches.append([])
            room = CHUNK_BYTES
        batches[-1].append(piece)
        room -= _padded(piece.nbytes)
    return batches


def _work(streams: dict[torch.device, Any], worth_pinning: bool, batches: Iterator[list[Piece]]) -> None:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode())
        for device, stream in streams.items():
            # A new thread starts on cuda:0, where pinning or asking for a stream would make a context.
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.cuda.stream(stream))
        pinned_for = next(iter(streams), None) if worth_pinning else None
        _Worker(streams, stack.enter_context(host_buffer(_padded(CHUNK_BYTES), pinned_for))).run(batches)


class _Worker:
    def __init__(self, streams: dict[torch.device, Any], buffer: memoryview) -> None:
        self.streams, self.buffer = streams, buffer
        self.in_flight: set[torch.device] = set()

    def run(self, batches: Iterator[list[Piece]]) -> None:
        for source, of_one_file in itertools.groupby(batches, lambda batch: batch[0].storage.source):
            with opened(source) as file:
                for batch in of_one_file:
                    try:
                        self._move(file, batch)
                    finally:
                        # The buffer is free again only once the device has read it.
                        while self.in_flight:
                            self.streams[self.in_flight.pop()].synchronize()

    def _move(self, file: OpenFile, batch: list[Piece]) -> None:
        plan_reads(file, map(_place_in_file, batch))
        at = 0
        for piece in batch:
            target = piece.target
            if target is not None and target.is_cpu and piece.layout is None:
                _read(file, piece, memory_at(target.data_ptr(), piece.nbytes))
                continue
            memory = self.buffer[at : at + piece.nbytes]
            _read(file, piece, memory)
            if target is None:
                continue
            if piece.layout is not None:
                _convert(memory, piece.layout, target)
                continue
            # Each call into torch gives up the GIL and queues for it again, so the last copy is also the wait.
            waits = piece is batch[-1] or not target.is_cuda
            target.copy_(torch.frombuffer(memory, dtype=target.dtype), non_blocking=not waits)
            if waits:
                self.in_flight.discard(target.device)
            else:
                self.in_flight.add(target.device)
                at += _padded(piece.nbytes)


def _read(file: OpenFile, piece: Piece, memory: memoryview) -> None:
    assert piece.storage.offset is not None
    read_into(file, memory, piece.storage.offset + piece.start)
    if piece.checked:
        piece.crc32 = crc32(memory)
    if copy := piece.scanned_for:
        kinds = {nan for _, nan in scan_chunk(memory, piece.start, [(copy.name, copy.saved)], piece.storage.big_endian)}
        piece.has_nan, piece.has_inf = True in kinds, False in kinds


def _convert(memory: memoryview, saved: DenseTensor, target: torch.Tensor) -> None:
    if saved.storage and saved.storage.big_endian and ITEM_BYTES[saved.dtype] > 1:
        words = torch.frombuffer(memory, dtype=torch.uint8).view(-1, word_bytes(saved.dtype))
        words.copy_(words.flip(1))
    values = torch.frombuffer(memory, dtype=torch_dtype(saved.dtype)).as_strided(saved.shape, saved.stride)
    values = values.conj() if saved.conj else values
    values = values.neg() if saved.neg else values
    target.copy_(torch.empty_like(target, device="cpu").copy_(values) if target.is_cuda else values)
