"""A tensor's values in row-major order, read a block at a time from wherever its checkpoint keeps them."""

import itertools
import math
import operator
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32, crc32_combine

from ...base.dtypes import ITEM_BYTES, word_bytes
from ...base.errors import TruncatedError, UnreadableError
from ...base.text import MIB
from ..formats.readers.distributed_folder import unpack
from ..index import DenseTensor, Index, SavedTensor, Storage, contiguous_stride, overlap
from ..storage.file_bytes import OpenFile, Spool, is_fetched, opened, read_into, reading_threads, storage_chunks
from ..threads import THREAD_NAME
from ..tree import view_identity
from .casting import cast

Item = TypeVar("Item")
Result = TypeVar("Result")
Shape = tuple[int, ...]
# Where a block starts in its tensor, and its shape.
Block = tuple[Shape, Shape]

BLOCK_BYTES = 4 * MIB
_LOCAL_THREADS = 4
# Reading this much that nobody wants is quicker than another read.
_GAP_BYTES = 2**15
_ELEMENTS = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}


@dataclass(eq=False, slots=True, repr=False)
class Values(SavedTensor):
    """A tensor to be put together from saved chunks, each with its offsets, and cast to `dtype`."""

    name: str
    chunks: list[tuple[Shape, DenseTensor]]
    # Whether the chunks are runs of the flattened tensor, as ZeRO's are.
    is_flat: bool = False


def values_of(tensor: Values | DenseTensor, name: str) -> Values:
    if isinstance(tensor, Values):
        return tensor
    return Values(tensor.dtype, tensor.shape, name, [((0,) * len(tensor.shape), tensor)])


def tie_of(tensor: SavedTensor) -> Hashable:
    """Equal for tensors that are the same view of the same bytes."""
    flags = (tensor.conj, tensor.neg) if isinstance(tensor, DenseTensor) else ()
    return view_identity(tensor), tensor.dtype, flags


def blocks(*alike: Values) -> Iterator[Block]:
    """For tensors of one shape. Each block follows the last in row-major order, and is BLOCK_BYTES at most."""
    shape = alike[0].shape
    dtypes = {tensor.dtype for values in alike for tensor in (values, *(chunk for _, chunk in values.chunks))}
    most = BLOCK_BYTES // max(ITEM_BYTES[dtype] for dtype in dtypes)
    if math.prod(shape) <= most:
        yield from [] if 0 in shape else [((0,) * len(shape), shape)]
        return
    dim, inner = next((dim, inner) for dim, inner in enumerate(contiguous_stride(shape)) if inner <= most)
    rest, step = shape[dim + 1 :], most // inner
    for outer in itertools.product(*map(range, shape[:dim])):
        for start in range(0, shape[dim], step):
            yield (*outer, start, *(0,) * len(rest)), (*(1,) * dim, min(step, shape[dim] - start), *rest)


class Reader:
    """Reads blocks on several threads. `corrupt` then says which of the data failed its checksum."""

    def __init__(self, *indexes: Index) -> None:
        self._threads = reading_threads(source for index in indexes for source in index.sources) or _LOCAL_THREADS
        self._pool = ThreadPoolExecutor(self._threads, THREAD_NAME)
        self._unpacked: dict[DenseTensor, DenseTensor] = {}
        self._spool, self._spool_lock = Spool("a temporary copy"), threading.Lock()
        self._spooled: dict[Storage, Storage] = {}
        # For each storage: a tensor's name, and the start, size and checksum of each run that was read in one piece.
        self._read: dict[Storage, tuple[str, list[tuple[int, int, int]]]] = {}

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def in_order(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Like `map`, on threads that stay only a few items ahead, which bounds the memory."""
        ahead: deque[Future[Result]] = deque()
        for item in items:
            ahead.append(self._pool.submit(function, item))
            if len(ahead) > self._threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    def read(self, values: Values, block: Block) -> NDArray[Any]:
        """A block's little-endian bytes."""
        starts, shape = block
        if values.is_flat:
            starts, shape = (_position(starts, contiguous_stride(values.shape)),), (math.prod(shape),)
        saved_dtype = values.chunks[0][1].dtype if values.chunks else values.dtype
        out = np.empty(shape, _ELEMENTS[ITEM_BYTES[saved_dtype]])
        parts = [part for offsets, chunk in values.chunks if (part := _overlap(starts, shape, offsets, chunk))]
        if not _cover(shape, [place for _, _, place in parts]):
            raise TruncatedError(f"a part of {values.name} is in none of the files")
        for chunk, first, place in parts:
            try:
                self._read_part(values.name, chunk, first, out[place] if place else out)
            except OSError as error:
                raise UnreadableError(f"{values.name} cannot be read ({error.strerror})") from None
        return cast(out.reshape(-1), saved_dtype, values.dtype, values.name).view(np.uint8)

    def as_floats(self, name: str, *alike: DenseTensor) -> Iterator[list[NDArray[np.float32]]]:
        """The same block of each of these floating-point tensors, one block after another."""
        wide = [replace(values_of(tensor, name), dtype="float32") for tensor in alike]
        for block in blocks(*wide):
            yield [self.read(values, block).view(np.float32) for values in wide]

    def corrupt(self) -> list[str]:
        """Names of tensors. A checksum is of a whole storage, so this reads what is left of each that was used."""
        storages = [storage for storage in self._read if storage.crc32 is not None]
        checksums = self.in_order(self._checksum, storages)
        wrong = [storage for storage, found in zip(storages, checksums, strict=True) if found != storage.crc32]
        return list(dict.fromkeys(self._read[storage][0] for storage in wrong))

    @property
    def bytes_without_checksum(self) -> int:
        return sum(storage.nbytes for storage in self._read if storage.crc32 is None)

    def _read_part(self, name: str, chunk: DenseTensor, first: Shape, out: NDArray[Any]) -> None:
        if chunk not in self._unpacked:
            self._unpacked.setdefault(chunk, unpack(chunk))
        tensor = self._unpacked[chunk]
        if tensor.storage is None or tensor.storage.offset is None:
            raise TruncatedError(f"the data of {name} is not in the file")
        is_one_run = all(
            size == 1 or step == dense
            for size, step, dense in zip(out.shape, tensor.stride, contiguous_stride(out.shape), strict=True)
        )
        storage = self._seekable(tensor.storage, is_one_run)
        assert storage.offset is not None
        runs = self._read.setdefault(storage, (name, []))[1]
        start = (tensor.offset + _position(first, tensor.stride)) * out.itemsize
        part = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
        with opened(storage.source) as file:
            if is_one_run:
                read_into(file, _bytes_of(part), storage.offset + start)
                if storage.crc32 is not None:
                    runs.append((start, part.nbytes, crc32(_bytes_of(part))))
            else:
                _gather(file, storage.offset + start, tuple(step * out.itemsize for step in tensor.stride), part)
        _resolve(tensor, storage.big_endian, part)
        if part is not out:
            out[...] = part

    def _seekable(self, storage: Storage, is_one_run: bool) -> Storage:
        """A local copy of a storage that is compressed, or that would take a request for each row."""
        if storage.encoding == "raw" and (is_one_run or not is_fetched(storage.source)):
            return storage
        with self._spool_lock:
            if storage not in self._spooled:
                with opened(storage.source) as file:
                    copy = self._spool.append(storage_chunks(file, storage))
                self._spooled[storage] = replace(storage, source=copy.source, offset=copy.start, encoding="raw")
            return self._spooled[storage]

    def _checksum(self, storage: Storage) -> int:
        assert storage.offset is not None
        checksum = at = 0
        for start, nbytes, of_run in [*sorted(self._read[storage][1]), (storage.nbytes, 0, 0)]:
            if start > at:
                with opened(storage.source) as file:
                    for chunk in storage_chunks(file, replace(storage, offset=storage.offset + at, nbytes=start - at)):
                        checksum = crc32(chunk, checksum)
            if start >= at:
                checksum, at = crc32_combine(checksum, of_run, nbytes), start + nbytes
        return checksum


def _position(indices: Shape, stride: Shape) -> int:
    return int(sum(map(operator.mul, indices, stride)))


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _overlap(
    starts: Shape, shape: Shape, offsets: Shape, chunk: DenseTensor
) -> tuple[DenseTensor, Shape, tuple[slice, ...]] | None:
    """The chunk, where a block begins in it, and where that part goes in the block."""
    if (bounds := overlap(offsets, chunk, starts, shape)) is None:
        return None
    first = tuple(low - offset for (low, _), offset in zip(bounds, offsets, strict=True))
    return chunk, first, tuple(slice(low - at, high - at) for (low, high), at in zip(bounds, starts, strict=True))


def _cover(shape: Shape, places: list[tuple[slice, ...]]) -> bool:
    if len(places) == 1:
        return tuple(part.stop - part.start for part in places[0]) == shape
    filled = np.zeros(shape, bool)
    for place in places:
        filled[place] = True
    return bool(filled.all())


def _gather(file: OpenFile, at: int, strides: Shape, out: NDArray[Any]) -> None:
    """Fill `out` from a strided view. One that spans too much, or has wide gaps, is read in parts."""
    span = out.itemsize + _position(tuple(size - 1 for size in out.shape), strides)
    stride, dim = max(((step, dim) for dim, step in enumerate(strides) if out.shape[dim] > 1), default=(0, 0))
    size = out.shape[dim]
    has_gaps = stride - (span - stride * (size - 1)) > _GAP_BYTES
    if span <= BLOCK_BYTES and not has_gaps:
        spanned = np.empty(span, np.uint8)
        read_into(file, spanned.data, at)
        out[...] = np.ndarray(out.shape, out.dtype, spanned, strides=strides)
        return
    step = 1 if has_gaps else max(1, min(size // 2, BLOCK_BYTES // stride))
    for start in range(0, size, step):
        _gather(file, at + start * stride, strides, out[(slice(None),) * dim + (slice(start, start + step),)])


def _resolve(tensor: DenseTensor, big_endian: bool, part: NDArray[Any]) -> None:
    """Apply what torch.load leaves to flags: the byte order, and a lazy conjugation or negation."""
    width = word_bytes(tensor.dtype)
    words, sign = part.reshape(-1).view(f"u{width}"), np.array(1 << 8 * width - 1, f"u{width}")
    if big_endian:
        words.byteswap(inplace=True)
    if tensor.conj and "complex" in tensor.dtype:
        words[1::2] ^= sign
    if tensor.neg and "int" in tensor.dtype:
        np.negative(words, out=words)
    elif tensor.neg:
        words ^= sign
