"""A trace as one short line of text, for a recording.

The text is base64 of zlib of three parts: a JSON header, a table of the distinct events, and each event's row in that
table. Training repeats itself, so the table stays small.
"""

import base64
import json
import struct
import zlib
from dataclasses import astuple

from ...base.errors import DamagedError, UnreadableError
from .settings import MAX_BYTES, Settings
from .trace import MAX_EVENTS, OUT_OF_MEMORY, Event, Mark, Trace

# Half of what a line of a recording may have.
MAX_TEXT_BYTES = 8 * 2**20
_MAX_HEADER_BYTES = 4 * 2**20
_VERSION = 1
# The version, the header's bytes, the table's rows, and the events.
_SIZES = struct.Struct("<4I")
# The kind, address, bytes, stream, and which of the header's lines.
_ROW = struct.Struct("<B3QI")
_MAX_RAW_BYTES = _SIZES.size + _MAX_HEADER_BYTES + MAX_EVENTS * (_ROW.size + 4)


def encode(trace: Trace) -> str:
    """`trace` as ASCII text of at most `MAX_TEXT_BYTES`. Raises UnreadableError if it does not fit in that."""
    rows: dict[Event, int] = {}
    order = [rows.setdefault(event, len(rows)) for event in trace.events]
    lines: dict[str | None, int] = {}
    table = b"".join(
        _ROW.pack(kind, address, nbytes, stream, lines.setdefault(line, len(lines)))
        for kind, address, nbytes, stream, line in rows
    )
    facts = {
        "settings": astuple(trace.settings),
        "lines": list(lines),
        "marks": trace.marks,
        "inherited": trace.inherited,
        "start_known": trace.start_known,
        "limit_bytes": trace.limit_bytes,
        "retries": trace.retries,
        "obstacle": trace.obstacle,
    }
    header = json.dumps(facts).encode()
    sizes = _SIZES.pack(_VERSION, len(header), len(rows), len(order))
    raw = sizes + header + table + struct.pack(f"<{len(order)}I", *order)
    # The fastest level, since a watched script waits for this.
    text = base64.b64encode(zlib.compress(raw, 1)).decode()
    if len(text) > MAX_TEXT_BYTES or len(header) > _MAX_HEADER_BYTES or len(order) > MAX_EVENTS:
        raise UnreadableError(f"The allocator trace of {len(order):,} events is too large to keep. Record fewer steps.")
    return text


def decode(text: str) -> Trace:
    """The trace that `encode` made `text` from. Raises a CheckpointError if the text is damaged or too large."""
    try:
        if len(text) > MAX_TEXT_BYTES:
            raise UnreadableError(f"The allocator trace has more than {MAX_TEXT_BYTES:,} bytes, which is the limit.")
        unpacker = zlib.decompressobj()
        raw = unpacker.decompress(base64.b64decode(text, validate=True), _MAX_RAW_BYTES)
        _require(unpacker.eof and not unpacker.unused_data)
        return _unpack(raw)
    except (ValueError, TypeError, LookupError, RecursionError, struct.error, zlib.error):
        raise DamagedError("The allocator trace is damaged, so it cannot be replayed. Record the run again.") from None


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _is_count(value: object, most: int) -> bool:
    return type(value) is int and 0 <= value <= most


def _unpack(raw: bytes) -> Trace:
    version, header_bytes, row_count, event_count = _SIZES.unpack_from(raw)
    if version != _VERSION:
        raise UnreadableError(f"The allocator trace has version {version}. Upgrade checkpoint-doctor to read it.")
    table_at = _SIZES.size + header_bytes
    order_at = table_at + row_count * _ROW.size
    _require(header_bytes <= _MAX_HEADER_BYTES and row_count <= event_count <= MAX_EVENTS)
    _require(len(raw) == order_at + 4 * event_count)

    facts = json.loads(raw[_SIZES.size : table_at])
    lines = facts["lines"]
    _require(isinstance(lines, list) and all(isinstance(line, str | None) for line in lines))
    rows = [
        Event(kind, address, nbytes, stream, lines[line])
        for kind, address, nbytes, stream, line in _ROW.iter_unpack(raw[table_at:order_at])
    ]
    _require(all(row.kind <= OUT_OF_MEMORY and row.nbytes < MAX_BYTES for row in rows))
    expandable, max_split, max_rounding, large_segment, divisions = facts["settings"]
    trace = Trace(
        [rows[row] for row in struct.unpack_from(f"<{event_count}I", raw, order_at)],
        Settings(expandable, max_split, max_rounding, large_segment, tuple(divisions)),
        tuple(Mark(*mark) for mark in facts["marks"]),
        facts["inherited"],
        facts["start_known"],
        facts["limit_bytes"],
        facts["retries"],
        facts["obstacle"],
    )
    _require(trace.settings.is_valid() and _is_count(trace.inherited, event_count))
    _require(all(isinstance(mark.name, str) and _is_count(mark.position, event_count) for mark in trace.marks))
    _require(all(value is None or _is_count(value, MAX_BYTES) for value in (trace.limit_bytes, trace.retries)))
    _require(isinstance(trace.start_known, bool) and isinstance(trace.obstacle, str | None))
    return trace
