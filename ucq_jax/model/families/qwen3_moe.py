"""Qwen3's mixtures of experts, in which some layers can have a dense MLP instead."""

from ucq_jax.model.config import ConfigDict, DecoderConfig, Family, LayerConfig
from ucq_jax.model.families import qwen3
from ucq_jax.model.families.common import (
    make_layer_tensor_names,
    read_experts,
    read_rope,
    read_shape,
)

_EXPERT = "mlp.experts.{expert}."
TENSORS = {
    **qwen3.TENSORS,
    **make_layer_tensor_names(
        norm_before_experts="post_attention_layernorm",
        router="mlp.gate",
        expert_gate_up=(_EXPERT + "gate_proj.weight", _EXPERT + "up_proj.weight"),
        expert_down=_EXPERT + "down_proj.weight",
    ),
}
_DEFAULTS: ConfigDict = {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "sliding_window": 4096,
}


def _read_config(hf_config: ConfigDict) -> DecoderConfig:
    hf_config = _DEFAULTS | hf_config
    experts = read_experts(hf_config, num_experts=128, num_active=8)._replace(
        intermediate_size=hf_config["moe_intermediate_size"],
        renormalize=hf_config["norm_topk_prob"],
    )
    window = hf_config["sliding_window"] if hf_config.get("use_sliding_window") else None
    dense = LayerConfig(window, read_rope(hf_config))
    sparse = dense._replace(overrides=frozendict(intermediate_size=0, experts=experts))
    dense_indices, step = hf_config.get("mlp_only_layers") or (), hf_config["decoder_sparse_step"]
    layers = [
        dense if i in dense_indices or (i + 1) % step or not experts.num_experts else sparse
        for i in range(hf_config["num_hidden_layers"])
    ]
    return read_shape(hf_config, TENSORS, layers)


FAMILY = Family(("Qwen3MoeForCausalLM",), _read_config)
