"""How much index the reader accepts. Each limit is far above real use, and bounds the cost of a hostile file."""

from ...base.errors import UnreadableError

INDEX_BYTES = 256 * 2**20
TENSORS = 500_000
INSTRUCTIONS = 25_000_000
CONTAINERS = 5_000_000
DIMENSIONS = 64
KEY_PARTS = 256
# For a zip that holds checkpoints. A small zip can hold many large files, so these count all of them together.
ZIPPED_FILES = 10_000
ZIPPED_INDEX_BYTES = 32 * 2**20
ZIPPED_DAMAGED_FILES = 3
INFLATED_BYTES = 2**30


def past_limit(what: str, limit: int) -> UnreadableError:
    return UnreadableError(f"it has more than {limit:,} {what}, which is past the reader's limit")
