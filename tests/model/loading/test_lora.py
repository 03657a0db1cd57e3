"""Compares LoRA adapters that PEFT saved with PEFT's unmerged forward pass."""

import shutil

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from safetensors.numpy import save_file

from tests import tiny
from tests.model.helpers import (
    compute_letter_outputs,
    compute_reference_letter_outputs,
    load_language_model,
    load_reference_model,
    make_random_prompts,
    make_random_reference_model,
    update_json,
)
from ucq_jax import InputError, load_model, save_model
from ucq_jax.model.loading.checkpoint import resolve_checkpoint
from ucq_jax.model.runtime import devices

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.usefixtures("fast_compilation")

PROMPTS = make_random_prompts(20, 100, prefix=range(30))


def write_adapter(base, directory, **options):
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
    config = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(load_reference_model(base), config)
    model.save_pretrained(directory)
    return model.eval()


@pytest.fixture
def base(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "base")


@pytest.fixture
def adapter(base, tmp_path):
    write_adapter(base, tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        ("llama", {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]}),
        ("llama", {"use_rslora": True, "rank_pattern": {"v_proj": 2}}),
        ("phi3", {"alpha_pattern": {"layers.0.self_attn.qkv_proj": 20, "o_proj": 1}}),
    ],
)
def test_logits_match_peft(tmp_path, monkeypatch, model_type, options):
    monkeypatch.setattr(devices, "MAX_UPCAST_BYTES", 0)  # As for a large model.
    config = transformers.AutoConfig.for_model(model_type, **tiny.MODEL_CONFIG, pad_token_id=0)
    make_random_reference_model(config).bfloat16().save_pretrained(tmp_path / "base")
    reference_model = write_adapter(tmp_path / "base", tmp_path / "adapter", **options)
    expected = compute_reference_letter_outputs(reference_model, PROMPTS)
    actual = compute_letter_outputs(load_language_model(tmp_path / "adapter"), PROMPTS)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    with reference_model.disable_adapter():
        assert (
            np.abs(compute_reference_letter_outputs(reference_model, PROMPTS) - expected).max()
            > 0.01
        )


def test_bfloat16_logits_include_every_update(tmp_path, base):
    modules = ["q_proj", "v_proj", "up_proj", "down_proj", "lm_head"]
    with pytest.warns(UserWarning, match="save_embedding_layers"):
        reference_model = write_adapter(base, tmp_path / "adapter", r=3, target_modules=modules)
    reference_model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    expected = compute_reference_letter_outputs(reference_model, PROMPTS)
    with reference_model.disable_adapter():
        adapter_effect = np.std(
            compute_reference_letter_outputs(reference_model, PROMPTS) - expected
        )
    actual = compute_letter_outputs(load_language_model(tmp_path / "adapter", "bfloat16"), PROMPTS)
    assert np.std(actual - expected) < 0.1 * adapter_effect


def test_update_below_the_bfloat16_spacing_is_not_rounded_away(tmp_path):
    config = transformers.AutoConfig.for_model("llama", **tiny.MODEL_CONFIG)
    make_random_reference_model(config).bfloat16().save_pretrained(tmp_path / "base")
    reference_model = write_adapter(tmp_path / "base", tmp_path / "adapter", lora_alpha=0.01)
    update = (
        reference_model.model.model.layers[0]
        .mlp.down_proj.get_delta_weight("default")
        .detach()
        .numpy()
    )
    assert update.std() < 0.2 * 2**-10  # The weights' standard deviation is 0.2.
    x = jnp.asarray(np.random.default_rng(0).standard_normal((20_000, 48)), jnp.bfloat16)
    tuned, untuned = (
        np.float64(load_model(tmp_path / name, dtype="bfloat16").layers[0].feed_forward.mlp.down(x))
        for name in ("adapter", "base")
    )
    # Each output is rounded, so the update is recovered as a regression coefficient.
    expected = np.float64(x) @ update.T
    slope = ((tuned - untuned) * expected).sum() / (expected**2).sum()
    standard_error = np.linalg.norm((tuned - untuned - expected) * expected) / (expected**2).sum()
    assert abs(slope - 1) < 4 * standard_error < 0.1


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_saved_model_includes_the_adapter(base, tmp_path, dtype, tolerance):
    expected = compute_reference_letter_outputs(write_adapter(base, tmp_path / "adapter"), PROMPTS)
    save_model(load_model(tmp_path / "adapter", dtype=dtype), tmp_path / "saved")
    actual, untuned = (
        compute_letter_outputs(load_language_model(x), PROMPTS) for x in (tmp_path / "saved", base)
    )
    assert np.abs(actual - expected).max() < tolerance < np.abs(untuned - expected).max()


def test_adapter_on_experts_is_rejected(adapter):
    name = "base_model.model.model.layers.0.mlp.experts.0.up_proj.lora_A.weight"
    save_file({name: np.ones((4, 32), np.float32)}, adapter / "adapter_model.safetensors")
    with pytest.raises(InputError, match="adapts an expert, which is not implemented"):
        load_model(adapter)


def test_adapter_uses_base_tokenizer(base, adapter):
    tuned, untuned = (
        tiny.collect_tiny_evidence(directory, tiny.make_questions(2))
        for directory in (adapter, base)
    )
    assert tuned.inference_config.model == str(adapter)
    assert np.abs(tuned.logits[tuned.mask] - untuned.logits[untuned.mask]).max() > 0.01


def test_adapter_tokenizer_takes_precedence(base, adapter):
    assert resolve_checkpoint(str(adapter)).tokenizer_directory == base
    tiny.write_tokenizer(adapter)
    assert resolve_checkpoint(str(adapter)).tokenizer_directory == adapter


def test_revision_depends_on_adapter_and_base(base, adapter):
    revisions = [resolve_checkpoint(str(adapter)).revision]
    for change in (
        lambda: tiny.write_model(base, seed=1),
        lambda: write_adapter(base, adapter),
        lambda: update_json(adapter / "adapter_config.json", lora_alpha=1),
    ):
        change()
        revisions.append(resolve_checkpoint(str(adapter)).revision)
    assert len(set(revisions)) == 4


def test_hub_adapter_pins_base_commit(base, adapter, monkeypatch):
    requested_revisions = {}

    def download_file(name, file, revision):
        path = {"us/adapter": adapter, "us/base": base}[name] / file
        if not path.exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(file)
        requested_revisions[name] = revision
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    update_json(adapter / "adapter_config.json", base_model_name_or_path="us/base")
    resolve_checkpoint("us/adapter", resolve_checkpoint("us/adapter").revision)
    # A snapshot directory's name is its commit.
    assert requested_revisions == {"us/adapter": "adapter", "us/base": "base"}


@pytest.mark.parametrize("merged", [False, True])
def test_repository_with_both_configs_is_adapter_unless_merged(
    base, adapter, tmp_path, monkeypatch, merged
):
    shutil.copy(base / "config.json", adapter)
    if merged:
        shutil.copy(base / "model.safetensors", adapter)
    snapshot = tmp_path / "commit"
    snapshot.mkdir()

    def download_file(name, file, revision):
        return shutil.copy(adapter / file, snapshot)

    def list_files(name, revision):
        return [path.name for path in adapter.iterdir()]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    checkpoint = resolve_checkpoint("us/tuned")
    assert checkpoint.directory == (snapshot if merged else base)
    # With the weights in the cache, the Hub's file list is not requested.
    download_file(
        "us/tuned", "model.safetensors" if merged else "adapter_model.safetensors", "commit"
    )
    monkeypatch.setattr(huggingface_hub, "list_repo_files", None)
    assert resolve_checkpoint("us/tuned") == checkpoint


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora True is not implemented. Merge"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias 'all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"some_later_option": 2}, "some_later_option"),
        ({"base_model_name_or_path": "./gone"}, "names a base model that is not found"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
    ],
)
def test_unsupported_adapter_is_rejected(adapter, change, message):
    update_json(adapter / "adapter_config.json", **change)
    with pytest.raises(InputError, match=message):
        load_language_model(adapter)


def test_adapter_of_another_base_is_rejected(base, adapter):
    tiny.write_model(base, intermediate_size=64)
    with pytest.raises(InputError, match=r"mlp\..* does not match the shapes"):
        load_language_model(adapter).compute_letter_logits(PROMPTS)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_embedding_adapter_is_rejected(base, tmp_path):
    write_adapter(base, tmp_path / "adapter", target_modules=["embed_tokens"])
    with pytest.raises(InputError, match=r"embed_tokens.* is not a LoRA matrix"):
        load_language_model(tmp_path / "adapter").compute_letter_logits(PROMPTS)
