"""Ministral 3, whose queries grow with position, and the text decoder of Mistral Small 3."""

import copy

from ucq_jax.model.config import ConfigDict, DecoderConfig, Family, LayerConfig, require_supported
from ucq_jax.model.families import llama, mistral
from ucq_jax.model.families.common import read_rope, read_shape, wrap_text_config
from ucq_jax.model.rope import get_rope_parameters

_DEFAULTS: ConfigDict = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1_000_000.0,
        "factor": 16.0,
        "original_max_position_embeddings": 16_384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}


def _read_config(hf_config: ConfigDict) -> DecoderConfig:
    hf_config = _DEFAULTS | hf_config
    parameters = get_rope_parameters(hf_config)
    rope = read_rope(hf_config)._replace(
        query_scale_beta=parameters["llama_4_scaling_beta"],
        query_scale_period=parameters["original_max_position_embeddings"],
    )
    layers = [LayerConfig(hf_config.get("sliding_window"), rope)] * hf_config["num_hidden_layers"]
    return copy.replace(read_shape(hf_config, llama.TENSORS, layers), biases=frozenset())


def _read_multimodal_config(hf_config: ConfigDict) -> DecoderConfig:
    readers = {"mistral": mistral.FAMILY.read, "ministral3": _read_config}
    model_type = hf_config["text_config"].get("model_type", "mistral")
    require_supported("text_config.model_type", model_type, *readers)
    config = readers[model_type](hf_config["text_config"])
    is_tied = hf_config.get("tie_word_embeddings", True)
    return wrap_text_config(config, is_tied, "vision_tower", "multi_modal_projector")


FAMILY = Family(("Ministral3ForCausalLM",), _read_config)
MULTIMODAL = Family(("Mistral3ForConditionalGeneration",), _read_multimodal_config)
