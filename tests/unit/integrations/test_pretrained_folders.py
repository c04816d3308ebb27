"""Keys that save_pretrained converts, and the Trainer's adapter."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import assert_same
from tiny_transformers import SIZES, llama, mixtral, scrambled, trainer_for, warnings_of

from checkpoint_doctor import CheckpointError, safe_resume
from checkpoint_doctor.checkpoints.formats.reader import read_index
from checkpoint_doctor.checkpoints.resume.models.keys import live_state, match_keys
from checkpoint_doctor.integrations.transformers import use_safe_resume

pytestmark = pytest.mark.filterwarnings("ignore")

VISION = {**SIZES, "image_size": 8, "patch_size": 4}
EXPERTS = {**SIZES, "num_key_value_heads": 2, "moe_intermediate_size": 8, "num_experts_per_tok": 2}
HALF = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
MARIAN = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in HALF.items()}
ARCHITECTURES = {
    # Experts that are stacked and joined.
    "MixtralForCausalLM": {**SIZES, "num_key_value_heads": 2, "num_local_experts": 11},
    "Qwen3MoeForCausalLM": {**EXPERTS, "num_experts": 3},
    # A tensor that is split.
    "Dinov2Model": {**VISION, "use_swiglu_ffn": True},
    # Renamed keys.
    "GPTNeoXForCausalLM": SIZES,
    "ViTModel": VISION,
    "LlavaForConditionalGeneration": {"text_config": SIZES, "vision_config": VISION},
    # Tied weights, and tables that are never saved.
    "MarianMTModel": {**MARIAN, "vocab_size": 40, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 0},
}


def build(name):
    if not hasattr(transformers, name):
        pytest.skip(f"this Transformers has no {name}")
    kind = getattr(transformers, name)
    return kind(kind.config_class(**copy.deepcopy(ARCHITECTURES[name])))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_what_save_pretrained_wrote_is_restored_exactly(tmp_path, device, small_chunks, name):
    saved, model = scrambled(build(name)), build(name).to(device)
    saved.save_pretrained(tmp_path, max_shard_size="10KB")
    safe_resume(tmp_path, model)
    assert_same(saved, model, devices=False)


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "Dinov2Model"])
def test_joined_and_split_tensors_are_streamed_and_not_held_in_host_memory(tmp_path, name):
    model = build(name)
    model.save_pretrained(tmp_path)
    index = read_index(tmp_path)
    match = match_keys(model, live_state(model), index.with_role("model")[0], index)
    assert match.fits
    assert not any(isinstance(value, torch.Tensor) for value in match.state.values())


def test_a_conversion_that_reorders_values_under_the_same_key(tmp_path, device, monkeypatch):
    loading = pytest.importorskip("transformers.core_model_loading")
    permute = loading.PermuteForRope()
    # Some versions of Transformers fail without it, and others do not take it as an argument.
    permute.permute_layer_names = ["q_proj"]
    rules = [loading.WeightConverter("q_proj.weight", "q_proj.weight", [permute])]
    mapping = pytest.importorskip("transformers.conversion_mapping")
    monkeypatch.setattr(mapping, "get_model_conversion_mapping", lambda *args, **kwargs: copy.deepcopy(rules))
    saved, model = scrambled(llama()), llama().to(device)
    saved.save_pretrained(tmp_path)
    key = "model.layers.0.self_attn.q_proj.weight"
    assert not torch.equal(load_file(tmp_path / "model.safetensors")[key], saved.state_dict()[key])
    safe_resume(tmp_path, model)
    assert_same(saved, model, devices=False)


@pytest.mark.parametrize("options", [{}, {"save_original_format": False}])
def test_a_compiled_model_and_a_file_by_itself(tmp_path, options):
    saved, model = mixtral(), mixtral()
    saved.save_pretrained(tmp_path, **options)
    (tmp_path / "config.json").unlink()
    safe_resume(tmp_path / "model.safetensors", torch.compile(model))
    assert_same(saved, model)


@pytest.mark.parametrize("lost", ["experts.3.w1.weight", "experts.3.w2.weight"])
def test_a_lost_expert_is_refused(tmp_path, lost):
    mixtral().save_pretrained(tmp_path)
    file, model = tmp_path / "model.safetensors", mixtral()
    whole = load_file(file)
    if not any(key.endswith(lost) for key in whole):
        pytest.skip("this Transformers saves experts in another way")
    save_file({key: value.clone() for key, value in whole.items() if not key.endswith(lost)}, file)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(CheckpointError, match=r"experts.*Nothing was changed"):
        safe_resume(tmp_path, model)
    assert_same(before, model.state_dict())


def test_the_trainer_continues_a_run_with_merged_experts(tmp_path):
    straight, model = mixtral(), mixtral()
    trainer_for(straight, tmp_path).train()
    use_safe_resume(trainer_for(model, tmp_path / "ours")).train(str(tmp_path / "checkpoint-2"))
    assert_same(straight, model)


def test_settings_that_the_file_replaces_raise_no_warning_that_the_trainer_does_not(tmp_path):
    trainer_for(llama(), tmp_path).train()
    own, ours = (trainer_for(llama(), tmp_path / name, learning_rate=0.5, adam_beta1=0.5) for name in "ab")
    expected = warnings_of(own.train, str(tmp_path / "checkpoint-2"))
    assert warnings_of(use_safe_resume(ours).train, str(tmp_path / "checkpoint-2")) <= expected
    assert_same(own.model, ours.model)


def test_a_subclass_keeps_its_own_way_of_loading(tmp_path):
    class Own(transformers.Trainer):
        def _load_from_checkpoint(self, folder, model=None):
            self.loaded = folder

    trainer_for(llama(), tmp_path).train()
    with pytest.warns(UserWarning, match="Own's own _load_from_checkpoint"):
        trainer = use_safe_resume(trainer_for(llama(), tmp_path / "ours", kind=Own))
    trainer.train(str(tmp_path / "checkpoint-2"))
    assert trainer.loaded == str(tmp_path / "checkpoint-2")
    assert "optimizer" in trainer.resumed.restored
