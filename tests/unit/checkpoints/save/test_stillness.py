"""A save from a signal handler or a second thread is whole, or is refused."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same, train, trained, untrained

from checkpoint_doctor import CheckpointError, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.save import checkpoint


class HalfwaySGD(torch.optim.SGD):
    halfway = staticmethod(lambda: None)

    @torch.no_grad()
    def step(self, closure=None):
        first, *rest = self.param_groups[0]["params"]
        first.add_(1)
        self.halfway()
        for param in rest:
            param.add_(1)


@pytest.fixture
def on_signal():
    earlier = signal.getsignal(signal.SIGUSR2)
    yield lambda handler: signal.signal(signal.SIGUSR2, handler)
    signal.signal(signal.SIGUSR2, earlier)


@pytest.mark.parametrize("saved_objects", [1, 2])
def test_a_handler_in_the_middle_of_a_step_is_refused(path, on_signal, saved_objects):
    pair = untrained(make=HalfwaySGD)
    path.write_bytes(b"earlier")
    on_signal(lambda *_: save_checkpoint(path, *pair[:saved_objects]))
    pair[1].halfway = lambda: signal.raise_signal(signal.SIGUSR2)
    with pytest.raises(CheckpointError, match="middle of an optimizer's step"):
        pair[1].step()
    assert path.read_bytes() == b"earlier"


def test_a_handler_inside_a_stock_optimizer_is_refused(path, on_signal):
    model, optimizer = trained()
    on_signal(lambda *_: save_checkpoint(path, model, optimizer))
    with pytest.raises(CheckpointError, match="middle of an optimizer's step"):
        optimizer.step(lambda: signal.raise_signal(signal.SIGUSR2))


def test_a_handler_elsewhere_saves_with_a_warning(path, on_signal):
    pair = trained()
    on_signal(lambda *_: save_checkpoint(path, *pair))
    with pytest.warns(UserWarning, match="from a signal handler"):
        signal.raise_signal(signal.SIGUSR2)
    assert path.exists()


@pytest.mark.filterwarnings("error")
def test_a_hook_after_the_step_and_another_models_step_may_save(tmp_path):
    (model, optimizer), (_, other) = trained(), untrained(make=HalfwaySGD)
    optimizer.register_step_post_hook(lambda *_: save_checkpoint(tmp_path / "hook.pt", model, optimizer))
    train(model, optimizer, 1)
    other.halfway = lambda: save_checkpoint(tmp_path / "other.pt", model, optimizer)
    other.step()
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.filterwarnings("error")
def test_a_closure_may_save(path):
    first, second = trained(), untrained()
    first[1].zero_grad()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        first[1].step(lambda: save_checkpoint(path, *first))
    safe_resume(path, *second, placement="now")
    assert_same(first, second)


def test_a_thread_is_refused_while_another_is_in_a_step(path):
    model, optimizer = untrained(make=HalfwaySGD)
    with ThreadPoolExecutor(1) as pool:
        optimizer.halfway = lambda: pool.submit(save_checkpoint, path, model, optimizer).result()
        with pytest.raises(CheckpointError, match="Another thread was training"):
            optimizer.step()
    assert not path.exists()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("saved_objects", [1, 2])
@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_a_whole_step_during_a_threads_save_is_noticed(path, device, monkeypatch, options, saved_objects, background):
    pair, collect = trained(device, lambda params: torch.optim.AdamW(params, **options)), checkpoint.collect

    def collect_then_step(*arguments):
        own = collect(*arguments)
        trainer = threading.Thread(target=train, args=(*pair, 1))
        trainer.start()
        trainer.join()
        return own

    monkeypatch.setattr(checkpoint, "collect", collect_then_step)
    path.write_bytes(b"earlier")
    with ThreadPoolExecutor(1) as pool, pytest.raises(CheckpointError, match="Another thread was training"):
        pool.submit(save_checkpoint, path, *pair[:saved_objects], background=background).result()
    assert path.read_bytes() == b"earlier"


def test_a_change_to_any_one_weight_is_noticed(path, monkeypatch):
    model, agree = torch.nn.Linear(100, 100), checkpoint.agree

    def change_then_agree(*arguments):
        with torch.no_grad():
            model.weight[-1, -1] = 5
        return agree(*arguments)

    monkeypatch.setattr(checkpoint, "agree", change_then_agree)
    with ThreadPoolExecutor(1) as pool, pytest.raises(CheckpointError, match="Another thread was training"):
        pool.submit(save_checkpoint, path, model).result()


@pytest.mark.filterwarnings("error")
def test_a_thread_may_save_while_nothing_trains(path, device):
    first, second = trained(device), untrained(device)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(save_checkpoint, path, *first).result()
    safe_resume(path, *second, placement="now")
    assert_same(first, second)
