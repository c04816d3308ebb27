"""What a side file holds. docs/reference/stored-formats.md describes its keys."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...base.errors import DamagedError, TooNewError
from ...checkpoints.live.generator_states import States, StateTable
from ...checkpoints.live.loaders import position as positions
from ...checkpoints.live.loaders.position import Position

VERSION = 1
# How far the saved run was seen to go: no further than the save, to its next batch, to its end, or to its next step.
SAVE, BATCH, EXIT, STEP = "save", "batch", "exit", "step"
# To its end, where a longer run may have drawn other numbers, as it would without a final evaluation.
UNSURE_EXIT = "unsure-exit"


class Fetch(NamedTuple):
    """A loader's position, and the generators, just before it was asked for a batch."""

    position: Position
    states: States


@dataclass
class LoaderRecord:
    shape: Mapping[str, object]
    # Where it goes on if the resumed run first uses it after its first forward pass.
    position: Position
    # The rest is for a loader that feeds training. A run asks it for `lead` batches before its first forward pass.
    lead: int = 0
    fetches: list[Fetch] = field(default_factory=list)
    # The functions that have asked it for an epoch's first batch.
    callers: list[str] = field(default_factory=list)
    # The generators that had just been seeded when its last epoch began.
    seeded: States = field(default_factory=dict)


@dataclass
class RankRecord:
    process: str
    stage: str
    gpu: int | None
    at_save: States
    # What a resume sets at its load, and at its first forward pass.
    at_load: States
    at_step: States
    # Those of `at_load` that are set again after a save, or after one of these numbers of evaluating forward passes.
    again: list[str]
    evaluations: list[int]
    # The mark of the first forward pass's inputs.
    inputs: int | None
    loaders: list[LoaderRecord]


class OtherFile(NamedTuple):
    # The name that a side file of its own would have.
    contents: str
    # Otherwise the save before wrote it.
    is_of_this_save: bool


@dataclass
class Record:
    # Each is a RankRecord in its stored form, or None for a rank that had not answered.
    ranks: list[dict[str, Any] | None]
    scalers: list[dict[str, float]]
    # The script's own count of epochs, and whether it saved inside its loop over the batches.
    epoch_at_save: int | None
    epoch_at_step: int | None
    is_inside_epoch: bool
    other_files: dict[str, OtherFile] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        return json.dumps({"exact_version": VERSION, **vars(self)}, separators=(",", ":")).encode()


def read_record(raw: bytes, rank: int) -> tuple[Record, RankRecord | None]:
    """With that rank's own part, if it has one."""
    try:
        stored = json.loads(raw)
        if stored["exact_version"] > VERSION:
            raise TooNewError("a later release wrote its side file")
        record = Record(
            list(stored["ranks"]),
            [
                {"scale": float(item["scale"]), "_growth_tracker": int(item["_growth_tracker"])}
                for item in stored["scalers"]
            ],
            _number(stored["epoch_at_save"]),
            _number(stored["epoch_at_step"]),
            bool(stored["is_inside_epoch"]),
            {path: OtherFile(*file) for path, file in stored.get("other_files", {}).items()},
        )
        own = record.ranks[rank] if rank < len(record.ranks) else None
        return record, None if own is None else _unpack(own)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError):
        raise DamagedError("its side file is damaged") from None


def _number(value: Any) -> int | None:
    return None if value is None else int(value)


def pack(own: RankRecord) -> dict[str, Any]:
    table = StateTable()
    loaders = [
        {
            **vars(loader),
            "position": positions.pack(loader.position, table),
            "fetches": [[positions.pack(position, table), table.pack(states)] for position, states in loader.fetches],
            "seeded": table.pack(loader.seeded),
        }
        for loader in own.loaders
    ]
    states = {name: table.pack(getattr(own, name)) for name in ("at_save", "at_load", "at_step")}
    return {**vars(own), **states, "loaders": loaders, "states": table.texts}


def _unpack(stored: Mapping[str, Any]) -> RankRecord:
    table = StateTable(stored["states"])
    loaders = [
        LoaderRecord(
            dict(loader["shape"]),
            positions.unpack(loader["position"], table),
            int(loader["lead"]),
            [Fetch(positions.unpack(position, table), table.unpack(states)) for position, states in loader["fetches"]],
            list(map(str, loader["callers"])),
            table.unpack(loader["seeded"]),
        )
        for loader in stored["loaders"]
    ]
    return RankRecord(
        str(stored["process"]),
        {stage: stage for stage in (SAVE, BATCH, EXIT, UNSURE_EXIT, STEP)}[stored["stage"]],
        _number(stored["gpu"]),
        table.unpack(stored["at_save"]),
        table.unpack(stored["at_load"]),
        table.unpack(stored["at_step"]),
        list(map(str, stored["again"])),
        list(map(int, stored["evaluations"])),
        _number(stored["inputs"]),
        loaders,
    )
