"""Folders that the Trainer, peft and accelerate wrote."""

import shutil
import warnings

import pytest
import torch
from support import assert_same, codes, finding, trained, untrained

from checkpoint_doctor import CheckpointError, inspect_checkpoint, latest_checkpoint, safe_resume
from checkpoint_doctor.checkpoints.formats.reader import read_index

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes))


def with_adapters(*names):
    """Each adapter's rank is its position plus 2."""
    configs = [peft.LoraConfig(r=rank, target_modules=["q_proj"]) for rank, _ in enumerate(names, 2)]
    model = peft.get_peft_model(language_model(), configs[0], adapter_name=names[0])
    for name, config in zip(names[1:], configs[1:], strict=True):
        model.add_adapter(name, config)
    return model


def run_trainer(model, folder):
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 4
    options = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "remove_unused_columns": False}
    arguments = transformers.TrainingArguments(str(folder), max_steps=2, save_steps=1, **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    return trainer


@pytest.fixture(autouse=True)
def forget_accelerates_state():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="module")
def stock_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    run_trainer(language_model(), folder).save_model()
    return folder


@pytest.fixture
def checkpoint(stock_run, tmp_path):
    return shutil.copytree(stock_run / "checkpoint-2", tmp_path / "checkpoint-2")


def test_a_stock_trainer_folder_has_no_finding(checkpoint):
    assert inspect_checkpoint(checkpoint, verify=True).findings == []


def test_an_optimizer_file_that_the_trainer_would_refuse_is_still_reported(checkpoint):
    state = torch.load(checkpoint / "optimizer.pt", weights_only=True)
    torch.save({**state, "note": range(3)}, checkpoint / "optimizer.pt")
    assert "because of builtins.range." in finding(inspect_checkpoint(checkpoint), "needs-unpickling")["message"]


def test_latest_prefers_a_checkpoint_to_the_final_weights(stock_run):
    assert latest_checkpoint(stock_run) == stock_run / "checkpoint-2"


def test_a_zipped_trainer_folder_reads_as_the_folder(checkpoint, tmp_path):
    zipped = shutil.make_archive(tmp_path / "download", "zip", tmp_path.parent, checkpoint.relative_to(tmp_path.parent))
    found = inspect_checkpoint(zipped, verify=True)
    assert found.sections == inspect_checkpoint(checkpoint).sections
    assert found.step == 2
    assert found.findings == []


@pytest.mark.parametrize(
    ("edit", "code"),
    [
        (lambda text: text.replace('"global_step": 2,', '"global_step": 2,,'), "invalid-json"),
        (lambda text: f"// my note\n{text}", "invalid-json"),
        (lambda text: text[: len(text) // 2].rpartition(",")[0], "truncated"),
    ],
)
def test_json_that_does_not_parse(checkpoint, edit, code):
    state = checkpoint / "trainer_state.json"
    state.write_text(edit(state.read_text()))
    found = inspect_checkpoint(checkpoint)
    assert codes(found) == {code}
    assert "trainer_state.json" in found.findings[0].message
    with pytest.raises(CheckpointError, match=r"trainer_state\.json.*line \d+"):
        safe_resume(checkpoint, language_model(), rng=True)
    with pytest.warns(UserWarning, match="has lost 'trainer_state'"):
        safe_resume(checkpoint, language_model())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_windows_saved(checkpoint, encoding):
    state = checkpoint / "trainer_state.json"
    state.write_text(state.read_text().replace('"global_step": 2', '"global_step": 7'), encoding, newline="\r\n")
    assert inspect_checkpoint(checkpoint).step == 7


@pytest.mark.parametrize("names", [("task",), ("default", "task"), ("other", "task")])
def test_named_adapters(tmp_path, names):
    model = with_adapters(*names)
    run_trainer(model, tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        root = read_index(latest_checkpoint(tmp_path)).root
    assert root["trainer_state"]["global_step"] == 2
    assert ("model" in root) == ("default" in names)
    assert set(root["adapters"]) == set(names) - {"default"}
    assert set(root["adapters"]["task"]) == set(peft.get_peft_model_state_dict(model, adapter_name="task"))
    assert root["adapter_configs"]["task"]["r"] == len(names) + 1


def test_a_named_adapter_saved_by_peft_alone(tmp_path):
    with_adapters("task").save_pretrained(tmp_path)
    found = inspect_checkpoint(tmp_path)
    assert found.format == "peft"
    assert [(item.role, item.key) for item in found.sections] == [("model", "adapters.task")]


def test_earlier_saves_in_subfolders_are_no_adapters(tmp_path):
    model = with_adapters("default")
    model.save_pretrained(tmp_path / "epoch-1")
    with pytest.raises(CheckpointError, match="folder of checkpoints"):
        inspect_checkpoint(tmp_path)
    model.save_pretrained(tmp_path)
    assert set(read_index(tmp_path).root) == {"model", "adapter_config"}


def test_accelerates_folder_has_no_finding(tmp_path):
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.prepare(*trained())
    accelerator.save_state(tmp_path)
    assert inspect_checkpoint(tmp_path, verify=True).findings == []


def save_as_fsdp(folder, model, optimizer, kind, step):
    """By the functions that the Trainer calls. On one process they need no sharded model."""
    if torch.__version__ < "2.6":
        pytest.skip("accelerate's FSDP2 needs torch 2.6")
    accelerator = accelerate.Accelerator(cpu=True)
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        accelerate.utils.save_fsdp_model(plugin, accelerator, model, folder)
        accelerate.utils.save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)
    transformers.TrainerState(global_step=step).save_to_json(folder / "trainer_state.json")


@pytest.mark.parametrize("kind", ["SHARDED_STATE_DICT", "FULL_STATE_DICT"])
def test_fsdp_folders_resume(tmp_path, kind):
    model, optimizer = trained()
    save_as_fsdp(tmp_path / "checkpoint-2", model, optimizer, kind, 2)
    assert inspect_checkpoint(tmp_path / "checkpoint-2", verify=True).findings == []
    new_model, new_optimizer = untrained()
    safe_resume(latest_checkpoint(tmp_path), new_model, new_optimizer)
    assert_same(model, new_model)
    assert_same(optimizer.state_dict()["state"], new_optimizer.state_dict()["state"])


def test_an_unfinished_fsdp_folder_is_passed_over(tmp_path):
    for step in (1, 2):
        save_as_fsdp(tmp_path / f"checkpoint-{step}", *trained(), "SHARDED_STATE_DICT", step)
    (tmp_path / "checkpoint-2" / "optimizer_0" / ".metadata").unlink()
    with pytest.warns(UserWarning, match="checkpoint-2: optimizer_0"):
        assert latest_checkpoint(tmp_path) == tmp_path / "checkpoint-1"


def test_nan_in_fsdp_shards_is_passed_over(tmp_path):
    model, optimizer = trained()
    save_as_fsdp(tmp_path / "checkpoint-1", model, optimizer, "SHARDED_STATE_DICT", 1)
    model[0].weight.data[0, 0] = float("nan")
    save_as_fsdp(tmp_path / "checkpoint-2", model, optimizer, "SHARDED_STATE_DICT", 2)
    with pytest.warns(UserWarning, match=r"in model\.0\.weight\.$"):
        assert latest_checkpoint(tmp_path, verify=True) == tmp_path / "checkpoint-1"
