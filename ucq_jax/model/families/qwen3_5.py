"""The text decoder of Qwen3.5: three gated DeltaNet layers for each gated attention layer."""

import copy

from ucq_jax.model.config import (
    ConfigDict,
    DecoderConfig,
    DeltaNetConfig,
    Family,
    LayerConfig,
    require_supported,
)
from ucq_jax.model.families import qwen3
from ucq_jax.model.families.common import (
    FULL,
    make_layer_tensor_names,
    read_layer_types,
    read_partial_rope,
    read_shape,
    wrap_text_config,
)

_LINEAR = "linear_attention"
_DELTA_TENSORS = frozendict(
    qwen3.TENSORS,
    **make_layer_tensor_names(
        delta_input=tuple(f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a")),
        delta_kernel="linear_attn.conv1d.weight",
        delta_log_decay_scale="linear_attn.A_log",
        delta_decay_bias="linear_attn.dt_bias",
        delta_output_norm="linear_attn.norm.weight",
        attention_output="linear_attn.out_proj",
    ),
)
_DEFAULTS: ConfigDict = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


def _read_config(hf_config: ConfigDict) -> DecoderConfig:
    hf_config = _DEFAULTS | hf_config
    require_supported("hidden_act", hf_config.get("hidden_act", "silu"), "silu")
    delta_net = DeltaNetConfig(
        num_heads=hf_config["linear_num_value_heads"],
        num_key_heads=hf_config["linear_num_key_heads"],
        key_dim=hf_config["linear_key_head_dim"],
        value_dim=hf_config["linear_value_head_dim"],
        kernel_size=hf_config["linear_conv_kernel_dim"],
    )
    overrides = frozendict(delta_net=delta_net, tensors=_DELTA_TENSORS, biases=frozenset())
    layers = {
        FULL: LayerConfig(None, read_partial_rope(hf_config)),
        _LINEAR: LayerConfig(None, None, overrides),
    }
    period = hf_config["full_attention_interval"]
    is_linear = [(i + 1) % period != 0 for i in range(hf_config["num_hidden_layers"])]
    layer_types = read_layer_types(hf_config, is_linear, _LINEAR)
    require_supported("The last entry of layer_types", layer_types[-1], FULL)
    return copy.replace(
        read_shape(hf_config, qwen3.TENSORS, [layers[name] for name in layer_types]),
        norm_offset=1.0,
        attention_gate=True,
        # The multi-token prediction head is only for speculative decoding.
        prefix_renames={"mtp.": None, "model.language_model.": "model.", "model.visual.": None},
    )


def _read_multimodal_config(hf_config: ConfigDict) -> DecoderConfig:
    config = _read_config(hf_config["text_config"])
    is_tied = hf_config.get("tie_word_embeddings", config.tie_word_embeddings)
    return wrap_text_config(config, is_tied, "visual")


FAMILY = Family(("Qwen3_5ForCausalLM",), _read_config)
MULTIMODAL = Family(("Qwen3_5ForConditionalGeneration",), _read_multimodal_config)
