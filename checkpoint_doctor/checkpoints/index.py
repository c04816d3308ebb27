"""The index: a checkpoint's object tree, with each tensor as a reference to file bytes.

The tree holds Python's plain values and containers, and the node classes below. It may have cycles and shared nodes,
so nodes compare by identity and have no recursive repr.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field
from typing import IO, Any, Literal

from ..base.dtypes import ITEM_BYTES
from ..base.errors import DamageCode, TooNewError
from .keys import OTHER_RANKS_KEY

Role = Literal["model", "optimizer", "ema", "scheduler", "scaler", "rng", "other"]
KeyPath = tuple[Any, ...]

# What save_checkpoint writes: the key of its header, and the newest layout that this release reads.
HEADER_KEY = "checkpoint_doctor"
FORMAT_VERSION = 3
# Entries with no more tensor bytes than this count as small: a best score, a mean and a deviation.
SMALL_BYTES = 2**20


@dataclass(eq=False)
class Source:
    """A file as it was when indexed. `handle` is set where there is no name to open, as for a private copy."""

    path: str
    size: int
    identity: tuple[int, ...] = ()
    handle: IO[bytes] | None = None


@dataclass(frozen=True, slots=True)
class Span:
    """The bytes of one file: all of a source, or the part of it where a zip or a pickle keeps another file."""

    source: Source
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


@dataclass(eq=False, slots=True)
class Storage:
    """One run of tensor bytes. `offset` is None where the file does not hold all of them."""

    source: Source
    key: str
    nbytes: int
    device: str = "cpu"
    offset: int | None = None
    crc32: int | None = None
    big_endian: bool = False
    # "archive" is a whole torch.save zip of one tensor, as torch.distributed.checkpoint stores each chunk.
    encoding: Literal["raw", "deflate", "archive"] = "raw"
    encoded_bytes: int = 0


@dataclass(eq=False, slots=True, repr=False)
class SavedTensor:
    dtype: str
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * ITEM_BYTES[self.dtype]


@dataclass(eq=False, slots=True, repr=False)
class DenseTensor(SavedTensor):
    """A strided view of a storage, in elements. A meta tensor has no storage."""

    storage: Storage | None
    stride: tuple[int, ...]
    offset: int = 0
    conj: bool = False
    neg: bool = False
    requires_grad: bool = False
    is_parameter: bool = False
    # Its class and attributes, where it was of a subclass of torch.Tensor that holds its own data.
    subclass: Placeholder | None = None

    @property
    def span_bytes(self) -> int:
        """From its first byte in the storage to its last."""
        if 0 in self.shape:
            return 0
        last = sum(map(operator.mul, self.shape, self.stride)) - sum(self.stride)
        return (last + 1) * ITEM_BYTES[self.dtype]


@dataclass(eq=False, slots=True, repr=False)
class CompoundTensor(SavedTensor):
    """A tensor made of dense ones. A chunked one has `parts["chunks"]`, a list of (offsets, DenseTensor)."""

    kind: Literal["sparse", "quantized", "dtensor", "subclass", "chunked"]
    parts: dict[str, Any]

    @property
    def is_one_ranks_shard(self) -> bool:
        """torch.save writes only its own rank's part of a DTensor."""
        return self.kind == "dtensor" and self.parts["local"].shape != self.shape


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function that a file names. It is never imported."""

    name: str


@dataclass(eq=False, slots=True, repr=False)
class Placeholder:
    """An inert stand-in for an object: the call that would have made it, and what would have been put in it."""

    name: str
    args: tuple[Any, ...] = ()
    called: bool = True
    state: Any = None
    elements: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<inert {self.name}>"


@dataclass(eq=False, repr=False)
class Section:
    """A part of the tree with one role. `state` is that part as its object's `state_dict()` would give it."""

    role: Role
    path: KeyPath
    node: Any
    state: Any

    @property
    def key(self) -> str:
        return dotted(self.path)

    @property
    def is_partitioned(self) -> bool:
        """Whether it is one rank's flat partition of DeepSpeed's ZeRO, which nothing else can load."""
        return self.role == "optimizer" and isinstance(self.state, dict) and bool(self.state.get("partitioned"))

    @property
    def label(self) -> str:
        """The subject of a sentence about it."""
        return f"The checkpoint's {self.key!r}" if self.key else "The checkpoint"


@dataclass(frozen=True)
class Damage:
    code: DamageCode
    message: str


@dataclass(eq=False, repr=False)
class Index:
    path: str
    format: str
    root: Any
    sources: list[Source]
    producer: str | None = None
    globals: set[str] = field(default_factory=set)
    pickle_protocol: int | None = None
    damage: list[Damage] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    # How many bytes of pickles and headers were parsed, which is what reading it cost.
    parsed_bytes: int = 0
    # The text in a safetensors file's header.
    metadata: dict[str, str] = field(default_factory=dict)
    # The nodes that damage has left without some of their content, where no storage shows that.
    incomplete: list[Any] = field(default_factory=list)

    def with_role(self, *roles: Role) -> list[Section]:
        return [section for section in self.sections if section.role in roles]

    @property
    def header(self) -> dict[str, Any]:
        """What save_checkpoint wrote about this file. Empty for any other file."""
        header = self.root.get(HEADER_KEY) if isinstance(self.root, dict) else None
        return header if isinstance(header, dict) and "format_version" in header else {}

    @property
    def declared_roles(self) -> dict[Any, Any] | None:
        """Each section's key and role, where save_checkpoint wrote them down."""
        roles = self.header.get("sections")
        return roles if isinstance(roles, dict) else None

    @property
    def has_own_states(self) -> bool:
        """Whether each rank wrote some sections for itself."""
        return self.format == "dcp" and OTHER_RANKS_KEY in (self.declared_roles or ())

    def parameter_names(self, optimizer: Section) -> list[Any]:
        """A list of names for each of an optimizer's groups, where save_checkpoint knew them."""
        table = self.header.get("parameter_names")
        found = table.get(optimizer.key) if isinstance(table, dict) else None
        return found if isinstance(found, list) else []


def refuse_newer_version(index: Index) -> None:
    version = index.header.get("format_version", FORMAT_VERSION)
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise TooNewError("its format version is newer than this release reads. Upgrade checkpoint-doctor")


def key_text(key: object) -> str:
    if isinstance(key, str):
        return key
    if isinstance(key, Global | Placeholder):
        return key.name
    if key is None or isinstance(key, float) or (isinstance(key, int) and key.bit_length() < 256):
        return str(key)
    return "<tensor>" if isinstance(key, SavedTensor) else f"<{type(key).__name__}>"


def dotted(path: KeyPath) -> str:
    return ".".join(key_text(key) for key in path)


def contiguous_stride(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def is_dense(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    """Whether the elements fill one run of memory, in any order, with no gap and no overlap."""
    expected = 1
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size > 1 and step != expected:
            return False
        expected *= size
    return True


def overlap(
    offsets: tuple[int, ...], chunk: DenseTensor, origin: tuple[int, ...], shape: tuple[int, ...]
) -> list[tuple[int, int]] | None:
    """For each dimension of the whole tensor, the start and the end of what a chunk has of the box at `origin`."""
    sides = zip(offsets, chunk.shape, origin, shape, strict=True)
    bounds = [(max(offset, start), min(offset + held, start + size)) for offset, held, start, size in sides]
    return bounds if all(low < high for low, high in bounds) else None
