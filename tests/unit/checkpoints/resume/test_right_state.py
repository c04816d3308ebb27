"""State that could come back wrong with no word: casts, NaN, averages, generators, loaders and pending saves."""

import copy
import json
import threading

import pytest
import torch
from safetensors.torch import save_file
from support import assert_same, net, train, trained, untrained
from torch import nn

from checkpoint_doctor import MismatchError, inspect_checkpoint, latest_checkpoint, safe_resume, save_checkpoint
from checkpoint_doctor.checkpoints.resume.rng import by_gpu
from checkpoint_doctor.checkpoints.save import checkpoint

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*set_vital")


def with_buffer(value):
    model = nn.Module()
    model.register_buffer("value", value)
    return model


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (torch.tensor(0.65), torch.int64),
        (torch.tensor([0.0, float("nan")]), torch.int32),
        (torch.tensor([1, 300]), torch.uint8),
        (torch.tensor([-1], dtype=torch.int8), torch.uint8),
        (torch.tensor([0, 2]), torch.bool),
        (torch.tensor([1 + 2j]), torch.float32),
    ],
)
def test_a_buffer_that_cannot_hold_the_saved_values_gets_their_dtype(path, device, saved, live):
    save_checkpoint(path, with_buffer(saved))
    model = with_buffer(torch.zeros(saved.shape, dtype=live, device=device))
    safe_resume(path, model)
    assert_same(model.value, saved.to(device))


def test_a_mask_that_was_saved_as_floats_keeps_the_models_dtype(path):
    save_checkpoint(path, with_buffer(torch.ones(3, 3).tril()))
    model = with_buffer(torch.zeros(3, 3, dtype=torch.bool))
    assert len(safe_resume(path, model).casts) == 1
    assert_same(model.value, torch.ones(3, 3).tril().bool())


def test_floats_are_refused_by_an_integer_weight(path):
    save_checkpoint(path, net())
    model = net(seed=1)
    model[4].weight = nn.Parameter(torch.zeros(3, 8, dtype=torch.int8), requires_grad=False)
    with pytest.raises(MismatchError, match=r"4.weight has float32 values .* its int8 cannot hold.*Nothing was"):
        safe_resume(path, model)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("key", ["0.weight", "1.running_var"])
@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_are_not_finite_warn(path, device, key, value, dtype):
    model = net().to(dtype)
    model.state_dict()[key].view(-1)[-1] = value
    save_checkpoint(path, model)
    with pytest.warns(UserWarning, match=f"NaN or Inf in {key},"):
        safe_resume(path, net(device))


def test_masks_and_the_unused_part_of_a_storage_may_hold_anything(path):
    def build():
        model = with_buffer(torch.full((2,), float("nan")))
        model.mask = nn.Parameter(torch.full((2,), float("-inf")), requires_grad=False)
        model.weight = nn.Parameter(torch.tensor([[1.0, float("nan")]] * 3)[:, 0])
        return model

    torch.save(build().state_dict(), path)
    assert safe_resume(path, build()).notes == []


def test_a_generator_follows_the_model_to_another_gpu():
    assert by_gpu("abcd", [2], [0], 1) == {0: "c"}
    assert by_gpu("a", [0], [1], 2) == {0: "a", 1: "a"}
    assert by_gpu("abcd", [2, 3], [0, 1], 3) == {0: "c", 1: "d", 2: "c"}
    assert by_gpu("ab", [1], [], 1) == {0: "b"}
    assert by_gpu("ab", [1], [], 2) == by_gpu("ab", [], [1], 2) == {0: "a", 1: "b"}


@pytest.mark.cuda
def test_dropout_continues_from_a_run_on_another_gpu(path, monkeypatch):
    first = trained("cuda")
    state = {"model": first[0].state_dict(), "optimizer": first[1].state_dict()}
    unused = torch.Generator("cuda").manual_seed(99).get_state()
    state["rng"] = {"torch": torch.get_rng_state(), "cuda": [unused, torch.cuda.get_rng_state()]}
    monkeypatch.setattr(torch.serialization, "location_tag", lambda data: str(data.device).replace(":0", ":1"))
    torch.save(state, path)
    expected = train(*first)
    second = untrained("cuda")
    safe_resume(path, *second)
    assert train(*second) == expected


@pytest.mark.parametrize("read", [lambda path: path, lambda path: latest_checkpoint(path.parent)])
def test_a_pending_save_is_waited_for(path, monkeypatch, read):
    save_checkpoint(path.with_name("first.pt"), net(), extras={"epoch": 1})
    write, may_write = checkpoint.write_values, threading.Event()
    monkeypatch.setattr(checkpoint, "write_values", lambda *arguments: may_write.wait() and write(*arguments))
    save_checkpoint(path, net(), extras={"epoch": 2}, background=True)
    threading.Timer(0.1, may_write.set).start()
    assert safe_resume(read(path)).extras == {"epoch": 2}


def mmengine_run(path):
    hooks, averages = pytest.importorskip("mmengine.hooks"), pytest.importorskip("mmengine.model")
    model, optimizer = trained()
    hook = hooks.EMAHook()
    hook.ema_model = averages.ExponentialMovingAverage(model, momentum=0.5)
    for _ in range(2):
        train(model, optimizer)
        hook.ema_model.update_parameters(model)
    saved = {"meta": {"mmengine_version": "0.10.7"}, "state_dict": model.state_dict()}
    hook.before_save_checkpoint(None, saved)
    torch.save({**saved, "optimizer": optimizer.state_dict()}, path)
    return model, hook.ema_model


@pytest.mark.parametrize(("name", "key"), [("ema", None), ("ema_state_dict", "state_dict")])
def test_mmengines_weights_and_average_are_swapped_back(path, name, key):
    model, average = mmengine_run(path)
    new_model, optimizer = untrained()
    new_average = type(average)(new_model)
    safe_resume(path, new_model, optimizer, others={name: new_average}, model_key=key)
    assert_same(model, new_model)
    assert_same(average, new_average)
    roles = {section.key: section.role for section in inspect_checkpoint(path).sections}
    assert (roles["state_dict"], roles["ema_state_dict"]) == ("ema", "model")


def test_mmengines_average_is_deployed_by_its_key(path):
    model, average = mmengine_run(path)
    deployed = net(seed=1)
    with pytest.warns(UserWarning, match="got the training weights"):
        safe_resume(path, deployed)
    assert_same(model, deployed)
    safe_resume(path, deployed, model_key="state_dict")
    assert_same(average.module, deployed)


class Shadows:
    """Loads as diffusers' EMAModel does: what the state lacks stays as it is."""

    def __init__(self, model):
        self.state = {"optimization_step": 0, "shadow_params": [param.detach().clone() for param in model.parameters()]}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = {key: state.get(key, value) for key, value in self.state.items()}


def test_a_diffusers_folder_is_one_checkpoint_and_wins_over_the_export(tmp_path):
    def save_pretrained(folder, model, **config):
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(config))
        save_file(model.state_dict(), folder / "diffusion_pytorch_model.safetensors")

    model, optimizer = trained()
    average = net(seed=2)
    for step in (4, 8):
        train(model, optimizer)
        folder = tmp_path / f"checkpoint-{step}"
        save_pretrained(folder / "unet", model)
        save_pretrained(folder / "unet_ema", average, optimization_step=step)
        torch.save(optimizer.state_dict(), folder / "optimizer.bin")
        torch.save({"step": 0, "torch_manual_seed": torch.get_rng_state()}, folder / "random_states_0.pkl")
    save_pretrained(tmp_path / "unet", average)
    second = untrained()
    shadows = Shadows(second[0])
    resumed = safe_resume(latest_checkpoint(tmp_path), *second, others={"ema": shadows})
    assert resumed.restored == {"model": "unet", "optimizer": "optimizer", "ema": "unet_ema"}
    assert_same([model, optimizer], second)
    assert_same(shadows.state, {"optimization_step": 8, "shadow_params": list(average.parameters())})
    with pytest.raises(MismatchError, match="in one call with the model"):
        safe_resume(folder, others={"ema": shadows})


def loader_run(path, stop, resumes, seeds=False, **options):
    """Three epochs of three steps. `stop` is the epoch and the step after which to save, 4 being after the loop."""
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    torch.manual_seed(resumes)
    options = copy.copy(options)
    if options.get("generator"):
        options["generator"] = torch.Generator().manual_seed(int(resumes))
    if options.pop("by_epoch", False):
        options["sampler"] = torch.utils.data.DistributedSampler(range(6), 1, 0)
    loader = loaders.StatefulDataLoader(range(6), batch_size=2, **options)
    first_epoch, seen = 0, []
    if resumes:
        first_epoch = safe_resume(path, others={"loader": loader}, rng=True).extras["epoch"]

    def reach(epoch, step):
        if not resumes and (epoch, step) == stop:
            save_checkpoint(path, others={"loader": loader}, extras={"epoch": epoch + (step == 4)})
            seen.clear()

    reach(0, 0)
    for epoch in range(first_epoch, 3):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        if seeds:
            loader.generator.manual_seed(epoch)
        for step, batch in enumerate(loader, 1):
            seen.append((epoch, batch.tolist(), torch.rand(()).item()))
            reach(epoch, step)
        reach(epoch, 4)
    return seen


LOADERS = {
    "plain": {},
    "shuffled": {"shuffle": True},
    "set_epoch": {"by_epoch": True},
    "own generator": {"shuffle": True, "generator": True},
    "seeded each epoch": {"shuffle": True, "generator": True, "seeds": True},
    "worker": {"shuffle": True, "num_workers": 1},
    "persistent worker": {"shuffle": True, "num_workers": 1, "persistent_workers": True},
}


@pytest.mark.parametrize("stop", [(0, 0), (1, 1), (1, 3), (1, 4)])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_stateful_loader_continues_its_batches_and_the_random_numbers(path, kind, stop):
    expected = loader_run(path, stop, False, **LOADERS[kind])
    assert loader_run(path, stop, True, **LOADERS[kind]) == expected


def test_a_sampler_that_shuffles_by_the_global_generator_warns(path):
    sampler = torch.utils.data.RandomSampler(range(6))
    loader_run(path, (1, 1), False, sampler=sampler)
    with pytest.warns(UserWarning, match="loader drew from a global random generator"):
        loader_run(path, (1, 1), True, sampler=sampler)
