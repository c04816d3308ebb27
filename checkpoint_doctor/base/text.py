"""Sizes and lists as people read and type them."""

import re
from collections.abc import Iterable

from .errors import UsageError

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])i?)?(b|bytes?)?", re.IGNORECASE | re.ASCII)


def parse_size(size: str | int) -> int:
    """Bytes in `16GB`, `16 GiB` or `16g`. All three are binary, as a card's "16 GB" is."""
    match = _SIZE.fullmatch(" ".join(str(size).split()))
    if not match:
        raise UsageError(f"{size!r} is not a size. Write it like 16GiB, 16GB, 1.5g or 800MiB.")
    number, prefix, unit = match.groups()
    nbytes = int(float(number) * 1024 ** (" kmgt".index((prefix or " ").lower())))
    if nbytes == 0:
        raise UsageError(f"The size {size!r} must be above zero.")
    if isinstance(size, str) and not prefix and not unit and nbytes < MIB:
        raise UsageError(f"The size {size!r} has no unit. Write {number}GiB or {number}MiB.")
    return nbytes


def format_size(nbytes: int | None, signed: bool = False) -> str:
    if nbytes is None:
        return "-"
    sign = "+" if signed else ""
    if nbytes < 0:
        sign = "-"
    for unit, name, digits in ((TIB, "TiB", 2), (GIB, "GiB", 2), (MIB, "MiB", 1), (KIB, "KiB", 1)):
        if abs(nbytes) >= unit:
            return f"{sign}{abs(nbytes) / unit:.{digits}f} {name}"
    return f"{sign}{abs(nbytes)} B"


def listing(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(clip(text, 200) for text in texts[:most]) + rest


def quoted(names: Iterable[object], most: int = 5) -> str:
    """A listing of names from the user's code, each once and in backticks."""
    return listing(dict.fromkeys(f"`{name}`" for name in names), most)


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width // 2 - 2]}...{text[-(width - width // 2 - 1) :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def capitalised(text: str) -> str:
    """Unlike str.capitalize, this leaves the names in the text alone."""
    return text[:1].upper() + text[1:]


def first_sentences(text: str, count: int = 1) -> str:
    """Without the last full stop."""
    return ". ".join(text.split(". ")[:count]).rstrip(".")
