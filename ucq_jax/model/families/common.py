"""Parses the keys of config.json that all families share."""

import copy
from collections.abc import Iterable, Sequence

from ucq_jax.model.config import (
    ConfigDict,
    DecoderConfig,
    ExpertConfig,
    LayerConfig,
    Rope,
    TensorNames,
    require_supported,
)
from ucq_jax.model.layers.primitives import ACTIVATIONS
from ucq_jax.model.rope import get_rope_parameters, make_rope

FULL, SLIDING = "full_attention", "sliding_attention"


def make_layer_tensor_names(**modules: str | tuple[str, ...]) -> TensorNames:
    """Returns `TensorNames` entries for tensor names that are relative to a layer."""
    name_groups = {
        module: (names,) if isinstance(names, str) else names for module, names in modules.items()
    }
    return {
        module: tuple("model.layers.{}." + name for name in names)
        for module, names in name_groups.items()
    }


def read_shape(
    hf_config: ConfigDict, tensors: TensorNames, layers: Sequence[LayerConfig] = ()
) -> DecoderConfig:
    """Returns a `DecoderConfig` with Llama's semantics. `layers` defaults to full attention."""
    activation = hf_config.get("hidden_act", "silu")
    require_supported("hidden_act", activation, *ACTIVATIONS)
    require_supported(
        "use_bidirectional_attention", bool(hf_config.get("use_bidirectional_attention")), False
    )
    rope = get_rope_parameters(hf_config)
    max_positions = original_max_positions = hf_config["max_position_embeddings"]
    if rope["rope_type"] == "longrope":
        original_max_positions = rope["original_max_position_embeddings"]
    return DecoderConfig(
        vocab_size=hf_config["vocab_size"],
        width=hf_config["hidden_size"],
        intermediate_size=hf_config["intermediate_size"],
        num_attention_heads=hf_config["num_attention_heads"],
        num_key_value_heads=hf_config.get("num_key_value_heads")
        or hf_config["num_attention_heads"],
        head_dim=get_head_dim(hf_config),
        max_position_embeddings=max_positions,
        original_max_position_embeddings=original_max_positions,
        layers=tuple(
            layers or [LayerConfig(None, read_rope(hf_config))] * hf_config["num_hidden_layers"]
        ),
        tensors=tensors,
        rms_norm_eps=hf_config.get("rms_norm_eps", 1e-6),
        tie_word_embeddings=hf_config.get("tie_word_embeddings", False),
        activation=activation,
        attention_scale=get_head_dim(hf_config) ** -0.5,
        biases=_read_biases(hf_config),
    )


def get_head_dim(hf_config: ConfigDict) -> int:
    """Returns the number of features in an attention head."""
    return hf_config.get("head_dim") or hf_config["hidden_size"] // hf_config["num_attention_heads"]


def read_rope(hf_config: ConfigDict) -> Rope:
    """Returns a RoPE that rotates all features of each head."""
    parameters = get_rope_parameters(hf_config)
    require_supported("rope_interleaved", hf_config.get("rope_interleaved", False), False)
    if parameters["rope_type"] != "proportional":  # It applies the factor to the frequencies.
        require_supported("partial_rotary_factor", parameters["partial_rotary_factor"] or 1, 1)
    return make_rope(parameters, get_head_dim(hf_config))


def read_partial_rope(hf_config: ConfigDict) -> Rope:
    """Returns a RoPE that rotates the first `partial_rotary_factor` of each head's features."""
    parameters = get_rope_parameters(hf_config)
    fraction = parameters["partial_rotary_factor"] or 1
    return make_rope(parameters, int(get_head_dim(hf_config) * fraction))


def read_experts(hf_config: ConfigDict, num_experts: int, num_active: int) -> ExpertConfig:
    """Returns experts of `intermediate_size`. The arguments are the family's defaults."""
    key = "num_local_experts" if "num_local_experts" in hf_config else "num_experts"
    return ExpertConfig(
        num_experts=hf_config.get(key, num_experts),
        num_active=hf_config.get("num_experts_per_tok", num_active),
        intermediate_size=hf_config["intermediate_size"],
    )


def wrap_text_config(config: DecoderConfig, is_tied: bool, *encoders: str) -> DecoderConfig:
    """Returns `config` as the text model of a multimodal checkpoint, without its `encoders`."""
    # Transformers 4.52 added the "model." prefix. Checkpoints use either form.
    renames = {f"{prefix}{name}.": None for prefix in ("", "model.") for name in encoders}
    text_renames = {"language_model.": "", "model.language_model.": "model."}
    return copy.replace(
        config,
        tie_word_embeddings=is_tied,
        prefix_renames={**config.prefix_renames, **renames, **text_renames},
    )


def read_layer_types(hf_config: ConfigDict, is_other: Iterable[bool], other_type: str) -> list[str]:
    """Returns `FULL` or `other_type` for each layer. `layer_types` overrides `is_other`."""
    layer_types = hf_config.get("layer_types") or [other_type if x else FULL for x in is_other]
    require_supported("The number of layer_types", len(layer_types), hf_config["num_hidden_layers"])
    for layer_type in layer_types:
        require_supported("layer type", layer_type, FULL, other_type)
    return layer_types


def read_windows(hf_config: ConfigDict, sliding: Iterable[bool]) -> list[int | None]:
    """Returns each layer's sliding window. `layer_types`, if present, overrides `sliding`."""
    return [
        hf_config.get("sliding_window", 4096) if layer_type == SLIDING else None
        for layer_type in read_layer_types(hf_config, sliding, SLIDING)
    ]


def read_windowed_layers(hf_config: ConfigDict, sliding: Iterable[bool]) -> list[LayerConfig]:
    """Returns layers that share one RoPE and have the windows of `read_windows`."""
    rope = read_rope(hf_config)
    return [LayerConfig(window, rope) for window in read_windows(hf_config, sliding)]


def read_dual_rope_layers(
    hf_config: ConfigDict, period: int, sliding_theta: float
) -> list[LayerConfig]:
    """Returns layers in which each `period` ends with full attention. Each type has its RoPE."""
    rope_by_layer_type = hf_config.get("rope_parameters") or {}
    require_supported(
        "The keys of rope_parameters", sorted(rope_by_layer_type), [], [FULL, SLIDING]
    )
    scaled = (rope_by_layer_type.get(FULL) or {}) | (hf_config.get("rope_scaling") or {})
    unscaled = {"rope_theta": sliding_theta} | (rope_by_layer_type.get(SLIDING) or {})
    ropes = {}
    for layer_type, parameters in (FULL, scaled), (SLIDING, unscaled):
        layer_hf_config = hf_config | {"rope_scaling": None, "rope_parameters": parameters}
        require_supported(
            "RoPE type",
            get_rope_parameters(layer_hf_config)["rope_type"],
            "default",
            "linear",
            "yarn",
        )
        ropes[layer_type] = read_rope(layer_hf_config)
    sliding = [(i + 1) % period != 0 for i in range(hf_config["num_hidden_layers"])]
    windows = read_windows(hf_config, sliding)
    return [LayerConfig(window, ropes[SLIDING if window else FULL]) for window in windows]


def _read_biases(hf_config: ConfigDict) -> frozenset[str]:
    attention = ["qkv", "attention_output"] if hf_config.get("attention_bias") else []
    mlp = ["gate_up", "down"] if hf_config.get("mlp_bias") else []
    return frozenset(attention + mlp)
