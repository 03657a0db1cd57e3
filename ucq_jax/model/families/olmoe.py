"""OLMoE: Llama with QK norms across all heads, and a mixture of experts in place of each MLP."""

import copy

from ucq_jax.model.config import ConfigDict, DecoderConfig, Family
from ucq_jax.model.families import qwen3_moe
from ucq_jax.model.families.common import read_experts, read_shape


def _read_config(hf_config: ConfigDict) -> DecoderConfig:
    experts = read_experts(hf_config, num_experts=64, num_active=8)
    return copy.replace(
        read_shape({"rms_norm_eps": 1e-5} | hf_config, qwen3_moe.TENSORS),
        per_head_qk_norm=False,
        clip_qkv=hf_config.get("clip_qkv"),
        intermediate_size=0,
        experts=experts._replace(renormalize=hf_config.get("norm_topk_prob", False)),
    )


FAMILY = Family(("OlmoeForCausalLM",), _read_config)
