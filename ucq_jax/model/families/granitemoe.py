"""Granite's mixtures of experts, whose experts are stored stacked."""

import copy

from ucq_jax.model.config import ConfigDict, DecoderConfig, Family
from ucq_jax.model.families import granite, llama
from ucq_jax.model.families.common import make_layer_tensor_names, read_experts

TENSORS = {
    **llama.TENSORS,
    **make_layer_tensor_names(
        norm_before_experts="post_attention_layernorm",
        router="block_sparse_moe.router.layer",
        expert_gate_up="block_sparse_moe.input_linear.weight",
        expert_down="block_sparse_moe.output_linear.weight",
    ),
}


def _read_config(hf_config: ConfigDict) -> DecoderConfig:
    experts = read_experts(hf_config, num_experts=8, num_active=2)
    config = granite.FAMILY.read(hf_config)
    return copy.replace(config, tensors=TENSORS, intermediate_size=0, experts=experts)


FAMILY = Family(("GraniteMoeForCausalLM",), _read_config)
