"""Naming what a file is when it is no checkpoint."""

from ....base.text import listing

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


def describe_zip(names: list[str]) -> str:
    """The cause and the next step, for a zip with these files in it."""
    if names and all(name.endswith(".npy") for name in names):
        return "it is a NumPy .npz archive, not a PyTorch checkpoint. Open it with numpy.load"
    if "model.weights.h5" in names:
        return "it is a Keras model, not a PyTorch checkpoint. Open it with Keras"
    if is_exported_program(names):
        return "it is a program from torch.export, not a checkpoint. Open it with torch.export.load"
    return f"it is a zip archive that torch.save did not write (it holds {listing(names, 3)}). Unpack it first"


def is_exported_program(names: list[str]) -> bool:
    """Such a zip holds its example inputs as a torch.save file, which must not be taken for weights."""
    return any(name.rpartition("/")[2] in ("archive_format", "serialized_exported_program.json") for name in names)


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
