"""gpt-oss: attention sinks, alternating sliding windows, and experts with biases."""

import copy

from ucq_jax.model.config import ConfigDict, DecoderConfig, Family
from ucq_jax.model.families import llama
from ucq_jax.model.families.common import (
    make_layer_tensor_names,
    read_experts,
    read_shape,
    read_windowed_layers,
)

TENSORS = {
    **llama.TENSORS,
    **make_layer_tensor_names(
        sinks="self_attn.sinks",
        norm_before_experts="post_attention_layernorm",
        router="mlp.router",
        expert_gate_up="mlp.experts.gate_up_proj",
        expert_gate_up_bias="mlp.experts.gate_up_proj_bias",
        expert_down="mlp.experts.down_proj",
        expert_down_bias="mlp.experts.down_proj_bias",
    ),
}
_DEFAULTS: ConfigDict = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "rope_theta": 150_000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


def _read_config(hf_config: ConfigDict) -> DecoderConfig:
    hf_config = _DEFAULTS | hf_config
    sliding = [i % 2 == 0 for i in range(hf_config["num_hidden_layers"])]
    config = read_shape(hf_config, TENSORS, read_windowed_layers(hf_config, sliding))
    swiglu = hf_config["swiglu_alpha"], hf_config["swiglu_limit"]
    return copy.replace(
        config,
        biases=config.biases | {"router"},
        transposed_tensors=frozenset({"expert_gate_up", "expert_down"}),
        intermediate_size=0,
        experts=read_experts(hf_config, 128, 4)._replace(clipped_swiglu=swiglu),
    )


FAMILY = Family(("GptOssForCausalLM",), _read_config)
