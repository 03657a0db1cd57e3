"""Unsupported or corrupt models raise an error that names the cause, and never yield logits."""

import shutil

import httpx2
import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests import tiny
from tests.model.helpers import update_json
from ucq_jax import InputError, Question

GEMMA4 = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}


@pytest.fixture
def model_directory(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "copy")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba' is not .* --endpoint with --logprobs"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "RoPE type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "missing the key 'factor'"),
        ({"model_type": "mistral", "layer_types": ["mamba"] * 2}, "layer type 'mamba'"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method 'awq'"),
        ({"quantization_config": {"quant_method": "fp8", "expert_dtype": "fp4"}}, "expert_dtype"),
        ({"model_type": "qwen3_5_text"}, "last entry of layer_types 'linear_attention'"),
        ({"model_type": "qwen3_5_text", "hidden_act": "gelu_pytorch_tanh"}, "hidden_act"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4'"),
        ({"model_type": "gemma4_text"}, "vocab_size_per_layer_input 262144"),
        (GEMMA4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA4 | {"per_layer_config": {"0": {"sliding_window": 4}}}, "'sliding_window'"),
        (GEMMA4 | {"num_kv_shared_layers": 1}, "leaves no full_attention layer"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"intermediate_size": 64}, r"gate_proj.weight is float32 \(48, 32\)"),
        ({"num_hidden_layers": 1}, "model.layers.1.* is not part of the architecture"),
        ({"num_hidden_layers": 3}, "model.layers.2.* is missing"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_unsupported_config_is_rejected(model_directory, change, message):
    update_json(model_directory / "config.json", **change)
    with pytest.raises(InputError, match=message):
        tiny.collect_tiny_evidence(model_directory, tiny.make_questions(1))


def test_truncated_weights_are_rejected(model_directory):
    path = model_directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"model\.safetensors is corrupt"):
        tiny.collect_tiny_evidence(model_directory, tiny.make_questions(1))


def test_nan_weights_are_rejected(model_directory):
    tensors = load_file(model_directory / "model.safetensors")
    tensors["model.norm.weight"][0] = np.nan
    save_file(tensors, model_directory / "model.safetensors")
    with pytest.raises(InputError, match="NaN"):
        tiny.collect_tiny_evidence(model_directory, tiny.make_questions(1))


def test_overlong_prompt_is_rejected_before_loading_weights(model_directory):
    (model_directory / "model.safetensors").unlink()
    with pytest.raises(
        InputError, match=r"question long .*tokens, but .* context length of .* is 2,048"
    ):
        tiny.collect_tiny_evidence(
            model_directory, [*tiny.make_questions(2), Question("x" * 2000, ("a", "b"), id="long")]
        )


def test_gated_model_error_explains_login(monkeypatch):
    def raise_gated_error(*args, **kwargs):
        response = httpx2.Response(401, request=httpx2.Request("GET", "http://127.0.0.1/"))
        raise huggingface_hub.errors.GatedRepoError("gated", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_gated_error)
    with pytest.raises(InputError, match=r"gated\. Accept its license .* HF_TOKEN"):
        tiny.make_local_model("meta-llama/Llama-3.2-1B")
