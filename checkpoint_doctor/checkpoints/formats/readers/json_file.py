"""The JSON that sits in and beside checkpoints."""

import json
import re
from typing import Any

from ....base.errors import InvalidJsonError, TruncatedError
from ...index import Span
from ...storage.file_bytes import read_span
from .. import limits


def parse_json(raw: bytes, what: str) -> dict[str, Any]:
    if raw.count(b"[") + raw.count(b"{") > limits.CONTAINERS:
        raise limits.past_limit("objects", limits.CONTAINERS)
    try:
        value = json.loads(raw)
    except (ValueError, RecursionError) as error:
        kind = TruncatedError if _ends_early(error) else InvalidJsonError
        raise kind(f"{what} is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise InvalidJsonError(f"{what} is not a JSON object")
    return value


def _ends_early(error: Exception) -> bool:
    if not isinstance(error, json.JSONDecodeError):
        return False
    rest = error.doc[error.pos :].rstrip()
    # A string that is never closed is reported at its opening quote.
    return not rest or (rest.startswith('"') and '"' not in re.sub(r"\\.", "", rest[1:]))


def read_json(span: Span, what: str) -> dict[str, Any]:
    if span.size > limits.INDEX_BYTES:
        raise limits.past_limit("bytes of JSON", limits.INDEX_BYTES)
    return parse_json(read_span(span, span.size), what)
