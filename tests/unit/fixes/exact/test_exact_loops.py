"""Each shape of loop and loader goes on, after a kill, as it would have without one."""

import contextlib
import itertools
import random

import exact_loops as loops
import pytest
import torch
from exact_loops import BATCHES, STEPS, train

pytestmark = loops.MARKS

EPOCH_ENDS = [BATCHES, 2 * BATCHES]
ANY_STEP = [1, 3, BATCHES - 1, BATCHES, BATCHES + 1, BATCHES + 2, 2 * BATCHES]
SAVES = {
    loops.by_epoch: EPOCH_ENDS,
    loops.seeding_each_epoch: EPOCH_ENDS,
    loops.sampling_after_the_save: EPOCH_ENDS,
    loops.short_epochs: [3, 6, 9],
    loops.inside_the_epoch: ANY_STEP,
    loops.looking_ahead: ANY_STEP,
    loops.skipping_by_itself: ANY_STEP,
    loops.warming_up: ANY_STEP,
    loops.endless: ANY_STEP,
    loops.endless_and_ahead: ANY_STEP,
    loops.fetching_after_the_forward_pass: ANY_STEP,
}
WITHOUT_A_LOADER = [loops.drawing_its_batch, loops.evaluating_first, loops.drawing_ahead]
WITH_WORKERS = ["workers", "persistent", "stream with workers"]
EXACT = "the random numbers and the data go on as in the saved run."


def cases():
    """Every loop and every loader. Workers are dear, so they get the loops that are hardest for them."""
    chance = random.Random(0)
    plain = [kind for kind in loops.LOADERS if kind not in WITH_WORKERS]
    pairs = [*zip(SAVES, itertools.cycle(plain), strict=False), *((loop, "shuffled") for loop in WITHOUT_A_LOADER)]
    return [
        *((loop, kind, chance.choice(SAVES.get(loop, ANY_STEP))) for loop, kind in pairs),
        (loops.endless, "distributed", 7),
        (loops.skipping_by_itself, "workers", 13),
        (loops.inside_the_epoch, "stream with workers", 12),
        (loops.looking_ahead, "persistent", 7),
        (loops.short_epochs, "persistent", 6),
    ]


def resumed_and_whole(loop, tmp_path, save_at, killed_in, **options):
    _, whole = train(loop, tmp_path / "never.pt", exact=False, save_at=-1, **options)
    lines, first = train(loop, tmp_path / "last.pt", save_at=save_at, killed_in=killed_in, **options)
    assert lines == [] and first.items() <= whole.items()
    (line,), second = train(loop, tmp_path / "last.pt", save_at=save_at, **options)
    return line, second, {step: loss for step, loss in whole.items() if step > save_at}


def name_of(value):
    return getattr(value, "__name__", None)


@pytest.mark.parametrize(("loop", "kind", "save_at"), cases(), ids=name_of)
def test_a_resume_goes_on_bit_for_bit(loop, kind, save_at, tmp_path):
    line, resumed, whole = resumed_and_whole(loop, tmp_path, save_at, save_at + 2, loader_kind=kind)
    assert len(whole) == STEPS - save_at and resumed == whole
    assert line.endswith(EXACT)


@pytest.mark.parametrize("loop", [*SAVES, *WITHOUT_A_LOADER], ids=name_of)
def test_a_kill_straight_after_the_save_loses_only_what_would_have_followed_it(loop, tmp_path):
    save_at = random.Random(loop.__name__).choice(SAVES.get(loop, ANY_STEP))
    line, resumed, whole = resumed_and_whole(loop, tmp_path, save_at, save_at, evaluates=False)
    assert (resumed == whole) is (loop is not loops.sampling_after_the_save)
    assert "may not be exact" in line


def ending(loop, after_the_loop):
    """It is over once it has saved, as a run of fewer epochs is."""

    def shorter(run):
        save = run.save

        def save_and_stop(*counts):
            if run.step == run.save_at:
                after_the_loop(run, lambda: save(*counts))
                raise loops.Killed

        run.save = save_and_stop
        with contextlib.suppress(loops.Killed):
            loop(run)

    return shorter


def only_saving(run, save):
    save()


def drawing_last(run, save):
    save()
    torch.rand(1)


def drawing_first(run, save):
    torch.rand(1)
    save()


def choosing_before_each_batch(run):
    batches = loops.cycle(run)
    while run.step < STEPS:
        run.update(run.forward(random.random() * next(batches)))
        run.save()


def evaluating_every_other_epoch(run):
    for epoch in range(run.epoch, loops.EPOCHS):
        for batch in run.loader:
            run.update(run.forward(batch))
        run.evaluates = epoch % 2 == 0
        run.evaluate()
        run.save(epoch + 1)


def drawing_after_each_save(run):
    for epoch in range(run.epoch, loops.EPOCHS):
        for batch in run.loader:
            run.update(run.forward(batch))
        if epoch == 0:
            torch.save(run.optimizer.state_dict(), f"{run.path}.first")
        run.save(epoch + 1)
        torch.rand(1)


def evaluating_before_the_save(run, save):
    run.evaluates = True
    run.evaluate()
    save()


@pytest.mark.parametrize(
    ("loop", "kind", "save_at", "after_the_loop", "doubt"),
    [
        (loops.endless, "distributed", BATCHES, only_saving, "the sampler's epoch is 0 again"),
        (loops.endless, "distributed", 2 * BATCHES, only_saving, None),
        (loops.by_epoch, "distributed", BATCHES, only_saving, None),
        (loops.by_epoch, "shuffled", BATCHES, drawing_last, "drew random numbers"),
        (loops.by_epoch, "shuffled", BATCHES, evaluating_before_the_save, "drew random numbers"),
        (loops.by_epoch, "shuffled", BATCHES, drawing_first, "drew random numbers"),
        (loops.endless, "shuffled", 7, drawing_first, "drew random numbers"),
        (loops.drawing_its_batch, "shuffled", 4, drawing_first, "drew random numbers"),
        (evaluating_every_other_epoch, "shuffled", 2 * BATCHES, evaluating_before_the_save, "drew random numbers"),
        (drawing_after_each_save, "shuffled", 2 * BATCHES, only_saving, "drew random numbers"),
        (choosing_before_each_batch, "shuffled", 7, only_saving, "drew random numbers"),
        (loops.drawing_its_batch, "shuffled", 4, drawing_last, "drew random numbers"),
        (loops.drawing_its_batch, "shuffled", 4, only_saving, None),
    ],
    ids=name_of,
)
def test_after_a_run_that_ended_it_is_exact_or_says_why_not(loop, kind, save_at, after_the_loop, doubt, tmp_path):
    options = {"loader_kind": kind, "evaluates": False}
    _, whole = train(loop, tmp_path / "never.pt", exact=False, save_at=-1, **options)
    train(ending(loop, after_the_loop), tmp_path / "last.pt", save_at=save_at, **options)
    (line,), resumed = train(loop, tmp_path / "last.pt", save_at=-1, **options)
    assert len(resumed) == STEPS - save_at and (resumed.items() <= whole.items()) is (doubt is None)
    assert ("may not be exact" in line and doubt in line) if doubt else "where the saved run ended." in line


@pytest.mark.parametrize(
    ("is_late", "draws", "words"),
    [(False, 0, "where the saved run ended"), (False, 1, "drew random numbers"), (True, 0, "not there at the load")],
)
def test_a_generator_that_is_gone_by_the_end(is_late, draws, words, tmp_path):
    class LoadingInTheLoop(loops.Run):
        def load(self):
            pass

    def loop(run):
        own = None if is_late else torch.Generator().manual_seed(1)
        if run.path.exists():
            loops.Run.load(run)
        own = own or torch.Generator().manual_seed(1)
        while run.step < (run.save_at if run.save_at > 0 else STEPS):
            run.update(run.forward(torch.randn(2, 4, generator=own)))
            run.save()
        torch.randn(draws, generator=own)

    _, whole = train(loop, tmp_path / "never.pt", exact=False, kind=LoadingInTheLoop, save_at=-1)
    train(loop, tmp_path / "last.pt", kind=LoadingInTheLoop, save_at=4)
    (line,), resumed = train(loop, tmp_path / "last.pt", kind=LoadingInTheLoop, save_at=-1)
    assert words in line and (resumed.items() <= whole.items()) is ("may not be exact" not in line)


@pytest.mark.cuda
@pytest.mark.parametrize("loop", [loops.inside_the_epoch, loops.drawing_ahead], ids=name_of)
def test_dropout_on_a_gpu(loop, tmp_path):
    line, resumed, whole = resumed_and_whole(loop, tmp_path, 3, 5, device="cuda")
    assert resumed == whole and line.endswith(EXACT)


class Compiled(loops.Run):
    def forward(self, batch):
        self.compiled = getattr(self, "compiled", None) or torch.compile(self.model, backend="eager", fullgraph=True)
        return self.compiled(batch + torch.rand(4)).square().mean()


def test_a_compiled_model_stays_one_graph_and_is_followed(tmp_path):
    train(loops.endless, tmp_path / "last.pt", kind=Compiled, save_at=3, killed_in=5)
    (line,), resumed = train(loops.endless, tmp_path / "last.pt", kind=Compiled, save_at=-1)
    _, whole = train(loops.endless, "none", exact=False, kind=Compiled, save_at=-1)
    assert len(resumed) == STEPS - 3 and resumed.items() <= whole.items() and line.endswith(EXACT)
