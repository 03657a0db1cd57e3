"""Computes RoPE frequencies for each context-extension scheme."""

import math

import numpy as np

from ucq_jax.model.config import ConfigDict, Rope, require_supported


def get_rope_parameters(hf_config: ConfigDict) -> ConfigDict:
    """Returns the RoPE parameters, which transformers 4 and 5 store under different keys."""
    parameters = {
        "rope_theta": hf_config.get("rope_theta", 10_000.0),
        "partial_rotary_factor": hf_config.get("partial_rotary_factor"),
        "max_position_embeddings": hf_config["max_position_embeddings"],
        "original_max_position_embeddings": hf_config["max_position_embeddings"],
    }
    parameters |= hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
    if original_length := hf_config.get("original_max_position_embeddings"):
        parameters["original_max_position_embeddings"] = original_length
    parameters.setdefault("rope_type", parameters.get("type", "default"))
    return parameters


def make_rope(parameters: ConfigDict, rotary_dim: int) -> Rope:
    """Returns the RoPE that `parameters` describe, for `rotary_dim` features of each head."""
    require_supported("RoPE type", parameters["rope_type"], *_ROPE_BUILDERS)
    exponents = np.arange(0, rotary_dim, 2) / rotary_dim
    return _ROPE_BUILDERS[parameters["rope_type"]](
        parameters["rope_theta"] ** -exponents, parameters
    )


def _make_default_rope(frequencies: np.ndarray, _: ConfigDict) -> Rope:
    return _make_static_rope(frequencies)


def _make_linear_rope(frequencies: np.ndarray, parameters: ConfigDict) -> Rope:
    return _make_static_rope(frequencies / parameters["factor"])


def _make_proportional_rope(frequencies: np.ndarray, parameters: ConfigDict) -> Rope:
    """Keeps the highest frequencies, and leaves the other pairs unrotated."""
    num_rotated = int((parameters["partial_rotary_factor"] or 1) * len(frequencies))
    is_rotated = np.arange(len(frequencies)) < num_rotated
    return _make_static_rope(is_rotated * frequencies / parameters.get("factor", 1))


def _make_llama3_rope(frequencies: np.ndarray, parameters: ConfigDict) -> Rope:
    """Scales down the frequencies with few rotations in the original context length."""
    num_rotations = parameters["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    factor_range = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return _make_static_rope(
        frequencies * np.interp(num_rotations, factor_range, [1 / parameters["factor"], 1])
    )


def _make_yarn_rope(frequencies: np.ndarray, parameters: ConfigDict) -> Rope:
    """Implements YaRN (Peng et al. 2023), whose ramp is linear in the feature pair's index."""
    factor, num_pairs = _get_scaling_factor(parameters), len(frequencies)

    def get_pair_index(num_rotations: float) -> float:
        wavelengths = parameters["original_max_position_embeddings"] / (2 * math.pi * num_rotations)
        return num_pairs * math.log(wavelengths, parameters["rope_theta"])

    def compute_mscale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low = get_pair_index(parameters.get("beta_fast") or 32)
    high = get_pair_index(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * num_pairs - 1)
    ramp = np.clip((np.arange(num_pairs) - low) / (high - low or 0.001), 0, 1)

    amplitude = compute_mscale(1)
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        amplitude = compute_mscale(parameters["mscale"]) / compute_mscale(
            parameters["mscale_all_dim"]
        )
    amplitude = parameters.get("attention_factor") or amplitude
    return _make_static_rope(frequencies * (1 - ramp + ramp / factor), amplitude)


def _make_longrope(frequencies: np.ndarray, parameters: ConfigDict) -> Rope:
    """Implements LongRoPE (Ding et al. 2024), with separate factors for short and long prompts."""
    original_length = parameters["original_max_position_embeddings"]
    amplitude = math.sqrt(1 + math.log(max(_get_scaling_factor(parameters), 1), original_length))
    return Rope(
        frequencies=tuple((frequencies / parameters["short_factor"]).tolist()),
        long_frequencies=tuple((frequencies / parameters["long_factor"]).tolist()),
        amplitude=parameters.get("attention_factor") or amplitude,
    )


def _get_scaling_factor(parameters: ConfigDict) -> float:
    length_ratio = (
        parameters["max_position_embeddings"] / parameters["original_max_position_embeddings"]
    )
    return parameters.get("factor") or length_ratio


def _make_static_rope(frequencies: np.ndarray, amplitude: float = 1.0) -> Rope:
    values = tuple(frequencies.tolist())
    return Rope(frequencies=values, long_frequencies=values, amplitude=amplitude)


_ROPE_BUILDERS = {
    "default": _make_default_rope,
    "linear": _make_linear_rope,
    "proportional": _make_proportional_rope,
    "llama3": _make_llama3_rope,
    "yarn": _make_yarn_rope,
    "longrope": _make_longrope,
}
