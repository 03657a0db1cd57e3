"""The model families. Each module describes how one family's config differs from Llama's."""

import copy
import json
from pathlib import Path

from ucq_jax.errors import InputError
from ucq_jax.model.config import ConfigDict, DecoderConfig, Quantization, require_supported
from ucq_jax.model.families import (
    gemma2,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    granitemoe,
    llama,
    mistral,
    mistral3,
    mixtral,
    olmo2,
    olmo3,
    olmoe,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_vl,
    smollm3,
)

# Keyed by the `model_type` in config.json.
FAMILIES = {
    "gemma2": gemma2.FAMILY,
    "gemma3": gemma3.MULTIMODAL,
    "gemma3_text": gemma3.FAMILY,
    "gemma4": gemma4.MULTIMODAL,
    "gemma4_text": gemma4.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "granite": granite.FAMILY,
    "granitemoe": granitemoe.FAMILY,
    "llama": llama.FAMILY,
    "ministral": mistral.FAMILY,
    "ministral3": mistral3.FAMILY,
    "mistral": mistral.FAMILY,
    "mistral3": mistral3.MULTIMODAL,
    "mixtral": mixtral.FAMILY,
    "olmo2": olmo2.FAMILY,
    "olmo3": olmo3.FAMILY,
    "olmoe": olmoe.FAMILY,
    "phi3": phi3.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_5": qwen3_5.MULTIMODAL,
    "qwen3_5_text": qwen3_5.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_vl": qwen3_vl.MULTIMODAL,
    "smollm3": smollm3.FAMILY,
}


def read_config(directory: Path) -> DecoderConfig:
    """Reads the config.json in `directory`."""
    path = directory / "config.json"
    try:
        return parse_config(json.loads(path.read_bytes()))
    except KeyError as error:
        raise InputError(
            f"{path} is missing the key {error}. Use the config.json of a causal language model."
        ) from error
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: {error}") from error


def parse_config(hf_config: ConfigDict) -> DecoderConfig:
    """Parses the config of any family. Raises `InputError` naming any unsupported setting."""
    require_supported("model_type", hf_config["model_type"], *FAMILIES)
    family = FAMILIES[hf_config["model_type"]]
    for architecture in hf_config.get("architectures") or ():
        require_supported("architecture", architecture, *family.architectures)
    quantization = _read_quantization(hf_config.get("quantization_config"))
    return copy.replace(family.read(hf_config), quantization=quantization)


def _read_quantization(options: ConfigDict | None) -> Quantization | None:
    if not options:
        return None
    method = options.get("quant_method")
    require_supported("quantization_config.quant_method", method, "fp8", "mxfp4")
    require_supported("quantization_config.expert_dtype", options.get("expert_dtype", "fp8"), "fp8")
    block_shape = options.get("weight_block_size", (128, 128))
    return Quantization(options["quant_method"], block_shape and tuple(block_shape))
