"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

import copy

from ucq_jax.model.config import ConfigDict, DecoderConfig, Family
from ucq_jax.model.families import llama, mistral
from ucq_jax.model.families.common import make_layer_tensor_names, read_experts

_EXPERT = "block_sparse_moe.experts.{expert}."
TENSORS = {
    **llama.TENSORS,
    **make_layer_tensor_names(
        norm_before_experts="post_attention_layernorm",
        router="block_sparse_moe.gate",
        expert_gate_up=(_EXPERT + "w1.weight", _EXPERT + "w3.weight"),
        expert_down=_EXPERT + "w2.weight",
    ),
}
_DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 1_000_000.0, "sliding_window": None}


def _read_config(hf_config: ConfigDict) -> DecoderConfig:
    experts = read_experts(hf_config, num_experts=8, num_active=2)
    config = mistral.FAMILY.read(_DEFAULTS | hf_config | {"layer_types": None})
    return copy.replace(config, tensors=TENSORS, intermediate_size=0, experts=experts)


FAMILY = Family(("MixtralForCausalLM",), _read_config)
