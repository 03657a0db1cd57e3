"""Compares each family and RoPE type with transformers, on tiny random models."""

import copy
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

from tests import tiny
from tests.model.family_cases import (
    BASE_CONFIG,
    CASES,
    LLAMA3,
    MULTIMODAL_CASES,
    ORIGINAL,
    YARN,
    write_case_model,
)
from tests.model.helpers import (
    compute_letter_outputs,
    compute_likelihoods,
    compute_plain_logits,
    compute_reference_letter_outputs,
    compute_reference_likelihoods,
    compute_reference_logits,
    load_language_model,
    load_reference_model,
    make_random_prompts,
    make_random_reference_model,
    use_accelerator_path,
)
from ucq_jax import InputError, load_model
from ucq_jax.model.families import FAMILIES, parse_config
from ucq_jax.model.runtime import devices

pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("fast_compilation")

# The prompts share a prefix. One is shorter than the original context length, and one is longer.
PROMPTS = make_random_prompts(20, 100, prefix=range(30))


def make_config(hf_config):
    return transformers.AutoConfig.for_model(**copy.deepcopy(hf_config))


def assert_matches_transformers(directory):
    actual = compute_letter_outputs(load_language_model(directory), PROMPTS)
    expected = compute_reference_letter_outputs(load_reference_model(directory), PROMPTS)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def assert_plain_logits_match_transformers(directory):
    expected = compute_reference_logits(load_reference_model(directory), PROMPTS[1])
    actual = compute_plain_logits(load_model(directory), PROMPTS[1])
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(("model_type", "changes"), CASES.values(), ids=CASES)
def test_letter_logits(tmp_path, monkeypatch, model_type, changes):
    hf_config = {"model_type": model_type, **BASE_CONFIG, **changes}
    make_random_reference_model(make_config(hf_config)).save_pretrained(
        tmp_path, max_shard_size="50KB"
    )
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_matches_transformers(tmp_path)
    # The saved config has all defaults, under version 5's keys. The sparse one must be equivalent.
    assert parse_config(hf_config) == load_language_model(tmp_path).config
    use_accelerator_path(monkeypatch)
    assert_matches_transformers(tmp_path)
    assert_plain_logits_match_transformers(tmp_path)


def test_every_family_has_a_case():
    cases = *CASES.values(), *MULTIMODAL_CASES.values()
    assert FAMILIES.keys() - {case[0] for case in cases} == {"ministral"}  # An alias of mistral.


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        LLAMA3 | ORIGINAL | {"rope_theta": 500.0},
        YARN,
        YARN | {"truncate": False, "beta_fast": 4.0, "beta_slow": 0.5, "attention_factor": 1.1},
        YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
        {"type": "yarn", "factor": 2.0},
    ],
)
def test_rope_types(rope):
    hf_config = {"model_type": "llama", **BASE_CONFIG, "head_dim": 64, "rope_scaling": rope}
    expected = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(make_config(hf_config))
    actual = parse_config(hf_config).layers[0].rope
    np.testing.assert_allclose(actual.frequencies, expected.inv_freq, rtol=1e-5)
    assert actual.amplitude == pytest.approx(expected.attention_scaling)


def test_longrope_frequencies_depend_only_on_prompt_length(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "CPU_BATCH_LENGTHS", (256,))  # Compiles one shape.
    directory = write_case_model(tmp_path, "phi4")
    [longest] = make_random_prompts(66)
    prompts = [longest[:65], longest[:64], longest]  # The original context length is 64.
    model, reference_model = load_language_model(directory), load_reference_model(directory)
    batched = compute_letter_outputs(model, prompts)
    np.testing.assert_allclose(
        batched, compute_reference_letter_outputs(reference_model, prompts), atol=1e-3
    )
    for prompt, expected in zip(prompts, batched, strict=True):
        np.testing.assert_allclose(compute_letter_outputs(model, [prompt])[0], expected, atol=1e-5)
    actual = compute_likelihoods(model, prompts, [60] * 3)
    np.testing.assert_allclose(
        actual, compute_reference_likelihoods(reference_model, prompts, [60] * 3), atol=1e-3
    )


@pytest.mark.parametrize(
    ("model_type", "text_config", "changes"), MULTIMODAL_CASES.values(), ids=MULTIMODAL_CASES
)
def test_multimodal_checkpoint_loads_text_model(tmp_path, model_type, text_config, changes):
    hf_config = {"model_type": model_type, "text_config": BASE_CONFIG | text_config, **changes}
    reference_model = make_random_reference_model(make_config(hf_config))
    for is_original_format in False, True:  # The tensors' prefixes can differ.
        reference_model.save_pretrained(tmp_path, save_original_format=is_original_format)
        assert any(re.search("vis(ion|ual)", x) for x in load_file(tmp_path / "model.safetensors"))
        assert_plain_logits_match_transformers(tmp_path)
    assert parse_config(hf_config) == load_language_model(tmp_path).config


@pytest.mark.parametrize(
    ("case", "tensor_name"),
    [
        ("gemma4 with shared keys", "model.layers.3.self_attn.k_proj.weight"),
        ("qwen3_5", "mtp.fc.weight"),
    ],
)
def test_unused_tensors_of_published_checkpoints_are_skipped(tmp_path, case, tensor_name):
    path = write_case_model(tmp_path, case) / "model.safetensors"
    expected = jax.tree.leaves(load_model(tmp_path))
    save_file(load_file(path) | {tensor_name: np.ones((2, 2), np.float32)}, path)
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(load_model(tmp_path)), expected)


def test_sparse_gemma_config_uses_transformers_defaults():
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    hf_config = {"model_type": "gemma3", "text_config": text}
    assert parse_config(hf_config) == parse_config(
        json.loads(make_config(hf_config).to_json_string())
    )


def test_gemma_log_likelihoods_apply_caps_and_windows(tmp_path):
    directory = write_case_model(tmp_path, "gemma2")
    sequences = make_random_prompts(50, 60, 1, prefix=range(30))
    actual = compute_likelihoods(load_language_model(directory), sequences, [30] * 3)
    expected = compute_reference_likelihoods(load_reference_model(directory), sequences, [30] * 3)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("max_upcast_bytes", [0, 10**6], ids=["per batch", "at load time"])
def test_16_bit_weights_are_upcast_exactly(tmp_path, monkeypatch, max_upcast_bytes):
    monkeypatch.setattr(devices, "MAX_UPCAST_BYTES", max_upcast_bytes)
    path = tiny.write_model(tmp_path) / "model.safetensors"
    save_file({name: x.astype("bfloat16") for name, x in load_file(path).items()}, path)
    assert_matches_transformers(tmp_path)
    _, decoder = load_language_model(tmp_path)._loaded
    assert decoder.output.weight.dtype == ("float32" if max_upcast_bytes else "bfloat16")


def test_documented_example_adds_a_family(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", page.partition("## Adding a family")[2], re.S)
    config = make_config({"model_type": "gemma", **BASE_CONFIG, "head_dim": 16})
    make_random_reference_model(config).save_pretrained(tmp_path)
    monkeypatch.setattr("ucq_jax.model.families.FAMILIES", dict(FAMILIES))
    with pytest.raises(InputError, match="model_type 'gemma' is not implemented"):
        load_language_model(tmp_path)
    exec(example, {})
    assert_matches_transformers(tmp_path)
