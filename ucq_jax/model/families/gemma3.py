"""Gemma 3: Gemma 2 with QK norms instead of score capping, and 5 of 6 layers sliding-window."""

import copy

from ucq_jax.model.config import ConfigDict, DecoderConfig, Family
from ucq_jax.model.families import gemma2
from ucq_jax.model.families.common import (
    make_layer_tensor_names,
    read_dual_rope_layers,
    wrap_text_config,
)

TENSORS = {
    **gemma2.TENSORS,
    **make_layer_tensor_names(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm"),
}
# The multimodal checkpoints' configs omit keys that have their default values.
_DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "max_position_embeddings": 131_072,
    "rope_theta": 1_000_000.0,
    "rope_local_base_freq": 10_000.0,
    "sliding_window_pattern": 6,
}


def _read_config(hf_config: ConfigDict) -> DecoderConfig:
    hf_config = _DEFAULTS | hf_config
    layers = read_dual_rope_layers(
        hf_config,
        period=hf_config["sliding_window_pattern"],
        sliding_theta=hf_config["rope_local_base_freq"],
    )
    config = gemma2.read_gemma_config(hf_config, TENSORS, layers)
    return copy.replace(config, final_logit_softcapping=hf_config.get("final_logit_softcapping"))


def _read_multimodal_config(hf_config: ConfigDict) -> DecoderConfig:
    # Gemma3ForConditionalGeneration applies no cap.
    config = copy.replace(_read_config(hf_config["text_config"]), final_logit_softcapping=None)
    is_tied = hf_config.get("tie_word_embeddings", True)
    return wrap_text_config(config, is_tied, "vision_tower", "multi_modal_projector")


FAMILY = Family(("Gemma3ForCausalLM",), _read_config)
MULTIMODAL = Family(("Gemma3ForConditionalGeneration",), _read_multimodal_config)
