"""The text decoder of Gemma 4.

Its full-attention layers have larger heads, and its last layers can reuse earlier keys and values.
Each layer can also have its own embedding of each token, and experts beside its MLP.
"""

import copy

from ucq_jax.model.config import (
    ConfigDict,
    DecoderConfig,
    ExpertConfig,
    Family,
    LayerConfig,
    require_supported,
)
from ucq_jax.model.families import gemma3
from ucq_jax.model.families.common import (
    FULL,
    SLIDING,
    make_layer_tensor_names,
    read_layer_types,
    read_rope,
    read_shape,
    wrap_text_config,
)

TENSORS = {
    **gemma3.TENSORS,
    "layer_inputs_table": ("model.embed_tokens_per_layer.weight",),
    "layer_inputs_projection": ("model.per_layer_model_projection",),
    "layer_inputs_norm": ("model.per_layer_projection_norm",),
    **make_layer_tensor_names(
        layer_scale="layer_scalar",
        layer_input_gate="per_layer_input_gate",
        layer_input_projection="per_layer_projection",
        layer_input_norm="post_per_layer_input_norm",
    ),
}
_EXPERT_TENSORS = make_layer_tensor_names(
    norm_after_dense_mlp="post_feedforward_layernorm_1",
    norm_before_experts="pre_feedforward_layernorm_2",
    norm_after_experts="post_feedforward_layernorm_2",
    router_norm="router.scale",
    router="router.proj",
    expert_scales="router.per_expert_scale",
    expert_gate_up="experts.gate_up_proj",
    expert_down="experts.down_proj",
)
_DEFAULTS: ConfigDict = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}


def _read_config(hf_config: ConfigDict) -> DecoderConfig:
    hf_config = _DEFAULTS | hf_config
    hf_config["hidden_act"] = hf_config["hidden_activation"]
    if hf_config.get("use_bidirectional_attention") == "vision":  # Text stays causal.
        hf_config["use_bidirectional_attention"] = None
    if layer_input_size := hf_config["hidden_size_per_layer_input"] or 0:
        name = "vocab_size_per_layer_input"
        require_supported(name, hf_config[name], hf_config["vocab_size"])
    tensors, experts = TENSORS, None
    if hf_config.get("enable_moe_block"):
        tensors = {**TENSORS, **_EXPERT_TENSORS}
        sizes = (hf_config[x] for x in ("num_experts", "top_k_experts", "moe_intermediate_size"))
        experts = ExpertConfig(*sizes)
    is_sliding = [(i + 1) % 6 != 0 for i in range(hf_config["num_hidden_layers"])]
    layer_types = [*read_layer_types(hf_config, is_sliding, SLIDING)[:-1], FULL]
    layers = [_read_layer(hf_config, tensors, layer_types, i) for i in range(len(layer_types))]
    # Checkpoints can have the unused projections of layers that reuse keys and values.
    unused_prefixes = [
        f"{prefix}layers.{index}.self_attn.{name}_"
        for index, layer in enumerate(layers)
        if layer.key_value_source is not None
        for prefix in ("model.", "model.language_model.")
        for name in "kv"
    ]
    return copy.replace(
        read_shape(hf_config, tensors, layers),
        embedding_scale=hf_config["hidden_size"] ** 0.5,
        attention_scale=1.0,
        value_norm=True,
        layer_input_size=layer_input_size,
        experts=experts,
        final_logit_softcapping=hf_config.get("final_logit_softcapping"),
        prefix_renames=dict.fromkeys(unused_prefixes),
    )


def _read_layer(
    hf_config: ConfigDict, tensors: ConfigDict, layer_types: list[str], index: int
) -> LayerConfig:
    layer_type, overrides = layer_types[index], _read_head_shape(hf_config, layer_types, index)
    rope_parameters = hf_config["rope_parameters"][layer_type]
    require_supported(
        "RoPE type", rope_parameters["rope_type"], "default", "linear", "proportional"
    )
    rope = read_rope(hf_config | overrides | {"rope_parameters": rope_parameters})
    source, tensors = None, dict(tensors)
    num_projections = 1 if layer_type == FULL and hf_config.get("attention_k_eq_v") else 2
    if index >= (num_unshared := len(layer_types) - hf_config["num_kv_shared_layers"]):
        sources = [i for i in range(num_unshared) if layer_types[i] == layer_type]
        if not sources:
            raise ValueError(
                f"num_kv_shared_layers leaves no {layer_type} layer with its own keys."
            )
        source, num_projections = sources[-1], 0
        del tensors["key_norm"]
        if hf_config.get("use_double_wide_mlp"):
            overrides["intermediate_size"] = 2 * hf_config["intermediate_size"]
    tensors["qkv"] = tensors["qkv"][: 1 + num_projections]
    overrides |= {"num_key_value_projections": num_projections, "tensors": frozendict(tensors)}
    window = hf_config["sliding_window"] if layer_type == SLIDING else None
    return LayerConfig(window, rope, frozendict(overrides), source)


def _read_head_shape(hf_config: ConfigDict, layer_types: list[str], index: int) -> ConfigDict:
    """Returns a layer's head size and count, from `per_layer_config` or from the older keys."""
    shape = {name: hf_config[name] for name in ("head_dim", "num_key_value_heads")}
    if "per_layer_config" in hf_config:
        layers = {int(key): value for key, value in (hf_config["per_layer_config"] or {}).items()}
        for name in layers.get(index, {}):
            require_supported("The per_layer_config key", name, *shape)
        return shape | layers.get(index, {})
    if layer_types[index] == FULL:
        shape["head_dim"] = hf_config["global_head_dim"]
        if hf_config.get("attention_k_eq_v") and hf_config.get("num_global_key_value_heads"):
            shape["num_key_value_heads"] = hf_config["num_global_key_value_heads"]
    return shape


def _read_multimodal_config(hf_config: ConfigDict) -> DecoderConfig:
    encoders = "vision_tower", "embed_vision", "audio_tower", "embed_audio"
    is_tied = hf_config.get("tie_word_embeddings", True)
    return wrap_text_config(_read_config(hf_config["text_config"]), is_tied, *encoders)


FAMILY = Family(("Gemma4ForCausalLM",), _read_config)
MULTIMODAL = Family(("Gemma4ForConditionalGeneration",), _read_multimodal_config)
