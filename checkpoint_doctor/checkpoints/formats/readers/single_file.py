"""One file, told by its content, and what it is when it is no checkpoint."""

from ....base.errors import UnreadableError
from ...index import Index, Span
from ...storage.file_bytes import opened, read_span
from .safetensors_file import looks_like_safetensors, read_safetensors
from .torch_legacy import (
    looks_like_pickle,
    looks_like_torch_legacy,
    mentions_tensors,
    read_plain_pickle,
    read_torch_legacy,
)
from .torch_zip import read_torch_zip
from .zip_directory import LOCAL_MAGIC

HEAD_BYTES = 512
# How far into a plain pickle its first tensor is looked for, to tell it from the other pickles in a folder.
SEARCHED_BYTES = 2**16
_UNPACK = "Unpack it, and give the checkpoint inside"
_BY_MAGIC = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the file itself. Run `git lfs pull`",
    b"/annex/objects": "it is a git-annex pointer, not the file itself. Run `git annex get`",
    b"\x1f\x8b": f"it is a gzip archive. {_UNPACK}",
    b"BZh": f"it is a bzip2 archive. {_UNPACK}",
    b"\xfd7zXZ": f"it is an xz archive. {_UNPACK}",
    b"\x28\xb5\x2f\xfd": f"it is a zstd archive. {_UNPACK}",
    b"7z\xbc\xaf": f"it is a 7z archive. {_UNPACK}",
    b"Rar!": f"it is a RAR archive. {_UNPACK}",
    b"PK\x05\x06": "it is an empty zip archive. Save or download the checkpoint again",
    b"\x89HDF": "it is an HDF5 file, as Keras writes, not a PyTorch checkpoint. Open it with h5py or Keras",
    b"GGUF": "it is a GGUF model for llama.cpp, not a PyTorch checkpoint. Give the file it was converted from",
    b"\x93NUMPY": "it is a NumPy array, not a PyTorch checkpoint. Open it with numpy.load",
}


def read_file(span: Span) -> Index:
    head = read_span(span, HEAD_BYTES)
    with opened(span.source) as file:
        if head.startswith(LOCAL_MAGIC):
            return read_torch_zip(file, span.source, span.start, span.end)
        if looks_like_torch_legacy(head):
            return read_torch_legacy(file, span)
        if looks_like_safetensors(head):
            return read_safetensors(file, span)
        if looks_like_pickle(head):
            return read_plain_pickle(file, span)
    raise UnreadableError(describe_foreign(head))


def looks_like_checkpoint(head: bytes) -> bool:
    """Judged by a file's first SEARCHED_BYTES."""
    if head.startswith(LOCAL_MAGIC) or looks_like_torch_legacy(head) or looks_like_safetensors(head):
        return True
    return looks_like_pickle(head) and mentions_tensors(head)


def describe_foreign(head: bytes) -> str:
    """The cause and the next step, from a file's first bytes."""
    if not head:
        return "it is empty. The save or the download did not finish: use an earlier checkpoint, or fetch it again"
    for magic, message in _BY_MAGIC.items():
        if head.startswith(magic):
            return message
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if head[257:262] == b"ustar":
        return f"it is a tar archive. {_UNPACK}"
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--")):
        return "it is a web page (HTML or XML), not the file that the page offers. Download it by its direct link"
    if head[4:8] == b"TFL3":
        return "it is a TensorFlow Lite model, not a PyTorch checkpoint. Give the file it was converted from"
    if head[0] == 0x08 and head[2:3] in (b"\x12", b"\x3a"):
        return "it looks like an ONNX or TensorFlow model, not a PyTorch checkpoint. Give the file it was exported from"
    if 0x81 <= head[0] <= 0x8F and head[1:2] >= b"\xa1" and head[1:2] <= b"\xbf":
        return "it looks like a Flax msgpack file, not a PyTorch checkpoint. Open it with Flax"
    if not head.strip(b"\0"):
        return "it starts with zeros only, as a write that never reached the disk does. Use an earlier checkpoint"
    if all(byte >= 32 or byte in b"\t\r\n" for byte in head):
        return "it is a text file, not a checkpoint. Give a file from torch.save or safetensors, or its folder"
    return "its format is unknown. Give a file from torch.save or safetensors, or a checkpoint folder"
