"""The text decoder of Qwen3-VL, which is Qwen3. For text, RoPE's three axes share one position."""

from ucq_jax.model.config import ConfigDict, DecoderConfig, Family
from ucq_jax.model.families import qwen3
from ucq_jax.model.families.common import read_shape, wrap_text_config

_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 32, "rope_theta": 500_000.0}


def _read_config(hf_config: ConfigDict) -> DecoderConfig:
    config = read_shape(_DEFAULTS | hf_config["text_config"], qwen3.TENSORS)
    is_tied = hf_config.get("tie_word_embeddings", config.tie_word_embeddings)
    return wrap_text_config(config, is_tied, "visual")


MULTIMODAL = Family(("Qwen3VLForConditionalGeneration",), _read_config)
