"""The checkpoints in a Checkpointer's folder: which are its own, and removing or setting aside some."""

import contextlib
import os
import time
import weakref

from ...base.errors import CheckpointError, DamagedError, UnreadableError, UsageError
from ...base.text import listing
from ...base.warn import warn
from ..formats.names import FINISHED_MARK, Saved
from ..formats.reader import read_index
from ..formats.readers.distributed_folder import METADATA_NAME
from ..save.destination import GENERATION
from ..storage import entries
from ..storage.atomic import replace_file, sync_folder
from ..storage.fetched import threads_for
from ..storage.paths import TEMPORARY_SUFFIX, join
from ..threads import in_parallel
from .claim import Claim

# The header's entry for the number of finished steps. Only a Checkpointer writes it.
STEP_KEY = "checkpointer_step"


def is_trial() -> bool:
    """A trial of ckpt-doctor writes to a private view of the folder, in which the real job's files may come and go."""
    return "CKPT_DOCTOR_GUARD" in os.environ


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        # Those that are known to be a Checkpointer's, and those that are known to be damaged.
        self._own: set[Saved] = set()
        self._damaged: set[Saved] = set()
        # Those that were there at the start, and those that this job wrote. Any other is another job's.
        self._known: set[Saved] = set()
        self._committed: set[Saved] = set()
        self._claim = Claim(path)
        weakref.finalize(self, self._claim.release)

    def path_of(self, saved: Saved) -> str:
        return join(self.path, saved.name)

    def newest_first(self) -> list[Saved]:
        """Without the folders of sharded saves that were never committed. The run goes on from these."""
        found = self._finished()
        self._known = set(found)
        return found

    def hold(self) -> None:
        """Raises unless this is the only live job in the folder, and no other has saved there since it last looked."""
        if is_trial():
            return
        try:
            if self._claim.is_held():
                return
            self._claim.take()
        except OSError as error:
            raise self._not_listed(error) from error
        if unknown := [saved.name for saved in self._finished() if saved not in self._known]:
            self._claim.release()
            raise UsageError(
                f"Another job has saved {listing(unknown, 3)} in {self.path} since this one started, and this one "
                "would overwrite its run. Give each job a folder of its own, or start this one again to continue that."
            )

    def release(self) -> None:
        self._claim.release()

    def set_aside_after(self, step: int, check_finite: bool) -> None:
        """After a rollback. What resume() would pass over may stay."""
        later = [saved for saved in self._known if saved.step > step and (saved.is_finite or not check_finite)]
        if not later:
            return
        # The newest goes last, so that a kill leaves the earlier branch to be resumed at its end.
        there = [saved for saved in self._finished()[::-1] if saved in later]
        abandoned = [saved for saved in there if self._is_own(saved) and saved not in self._damaged]
        prefix = time.strftime(".abandoned-%Y%m%d-%H%M%S-", time.gmtime()) + f"{os.urandom(2).hex()}-"
        try:
            for saved in abandoned:
                self._move(saved, prefix + saved.name)
        except OSError as error:
            raise CheckpointError(f"A later checkpoint in {self.path} could not be set aside: {error}") from error
        if abandoned:
            sync_folder(self.path)
            warn(
                f"The run goes on from step {step:,}, so {listing([saved.name for saved in abandoned])} in {self.path} "
                f"would mislead a restart. They were set aside as {prefix}*, and stay until you delete them."
            )

    def _move(self, saved: Saved, name: str) -> None:
        """A link follows. It would otherwise lead nowhere, and later to another checkpoint of the same name."""
        links = self._links_to(saved, entries.links_in(self.path))
        entries.move(self.path_of(saved), join(self.path, name))
        for link, rest in links.items():
            os.unlink(link)
            os.symlink(name + rest, link)
        for known in (self._own, self._known, self._committed):
            known.discard(saved)

    def _links_to(self, saved: Saved, links: dict[str, str]) -> dict[str, str]:
        """Each link that leads to this checkpoint, and the rest of its way if it leads into it."""
        if not links:
            return {}
        own = self.path_of(saved)
        real = os.path.realpath(own)
        return {
            link: target.removeprefix(real)
            for link, target in links.items()
            if link != own and (target == real or target.startswith(real + os.sep))
        }

    def note_writing(self, saved: Saved) -> None:
        """A store may take a file although the save fails."""
        self._known.add(saved)

    def note_written(self, saved: Saved) -> None:
        self._own.add(saved)
        self._committed.add(saved)
        self._damaged.discard(saved)
        # The checkpoint is whole without the mark.
        with contextlib.suppress(CheckpointError):
            if entries.is_folder(self.path_of(saved)):
                replace_file(join(self.path_of(saved), FINISHED_MARK), lambda _: None)

    def note_damaged(self, saved: Saved) -> None:
        self._damaged.add(saved)

    def remove_old(self, newest: Saved, keep_last: int | None) -> None:
        """`newest` must be durable. A non-finite one pushes out only other non-finite ones."""
        try:
            links = entries.links_in(self.path)
            superfluous = [saved for saved in self._superfluous(newest, keep_last) if not self._links_to(saved, links)]
            if superfluous:
                self.hold()
            for saved in superfluous:
                path = self.path_of(saved)
                # First, so that a kill leaves what looks like an unfinished save, and not a damaged one.
                if entries.is_folder(path) and not entries.is_link(path):
                    entries.remove(join(path, FINISHED_MARK))
                    entries.remove(join(path, METADATA_NAME))
                entries.remove(path)
                self._own.discard(saved)
                self._committed.discard(saved)
        except (OSError, CheckpointError) as error:
            warn(f"{self.path_of(newest)} was saved, but an older one was not removed: {error}")

    def _superfluous(self, newest: Saved, keep_last: int | None) -> list[Saved]:
        superfluous, kept = [], 1
        for saved, is_finished in self._named().items():
            if saved.step > newest.step or saved == newest or (saved.is_finite and not newest.is_finite):
                continue
            if not is_finished:
                superfluous.append(saved)
            elif keep_last is None or not self._is_own(saved):
                continue
            elif saved.is_finite and saved not in self._damaged and kept < keep_last:
                kept += 1
            else:
                superfluous.append(saved)
        return superfluous[::-1]

    def _finished(self) -> list[Saved]:
        return [saved for saved, is_finished in self._named().items() if is_finished]

    def _named(self) -> dict[Saved, bool]:
        """Newest first, each with whether its save was committed."""
        try:
            names = entries.folders_among(self.path)
            found = {saved: is_folder for name, is_folder in names.items() if (saved := Saved.named(name))}
            unsure = [saved for saved, is_folder in found.items() if is_folder and saved not in self._committed]
            answers = in_parallel(self._is_committed, unsure, threads_for(self.path))
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not entries.is_link(self.path):
                return {}
            raise self._not_listed(error) from error
        self._committed.update(saved for saved, is_committed in zip(unsure, answers, strict=True) if is_committed)
        newest_first = sorted(found, key=lambda saved: -saved.step)
        return {saved: not found[saved] or saved in self._committed for saved in newest_first}

    def _not_listed(self, error: OSError) -> CheckpointError:
        if isinstance(error, NotADirectoryError):
            return UsageError(f"{self.path} is a file. Give Checkpointer a folder.")
        return UnreadableError(f"{self.path} cannot be listed ({error.strerror}). Check its mount and permissions.")

    def _is_committed(self, saved: Saved) -> bool:
        try:
            names = entries.names_in(self.path_of(saved))
        except FileNotFoundError:
            return False
        return not all(GENERATION.fullmatch(name) or name.endswith(TEMPORARY_SUFFIX) for name in names)

    def _is_own(self, saved: Saved) -> bool:
        """By its header, and not by its name alone. What is too damaged to show a header is left where it is."""
        if saved not in self._own:
            try:
                index = read_index(self.path_of(saved))
            except (DamagedError, UnreadableError):
                return False
            if STEP_KEY in index.header:
                self._own.add(saved)
            if index.damage:
                self._damaged.add(saved)
        return saved in self._own
