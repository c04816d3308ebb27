"""Element types, by torch's names."""

_BY_SIZE = {
    1: "bool uint8 int8 qint8 quint8 quint4x2 quint2x4 bits8 bits1x8 bits2x4 bits4x2 float4_e2m1fn_x2 "
    "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu",
    2: "float16 bfloat16 int16 uint16 bits16",
    4: "float32 int32 uint32 qint32 complex32",
    8: "float64 int64 uint64 complex64",
    16: "complex128",
}
ITEM_BYTES = {name: size for size, names in _BY_SIZE.items() for name in names.split()}
SUB_BYTE_QUANTIZED = {"quint4x2", "quint2x4"}


def dtype_text(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def is_floating(dtype: str) -> bool:
    return "float" in dtype


def word_bytes(dtype: str) -> int:
    """The unit that byte order applies to: a complex number is two of them."""
    return ITEM_BYTES[dtype] // (2 if dtype.startswith("complex") else 1)
