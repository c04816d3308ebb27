"""How the rank that saves gets the others' records, although they do not know that it saves.

It goes through the process group's store, where each rank looks from a thread. A collective would need all ranks to
make the same call, and would mix with training's own.
"""

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any

from ...base.host import rank_and_world_size
from ...base.ticker import Ticker
from ...checkpoints.live.torch_internals import store_under

Label = tuple[int, int]
Packed = dict[str, Any]

_LOOK_SECONDS, _LOOKS_PER_SECOND_OF_A_JOB = 0.05, 2000
_PATIENCE_SECONDS, _POLL_SECONDS = 10.0, 0.005


class Exchange:
    def __init__(self, own_record: Callable[[Label], Packed | None]) -> None:
        """`own_record` is called from another thread. It gives None until that step has begun."""
        self.rank, self.world_size = rank_and_world_size()
        self._own_record, self._store = own_record, store_under("checkpoint-doctor/exact")
        self._answered: Label | None = None
        self._interval = max(_LOOK_SECONDS, self.world_size / _LOOKS_PER_SECOND_OF_A_JOB)
        self._patience = _PATIENCE_SECONDS + self._interval
        # A restarted job may have the same store.
        self._put(f"record {self.rank}", None)
        self._put(f"ended {self.rank}", False)
        self._ticker = Ticker(self._interval, self._answer)

    def _put(self, key: str, value: object) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.set(key, json.dumps(value))

    def _get(self, key: str) -> Any:
        try:
            return json.loads(self._store.get(key)) if self._store.check([key]) else None
        except RuntimeError:
            # The rank that held the store has gone.
            self._ticker.stop()
            self._patience = 0
            return None

    def ask(self, label: Label) -> None:
        self._put("wanted", label)

    def _answer(self) -> bool:
        """Whether one was wanted just now."""
        wanted = self._get("wanted")
        if wanted and (label := (wanted[0], wanted[1])) != self._answered and (own := self._own_record(label)):
            self._put(f"record {self.rank}", [label, own])
            self._answered = label
            return True
        return False

    def gather(self, label: Label) -> list[Packed | None]:
        """The others' records. They reach that step without this rank, which has passed every collective before it."""
        found: list[Packed | None] = [None] * self.world_size
        deadline = time.monotonic() + self._patience
        for rank in (rank for rank in range(self.world_size) if rank != self.rank):
            while True:
                has_ended, answer = self._get(f"ended {rank}"), self._get(f"record {rank}")
                if answer and tuple(answer[0]) == label:
                    found[rank] = answer[1]
                elif time.monotonic() > deadline:
                    # It is not under `run --exact`, or is out of step. Later saves must not wait for it as well.
                    self._patience = 2 * self._interval
                elif not has_ended:
                    time.sleep(_POLL_SECONDS)
                    continue
                break
        return found

    def leave(self, label: Label, own: Packed | None) -> None:
        """Another rank may save after this one has gone."""
        self._ticker.stop()
        if self._patience and not self._answer() and own:
            self._put(f"record {self.rank}", [label, own])
        if self._patience:
            self._put(f"ended {self.rank}", True)

    def wait_for_the_others(self) -> None:
        """Rank 0 may hold the store, and torch logs an error on each rank that uses it later."""
        deadline = time.monotonic() + min(self._patience, 2.0)
        for rank in range(1, self.world_size) if self.rank == 0 else ():
            while not self._get(f"ended {rank}") and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
