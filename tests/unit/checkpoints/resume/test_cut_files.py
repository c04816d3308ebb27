"""The whole sections of a cut file."""

import os
import random

import pytest
import torch
from support import assert_same, net, plain_save, trained, untrained

from checkpoint_doctor import DamagedError, TruncatedError, safe_resume, save_checkpoint

in_order = pytest.mark.skipif(torch.__version__ < "2.7", reason="an older torch.save sorts its storages as text")


def cut_in(path, tensor):
    os.truncate(path, path.read_bytes().index(tensor.detach().numpy().tobytes()) + 1)


@pytest.mark.parametrize("save", [save_checkpoint, pytest.param(plain_save, marks=in_order)])
def test_the_weights_restore_where_the_optimizer_is_cut(path, save):
    model, optimizer = trained()
    save(path, model, optimizer)
    cut_in(path, optimizer.state[model[4].weight]["exp_avg"])
    second = untrained()
    for strict in (True, False):
        with pytest.raises(TruncatedError, match="is truncated"):
            safe_resume(path, *second, strict=strict)
    assert_same(second[0], net(seed=1))
    with pytest.warns(UserWarning, match="has all of model. It has lost 'optimizer'"):
        safe_resume(path, second[0])
    assert_same(second[0], model)


@in_order
def test_a_run_goes_on_without_a_cut_average_but_not_without_its_extras(path):
    (model, optimizer), average, best = trained(), net(seed=3), torch.rand(9)
    plain_save(path, model, optimizer, best=best, ema=average.state_dict())
    cut_in(path, average[0].weight)
    second = untrained()
    with pytest.warns(UserWarning, match="has lost 'ema'"):
        assert_same(safe_resume(path, *second, skip=["ema"]).extras, {"best": best})
    assert_same(second, [model, optimizer])
    cut_in(path, best)
    with pytest.raises(TruncatedError):
        safe_resume(path, *second, skip=["ema"])
    with pytest.warns(UserWarning, match="has lost 'ema', 'best'"):
        assert safe_resume(path, second[0]).extras == {}


@pytest.mark.filterwarnings("ignore:.*is damaged")
@pytest.mark.parametrize("save", [save_checkpoint, plain_save])
def test_wherever_it_is_cut_the_weights_are_the_saved_ones_or_untouched(path, save):
    model, optimizer = trained()
    save(path, model, optimizer)
    outcomes = set()
    for size in sorted(random.Random(0).sample(range(8, path.stat().st_size), 40), reverse=True):
        os.truncate(path, size)
        again = net(seed=1)
        try:
            safe_resume(path, again, strict=False)
        except DamagedError:
            assert_same(again, net(seed=1))
            outcomes.add("refused")
        else:
            assert_same(again, model)
            outcomes.add("restored")
    assert outcomes == {"refused", "restored"}
