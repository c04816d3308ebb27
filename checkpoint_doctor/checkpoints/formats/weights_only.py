"""What torch.load accepts by default, which since torch 2.6 is weights_only=True."""

from ...base.dtypes import ITEM_BYTES
from ..index import Index
from .pickles.tensor_calls import STORAGE_DTYPES, TENSOR_CALLS

# Pickle writes a longer one with an opcode that weights_only lacks.
MOST_INT_BITS = 255 * 8 - 1
_ACCEPTED = {
    *TENSOR_CALLS,
    *(
        f"torch.{name}"
        for name in [*ITEM_BYTES, "Size", "Tensor", "device", "per_tensor_affine", "per_tensor_symmetric"]
    ),
    *(f"torch.per_channel_{name}" for name in ("affine", "symmetric", "affine_float_qparams")),
    *(f"{home}.{name}" for home in ("torch", "torch.cuda", "torch.storage") for name in STORAGE_DTYPES),
    *(f"builtins.{name}" for name in ("bytearray", "set", "complex")),
    "_codecs.encode",
    "collections.Counter",
    "collections.OrderedDict",
    "torch._tensor._rebuild_from_type_v2",
    "torch.serialization._get_layout",
}


def refusals(index: Index) -> list[str]:
    """Why a plain torch.load would refuse the file. Empty where it would not, or is not its loader."""
    if index.format in ("torchscript", "dcp", "deepspeed", "pickle"):
        return []
    protocol = [f"pickle protocol {index.pickle_protocol}"] if (index.pickle_protocol or 2) >= 4 else []
    return protocol + sorted(index.globals - _ACCEPTED)
