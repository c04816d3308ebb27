"""A plain tree as a safetensors file. The library would need every tensor in memory at once."""

import json
from collections.abc import Hashable

from ...base.dtypes import ITEM_BYTES
from ...base.errors import UsageError
from ...base.results import Change, Dropped, Mended
from ..formats.readers.safetensors_file import DTYPES
from ..index import CompoundTensor, DenseTensor, SavedTensor
from .trees import leaves
from .values import Values, tie_of, values_of

_CODES = {dtype: code for code, dtype in DTYPES.items()}


def safetensors_parts(root: object, metadata: dict[str, str], result: Mended) -> list[bytes | Values]:
    """The header, and then each tensor's data. A tensor's name is its dotted path."""
    named: dict[str, Values] = {}
    first_names: dict[Hashable, str] = {}
    for name, leaf in leaves(root).items():
        if not isinstance(leaf, SavedTensor):
            result.dropped.append(Dropped(name, "It is no tensor, and a safetensors file holds nothing else."))
            continue
        named[name or "tensor"] = _writable(leaf, name)
        if leaf.numel and (first := first_names.setdefault(tie_of(leaf), name)) != name:
            change = f"It was tied to {first}. safetensors has no ties, so it is now a copy."
            result.changed.append(Change(name, change, noticed=False))
    if not named:
        raise UsageError("there are no tensors to write, and a safetensors file holds nothing else")
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    # The widest types come first, so that every tensor is aligned.
    in_order = sorted(named.items(), key=lambda item: -ITEM_BYTES[item[1].dtype])
    at = 0
    for name, values in in_order:
        shape = list(values.shape)
        if _CODES[values.dtype] == "F4":
            shape[-1] *= 2
        header[name] = {"dtype": _CODES[values.dtype], "shape": shape, "data_offsets": [at, at + values.nbytes]}
        at += values.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *(values for _, values in in_order)]


def _writable(tensor: SavedTensor, name: str) -> Values:
    if isinstance(tensor, CompoundTensor):
        what = f"is {tensor.kind}"
    elif isinstance(tensor, DenseTensor) and tensor.storage is None:
        what = "is a meta tensor"
    elif tensor.dtype not in _CODES or (_CODES[tensor.dtype] == "F4" and not tensor.shape):
        what = f"has the dtype {tensor.dtype}"
    elif name == "__metadata__":
        what = "has a reserved name"
    else:
        assert isinstance(tensor, Values | DenseTensor)
        return values_of(tensor, name)
    raise UsageError(f"{name} {what}, which safetensors cannot hold. Write a .pt file")
