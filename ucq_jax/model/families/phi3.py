"""Phi-3 and Phi-4: Llama with fused projections and partial RoPE."""

import copy

from ucq_jax.model.config import ConfigDict, DecoderConfig, Family, LayerConfig
from ucq_jax.model.families import llama
from ucq_jax.model.families.common import make_layer_tensor_names, read_partial_rope, read_shape
from ucq_jax.model.rope import get_rope_parameters

TENSORS = {
    **llama.TENSORS,
    **make_layer_tensor_names(qkv="self_attn.qkv_proj", gate_up="mlp.gate_up_proj"),
}


def _read_config(hf_config: ConfigDict) -> DecoderConfig:
    hf_config = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096} | hf_config
    parameters = get_rope_parameters(hf_config)
    if parameters["rope_type"] in ("su", "yarn"):  # Early checkpoints' names for longrope.
        parameters["rope_type"] = "longrope"
    hf_config |= {"rope_scaling": parameters}
    layer = LayerConfig(hf_config.get("sliding_window"), read_partial_rope(hf_config))
    layers = [layer] * hf_config["num_hidden_layers"]
    return copy.replace(read_shape(hf_config, TENSORS, layers), biases=frozenset())


FAMILY = Family(("Phi3ForCausalLM",), _read_config)
