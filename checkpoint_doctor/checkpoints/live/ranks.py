"""Keeping ranks in step, so that a failure on one raises on all, and passing plain values between them.

This goes through the process group's key-value store. A collective would allocate on a GPU, and on cuda:0 for a rank
that has not set its device. It would also mix with training's own collectives when it is made from a thread.
"""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from ...base.errors import CheckpointError
from ...base.host import rank_and_world_size
from ...base.text import listing
from ...base.ticker import Ticker
from ...base.warn import warn
from .torch_internals import default_store, store_under

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_PREFIX = "checkpoint-doctor"
_WARN_AFTER_SECONDS = 10
_PULSES_PER_TIMEOUT = 8
# A TCPStore drops the connection on a value of over 8 MiB.
_PART_BYTES = 4 * 2**20
_ONE_RANK_ONLY = "Every rank must make this call. To call it on one rank only, pass collective=False."


class RankGroup:
    """The ranks that make one call together. Every rank uses the same methods in the same order.

    The call's keys lie under a number that no other call in this store has had, and are deleted once they are read.
    Values pass as JSON, so a dataclass arrives as a dict, and a tuple as a list.
    """

    def __init__(self, collective: bool) -> None:
        self.rank, self.world_size = rank_and_world_size()
        self.together = collective and self.world_size > 1
        self.writes = self.rank == 0 or not self.together
        self._call: Store | None = None
        self._meetings = 0
        self._has_beaten = False
        # Set once the ranks know of a failure. None of them comes to another meeting.
        self._ended = False
        self._pulse: Ticker | None = None
        # Read now, since a save in the background may outlast the process group.
        self._timeout_seconds = default_store().timeout.total_seconds() if self.together else 0

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Leave the block only when every rank has finished it, and raise on all if it raised on any.

        Blocks may be nested. A rank that fails tells the others at their next meeting, whichever that is.
        """
        if not self.together:
            yield
            return
        is_outermost = self._pulse is None
        try:
            self._store()
            if is_outermost:
                self._pulse = Ticker(self._timeout_seconds / _PULSES_PER_TIMEOUT, self._beat)
            try:
                yield
            except Exception as error:
                if not self._ended:
                    if isinstance(error, CheckpointError):
                        # A rank that left has removed what this one was writing, so that is the cause to name.
                        with suppress(dist.DistError):
                            self._raise_if_one_walked_out()
                    with suppress(CheckpointError, dist.DistError):
                        self._meet(f"Rank {self.rank} failed: {error}")
                raise
            self._meet()
        except dist.DistError as error:
            self._ended = True
            raise CheckpointError(f"Rank {self.rank} lost its connection to the other ranks: {error}") from error
        except (KeyboardInterrupt, SystemExit):
            self._walk_out(f"Rank {self.rank} was interrupted.")
            raise
        finally:
            if is_outermost:
                self._stop_pulse()

    def meet(self) -> None:
        """Wait for every rank, and raise if one of them has failed."""
        if self.together:
            self._meet()

    def first(self, text: str) -> str:
        """The lowest rank's text that is not empty, on every rank."""
        return str(self.broadcast(next(filter(None, self.gather(text)), "")))

    def own_store(self) -> "Store":
        """A store that these ranks share with no other call, for keys that they set without meeting."""
        return self._store()

    def gather(self, value: object) -> list[Any]:
        """Every rank's value on the rank that writes, and nothing on the others."""
        return list(map(json.loads, self.gather_bytes(_encoded(value))))

    def gather_bytes(self, payload: bytes) -> list[bytes]:
        if not self.together:
            return [payload]
        prefix = f"{self._meetings}/from"
        if not self.writes:
            self._hand_over({f"{prefix} {self.rank}": payload})
            return []
        self._meet()
        return [payload, *(self._take(f"{prefix} {rank}") for rank in range(1, self.world_size))]

    def scatter(self, values: Sequence[object]) -> Any:
        """This rank's value, out of the list that the writing rank gives. The others give an empty list."""
        prefix = f"{self._meetings}/to"
        if not self.writes:
            self._meet()
            return json.loads(self._take(f"{prefix} {self.rank}"))
        if self.together:
            self._hand_over({f"{prefix} {rank}": _encoded(values[rank]) for rank in range(1, self.world_size)})
        return json.loads(_encoded(values[0]))

    def broadcast(self, value: object) -> Any:
        """The writing rank's value, on every rank."""
        key, payload = f"{self._meetings}/to all", _encoded(value)
        if not self.writes:
            self._meet()
            payload = self._read(key)
            self._meet()
        elif self.together:
            self._hand_over({key: payload})
            try:
                self._meet()
            finally:
                self._delete(key)
        return json.loads(payload)

    def _store(self) -> "Store":
        if self._call is None:
            lobby = store_under(_PREFIX)
            ticket = lobby.add("tickets", 1)
            if self.rank == 0:
                self._open_call(lobby, ticket)
            else:
                self._join_call(lobby, ticket)
        assert self._call is not None
        return self._call

    def _open_call(self, lobby: "Store", ticket: int) -> None:
        """Rank 0 offers its own ticket as the call's number, along with the newest ticket that it has seen drawn.

        Neither the environment nor a count of calls could give that number: torchrun counts restarts for each node,
        and the store may still hold the keys of workers that died.
        """
        call = self._call = store_under(f"{_PREFIX}/{ticket}")
        call.set("joined", "0")
        offered = 0

        def absent() -> set[int]:
            nonlocal offered
            newest = int(lobby.get("tickets"))
            if newest != offered:
                lobby.set("offer", f"{newest} {ticket}")
                offered = newest
            return set(range(self.world_size)) - set(map(int, call.get("joined").split()))

        self._wait_for_callers(absent)
        call.delete_key("joined")

    def _join_call(self, lobby: "Store", ticket: int) -> None:
        """An offer that has seen this rank's ticket was made just now, and so not by a worker that has died."""

        def absent() -> set[int]:
            return set() if lobby.check(["offer"]) and int(lobby.get("offer").split()[0]) >= ticket else {0}

        self._wait_for_callers(absent)
        self._call = store_under(f"{_PREFIX}/{int(lobby.get('offer').split()[1])}")
        self._call.append("joined", f" {self.rank}")

    def _meet(self, own_failure: str | None = None) -> None:
        store = self._store()
        keys = [f"{self._meetings}/{name}" for name in ("failure", "arrived", "all arrived", "left", "all left")]
        failure, arrived, all_arrived, left, all_left = keys
        self._meetings += 1
        if own_failure:
            store.compare_set(failure, "", own_failure[:4000].encode(errors="replace").decode())
        if store.add(arrived, 1) == self.world_size:
            store.set(all_arrived, "")
        self._wait(lambda: store.check([all_arrived]))
        message = store.get(failure).decode() if store.check([failure]) else None
        if store.add(left, 1) == self.world_size:
            # Rank 0 may be hosting the store, and exit as soon as it sees this.
            with suppress(dist.DistError):
                store.set(all_left, "")
        if self.rank == 0:
            self._wait(lambda: store.check([all_left]))
            for key in keys:
                store.delete_key(key)
        if message:
            self._ended = True
            raise CheckpointError(message)

    def _wait_for_callers(self, absent: Callable[[], set[int]]) -> None:
        has_warned = False
        for waited in self._waiting():
            if not (ranks := absent()):
                return
            if waited > self._timeout_seconds:
                self._give_up(f"Rank {self.rank} waited {waited:.0f} s for {_named(ranks)}. {_ONE_RANK_ONLY}")
            if waited > _WARN_AFTER_SECONDS and not has_warned:
                warn(f"Rank {self.rank} is waiting for {_named(ranks)} to save or resume too. {_ONE_RANK_ONLY}")
                has_warned = True

    def _wait(self, is_over: Callable[[], bool]) -> None:
        """For ranks that have made the call. A write may take any time, so only one whose pulse stops is given up."""
        pulses: dict[int, int] = {}
        taken_at = 0.0
        for waited in self._waiting():
            if is_over():
                return
            if waited - taken_at > self._timeout_seconds / 2:
                earlier, taken_at = pulses, waited
                others = set(range(self.world_size)) - {self.rank}
                pulses = {rank: self._store().add(f"pulse {rank}", 0) for rank in others}
                if silent := {rank for rank in earlier if pulses[rank] == earlier[rank]}:
                    self._give_up(f"Rank {self.rank} waited {waited:.0f} s, and {_named(silent)} stopped answering.")
                if earlier:
                    warn(
                        f"Rank {self.rank} has waited for longer than the process group's timeout, and goes on "
                        "waiting: the other ranks are alive, and still saving or resuming."
                    )

    def _waiting(self) -> Iterator[float]:
        """Yields the seconds so far, with a pause each time."""
        started = time.monotonic()
        while True:
            yield (waited := time.monotonic() - started)
            self._raise_if_one_walked_out()
            time.sleep(min(0.001 + waited / 20, 0.5))

    def _give_up(self, reason: str) -> None:
        self._walk_out(reason)
        raise CheckpointError(reason)

    def _beat(self) -> None:
        self._has_beaten = True
        # The call itself finds out that the store is gone.
        with suppress(RuntimeError):
            self._store().add(f"pulse {self.rank}", 1)

    def _stop_pulse(self) -> None:
        if self._pulse is not None:
            self._pulse.stop()
            self._pulse = None
        if self._has_beaten:
            with suppress(RuntimeError):
                self._store().delete_key(f"pulse {self.rank}")

    def _raise_if_one_walked_out(self) -> None:
        if self._call is not None and self._call.check(["walked out"]):
            self._ended = True
            raise CheckpointError(self._call.get("walked out").decode())

    def _walk_out(self, reason: str) -> None:
        """Leave without waiting for the others. They raise when they next wait for this rank."""
        if self._call is not None and not self._ended:
            with suppress(RuntimeError):
                self._call.set("walked out", reason)
        self._ended = True

    def _hand_over(self, payloads: dict[str, bytes]) -> None:
        """Put payloads in the store, and meet the ranks that will read them."""
        store = self._store()
        for key, payload in payloads.items():
            starts = range(0, len(payload), _PART_BYTES)
            for number, start in enumerate(starts):
                store.set(f"{key}/{number}", payload[start : start + _PART_BYTES])  # type: ignore[arg-type]
            store.set(key, str(len(starts)))
        try:
            self._meet()
        except CheckpointError:
            for key in payloads:
                self._delete(key)
            raise

    def _part_keys(self, key: str) -> list[str]:
        return [f"{key}/{number}" for number in range(int(self._store().get(key)))]

    def _read(self, key: str) -> bytes:
        return b"".join(map(self._store().get, self._part_keys(key)))

    def _delete(self, key: str) -> None:
        # After a failure the rank that hosts the store may be gone already.
        with suppress(RuntimeError):
            for name in [*self._part_keys(key), key]:
                self._store().delete_key(name)

    def _take(self, key: str) -> bytes:
        payload = self._read(key)
        self._delete(key)
        return payload


def _encoded(value: object) -> bytes:
    return json.dumps(value, default=asdict).encode()


def _named(ranks: set[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {listing(sorted(ranks))}"
