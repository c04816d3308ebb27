"""What the names of values have in common. Each is given as its words."""

import itertools
from collections.abc import Iterable, Sequence


def shared_start(names: Iterable[Sequence[str]]) -> tuple[str, ...]:
    columns = itertools.takewhile(lambda words: len(set(words)) == 1, zip(*names, strict=False))
    return tuple(words[0] for words in columns)


def shared_ending(a: Sequence[str], b: Sequence[str]) -> int:
    return len(shared_start([a[::-1], b[::-1]]))
