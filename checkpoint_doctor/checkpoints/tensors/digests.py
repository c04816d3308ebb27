"""The one digest of tensor data. It is the same on every device, and is worked out where the data is.

The bytes are cut into rows of 32-bit words. Each word is multiplied by the random 64-bit key of its column, and each
row is added up modulo 2**64. Only those sums, and the bytes after the last whole row, go to the host and into BLAKE2.

The keys are odd and a word has half their width, so one changed word always changes its row's sum. Any other change
goes unseen with a chance of at most 2**-32. That holds for accidents, and not for data that is made to collide.
"""

import ctypes
import hashlib
import math
from collections.abc import Iterable, Iterator

import torch

from ..live.torch_internals import local_part

_ROW_WORDS = 4096
_ROW_BYTES = 4 * _ROW_WORDS
# Recordings hold digests, so other keys or another row need a new version of that format.
_KEYS = bytearray(hashlib.shake_128(b"checkpoint-doctor").digest(8 * _ROW_WORDS))
_KEYS[::8] = bytes(lowest | 1 for lowest in _KEYS[::8])
# The products take twice this. On the CPU they should stay in the cache, and a GPU should get few kernels.
_CPU_PIECE_BYTES, _DEVICE_PIECE_BYTES = 2**20, 2**23


def digest_of_bytes(pieces: Iterable[torch.Tensor], most_bytes: int) -> int:
    """Of contiguous tensors on one device, end to end, wherever they were cut. It is 0 where every byte is."""
    rows, rest = None, None
    for piece in pieces:
        data = piece.as_strided((piece.numel(),), (1,)).view(torch.uint8)
        if rest is not None and len(rest):
            data = torch.cat([rest, data])
        whole = len(data) - len(data) % _ROW_BYTES
        if whole:
            rows = rows or _Rows(data, most_bytes)
            rows.add(data[:whole])
        rest = data[whole:]
    reduced = (_on_host(rows.sums[: rows.count]) if rows else b"") + (b"" if rest is None else _on_host(rest))
    if not reduced.strip(b"\0"):
        return 0
    return int.from_bytes(hashlib.blake2b(reduced, digest_size=8).digest(), "little")


class _Rows:
    """It allocates once. Small results between large temporaries would keep the host's heap from reusing those."""

    def __init__(self, like: torch.Tensor, most_bytes: int) -> None:
        self.sums, self.count = like.new_empty(most_bytes // _ROW_BYTES, dtype=torch.int64), 0
        self._keys = torch.frombuffer(_KEYS, dtype=torch.int64).to(like.device)
        self._products = self.sums.new_empty(min(most_bytes, _piece_bytes(like)) // _ROW_BYTES, _ROW_WORDS)

    def add(self, data: torch.Tensor) -> None:
        aligned = data.clone() if data.storage_offset() % 4 else data
        for words in aligned.view(torch.int32).view(-1, _ROW_WORDS).split(len(self._products)):
            products = self._products[: len(words)].copy_(words).mul_(self._keys)
            torch.sum(products, 1, out=self.sums[self.count : self.count + len(words)])
            self.count += len(words)


def digest(tensor: torch.Tensor, on_host: bool = False) -> int:
    """Of the values in their order, whatever the strides. Narrower floats count as the float32 that they equal.

    `on_host` is slower, and is for where the device's memory is being measured or has run out.
    """
    values = local_part(tensor).detach()
    values = values.cpu() if on_host else values
    if values.layout != torch.strided:
        values = values.to_dense()
    elif values.is_quantized:
        values = values.int_repr()
    return digest_of_bytes(map(_comparable, _pieces(values)), values.numel() * max(4, values.element_size()))


def combined(*parts: object) -> int:
    """One digest for several, or for text."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest(), "little")


def _piece_bytes(tensor: torch.Tensor) -> int:
    return _CPU_PIECE_BYTES if tensor.is_cpu else _DEVICE_PIECE_BYTES


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views that are small enough to copy."""
    most = _piece_bytes(tensor) // max(4, tensor.element_size())
    if tensor.numel() <= most:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(most)
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        for part in tensor.split(max(1, most // tensor[0].numel())):
            yield from _pieces(part)


def _comparable(piece: torch.Tensor) -> torch.Tensor:
    # torch cannot convert the floats that it packs in pairs.
    if piece.is_floating_point() and piece.element_size() < 4 and not str(piece.dtype).endswith("_x2"):
        # Devices widen a NaN to different bits.
        piece = piece.float().nan_to_num_(math.nan, math.inf, -math.inf)
    return piece.resolve_conj().resolve_neg().contiguous()


def _on_host(tensor: torch.Tensor) -> bytes:
    # Not through NumPy, which need not be installed.
    copied = tensor.cpu()
    return ctypes.string_at(copied.data_ptr(), copied.nbytes)
