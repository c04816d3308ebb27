"""Matches the paths in a resume command with those of a save, which may have another time or step in their names."""

import itertools
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".safetensors", ".bin", ".pkl", ".zip")
_NUMBER = re.compile(r"\d+")


class Counterpart(NamedTuple):
    # As the command has it, and the saved path when written in the same way.
    named: str
    saved: str


def with_slashes(path: str) -> str:
    """The guard records every path so, on Windows too. Any that is compared with those must be spelled alike."""
    return path.replace(os.sep, "/")


def real_path(*parts: str) -> str:
    return with_slashes(os.path.realpath(os.path.join(*parts)))


def shape_of(path: str) -> str:
    return _NUMBER.sub("0", path)


def numbers_in(path: str) -> list[int]:
    return [int(number) for number in _NUMBER.findall(path)]


def common_folder(paths: Iterable[str]) -> str:
    """URLs too, which os.path.commonpath would spoil."""
    levels = zip(*(path.split("/") for path in paths), strict=False)
    return "/".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


def counterpart(words: Iterable[str], files: Iterable[str]) -> Counterpart | None:
    """Of the words that name one of the files or a folder above it, numbers aside, the one that comes nearest."""
    spellings = [(word, with_slashes(word)) for word in words]
    found = [
        ((depth, saved == plain), Counterpart(word, word if saved == plain else saved))
        for file in files
        for word, plain in spellings
        for depth, saved in _matches(plain, file)
    ]
    return max(found)[1] if found else None


def _matches(word: str, file: str) -> list[tuple[int, str]]:
    """Each part of the file's path that has the word's shape, with how deep it reaches."""
    if not re.search(r"[^\W\d]", word):
        return []
    # What leads out of the working folder, or through a link, is not spelled as the saved path is.
    lead = re.match(r"(\.\.?/)*", word)
    prefix, suffix = lead[0] if lead else "", word[len(word.rstrip("/")) :]
    named, parts = word.removeprefix(prefix).removesuffix(suffix).split("/"), file.split("/")
    if os.path.isabs(word) and not _has_shape(parts[: len(named)], named):
        real = real_path(word)
        found = _matches(real, file) if real != word else []
        return [(depth, word if saved == real else saved) for depth, saved in found]
    windows = ((end, parts[end - len(named) : end]) for end in range(len(named), len(parts) + 1))
    return [(end, prefix + "/".join(window) + suffix) for end, window in windows if _has_shape(window, named)]


def _has_shape(parts: list[str], named: list[str]) -> bool:
    return shape_of("/".join(parts)) == shape_of("/".join(named))


def may_come_later(words: list[str], files: list[str]) -> bool:
    """Whether the words name a later save than that of these files: a higher step, or another file of their folder."""
    if found := counterpart(words, files):
        return numbers_in(found.named) > numbers_in(found.saved)
    folders = [os.path.dirname(word) for word in words if word.endswith(CHECKPOINT_SUFFIXES)]
    return any(folder in ("", ".") for folder in folders) or counterpart(folders, files) is not None
