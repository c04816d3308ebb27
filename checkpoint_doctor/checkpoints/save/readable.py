"""Trying the reader on what is about to be saved, since a checkpoint that it refuses must not replace a good one."""

from ...base.errors import UnreadableError, UsageError
from ..formats import limits
from ..formats.pickles.builder import Builder
from ..formats.pickles.pickle_machine import read_pickle
from ..formats.sections.roles import find_sections
from ..index import HEADER_KEY, Index, Source


def refuse_unreadable(name: str, pickled: bytes) -> None:
    try:
        if len(pickled) > limits.INDEX_BYTES:
            raise limits.past_limit("bytes of index", limits.INDEX_BYTES)
        root, _ = read_pickle(pickled, Builder(Source(name, 0)))
        match root:
            # A folder keeps all that is not sharded in a tuple.
            case (dict() as tree,) | (dict() as tree) if HEADER_KEY in tree:
                find_sections(Index(name, "torch-zip", tree, []))
    except UnreadableError as error:
        raise UsageError(
            f"{name} was not saved, since it could not be resumed: {error}. Keep long lists as tensors or arrays, or "
            "in a file of their own. Any earlier checkpoint is still whole."
        ) from None
