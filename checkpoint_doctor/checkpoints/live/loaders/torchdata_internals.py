"""The private parts of torchdata's StatefulDataLoader that an exact resume leans on.

A loader takes up its saved state only when it is next iterated. The iterator that it then makes draws a seed, as any
new one does. The saved run made that draw before it saved, so it must not count a second time.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ....base.warn import warn
from ..generator_states import capture, restore


def is_stateful_loader(value: object) -> bool:
    return any(cls.__module__ == "torchdata.stateful_dataloader.stateful_dataloader" for cls in type(value).__mro__)


def continue_without_drawing(loader: Any, name: str) -> None:
    """Call it after load_state_dict. Starting the iterator now would come before the script's `set_epoch`."""
    own = loader.generator
    loader._get_iterator = functools.partial(_restored_iterator, loader, name, None if own is None else own.get_state())


def _restored_iterator(loader: Any, name: str, own_at_resume: torch.Tensor | None) -> object:
    del loader._get_iterator
    if loader.next_iter_state is None:
        return loader._get_iterator()
    own: torch.Generator | None = loader.generator
    if own is None:
        with _global_generators_kept(name, draws_seed=True):
            return loader._get_iterator()
    own_before = own.get_state()
    with _global_generators_kept(name, draws_seed=False):
        iterator = loader._get_iterator()
    # Where the saved epoch was over, a seed that the script has set since is for the next one.
    is_seeded_anew = iterator._finished and own_at_resume is not None and not torch.equal(own_before, own_at_resume)
    shuffles_by_it = getattr(loader.sampler, "generator", None) is own
    if is_seeded_anew or not shuffles_by_it:
        own.set_state(own_before)
    elif not loader.num_workers:
        # The sampler has gone back to before its shuffle, and the saved run drew its seed after that.
        _draw_seed(own)
    return iterator


@contextmanager
def _global_generators_kept(name: str, draws_seed: bool) -> Iterator[None]:
    before = capture({})
    if draws_seed:
        _draw_seed(torch.default_generator)
    expected = capture({})
    restore(before, {})
    yield
    after = capture({})
    restore(before, {})
    if after != expected:
        warn(
            f"{name} drew from a global random generator to find its place again. If that decides its order, the rest "
            "of this epoch differs from the saved run's. Use shuffle=True, or give its sampler or dataset a "
            "state_dict."
        )


def _draw_seed(generator: torch.Generator) -> None:
    torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)
