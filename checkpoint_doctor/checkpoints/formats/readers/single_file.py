"""One file, told by its content."""

from ....base.errors import UnreadableError
from ...index import Index, Span
from ...storage.file_bytes import opened, read_span
from .foreign import describe_foreign
from .plain_pickle import looks_like_pickle, mentions_tensors, read_plain_pickle
from .safetensors_file import looks_like_safetensors, read_safetensors
from .torch_legacy import looks_like_torch_legacy, read_torch_legacy
from .torch_zip import read_torch_zip
from .zip_directory import LOCAL_MAGIC

HEAD_BYTES = 512
# How far into a plain pickle its first tensor is looked for, to tell it from the other pickles in a folder.
SEARCHED_BYTES = 2**16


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
