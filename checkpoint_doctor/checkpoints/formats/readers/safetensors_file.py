"""One safetensors file. The library gives no data offsets and refuses a cut file whole, so we read the header."""

from typing import Any

from ....base.errors import DamagedError, TruncatedError, UnreadableError
from ...index import Damage, DenseTensor, Index, Span, Storage, contiguous_stride
from ...storage.file_bytes import OpenFile, read_at
from .. import limits
from ..pickles.tensor_calls import integer, sizes
from .json_file import parse_json

DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def looks_like_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and head[5:8] == b"\0\0\0"


def read_safetensors(file: OpenFile, span: Span) -> Index:
    header_bytes = int.from_bytes(read_at(file, span.start, 8), "little")
    if header_bytes > limits.INDEX_BYTES:
        raise limits.past_limit("bytes of index", limits.INDEX_BYTES)
    if 8 + header_bytes > span.size:
        raise TruncatedError("it ends inside its header")
    header = _parse_header(read_at(file, span.start + 8, header_bytes))
    metadata = header.pop("__metadata__", None)
    if len(header) > limits.TENSORS:
        raise limits.past_limit("tensors", limits.TENSORS)
    root = {}
    for name, entry in header.items():
        try:
            root[name] = _tensor(span, name, entry, span.start + 8 + header_bytes)
        except (KeyError, TypeError, ValueError, IndexError):
            raise DamagedError(f"its header's entry for {name!r} is malformed") from None
    index = Index(span.source.path, "safetensors", root, [span.source], "safetensors", parsed_bytes=header_bytes)
    if isinstance(metadata, dict):
        index.metadata = {key: value for key, value in metadata.items() if isinstance(value, str)}
    if any(tensor.storage and tensor.storage.offset is None for tensor in root.values()):
        index.damage.append(Damage("truncated", f"it ends at byte {span.size:,}, inside its tensor data"))
    return index


def _parse_header(raw: bytes) -> dict[str, Any]:
    try:
        return parse_json(raw, "its header")
    except DamagedError as error:
        # Nobody edits this JSON, and the file does not end with it: its bytes have changed.
        raise DamagedError(str(error)) from None


def _tensor(span: Span, name: str, entry: Any, data_start: int) -> DenseTensor:
    if entry["dtype"] not in DTYPES:
        raise UnreadableError(f"{name!r} has the dtype {entry['dtype']!r}, which torch does not have")
    begin, end = map(integer, entry["data_offsets"])
    shape = sizes(entry["shape"])
    if entry["dtype"] == "F4":
        shape = (*shape[:-1], shape[-1] // 2)
    storage = Storage(span.source, name, end - begin)
    if data_start + end <= span.end:
        storage.offset = data_start + begin
    tensor = DenseTensor(DTYPES[entry["dtype"]], shape, storage, contiguous_stride(shape))
    if tensor.nbytes != storage.nbytes:
        raise ValueError("shape and offsets disagree")
    return tensor
