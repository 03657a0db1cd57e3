"""Describes a decoder's cache, and estimates its working memory and FLOPs from its config."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ucq_jax.model.config import DecoderConfig
from ucq_jax.model.runtime.packing import BatchConfig, get_block_capacity
lazy from ucq_jax.model.layers import experts  # Imports Flax.


class DeltaCache(NamedTuple):
    """A recurrent layer's values for the token in each of S slots. See `layers.delta_net`.

    Attributes:
        channels: [S, C] inputs of the convolution.
        keys: [S, H, K].
        updates: [S, H, E].
        log_decays: [S, H] float32.
    """

    channels: Any
    keys: Any
    updates: Any
    log_decays: Any


def get_cache_specs(config: DecoderConfig, dtype: str, num_slots: int) -> dict[int, Any]:
    """Returns the shapes of a `DeltaCache` or an [S, 2, G, E] KV cache, by layer index."""

    def make_spec(*shape: int, dtype: str = dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((num_slots, *shape), jnp.dtype(dtype))

    specs: dict[int, Any] = {}
    for index, layer in enumerate(_specialize_layers(config)):
        if delta := layer.delta_net:
            specs[index] = DeltaCache(
                channels=make_spec(delta.num_channels),
                keys=make_spec(delta.num_heads, delta.key_dim),
                updates=make_spec(delta.num_heads, delta.value_dim),
                log_decays=make_spec(delta.num_heads, dtype="float32"),
            )
        elif layer.num_key_value_projections:
            specs[index] = make_spec(2, layer.num_key_value_heads, layer.head_dim)
    return specs


def count_cache_bytes(config: DecoderConfig, dtype: str, num_slots: int) -> int:
    """Returns the size of all layers' caches."""
    specs = jax.tree.leaves(get_cache_specs(config, dtype, num_slots))
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)


def estimate_working_bytes(model_config: DecoderConfig, dtype: str, config: BatchConfig) -> int:
    """Returns an upper estimate of a device's memory use, excluding the weights.

    It counts everything except the cache as float32, and assumes the reference kernel.
    """
    tiles, length = config.tiles, config.batch_lengths[-1]
    vocabulary_tile = min(tiles.vocabulary, model_config.vocab_size)
    head_size = vocabulary_tile * (2 * min(tiles.predictions, length) + model_config.width)
    # Attention, the MLP and the head are separate calls, which reuse each other's temporaries.
    float32_size = max(
        _count_layer_parameters(layer)
        + max(_estimate_attention_size(layer, config), _estimate_mlp_size(layer, config), head_size)
        for layer in _specialize_layers(model_config)
    )
    float32_size += 2 * length * len(model_config.layers) * model_config.layer_input_size
    cache_bytes = count_cache_bytes(model_config, dtype, config.num_slots)
    return config.num_workers * (cache_bytes + 4 * float32_size)


def count_flops_per_token(config: DecoderConfig) -> int:
    """Returns the FLOPs of one token's matmuls with the layers' weights."""
    return 2 * sum(map(_count_layer_parameters, _specialize_layers(config)))


def _specialize_layers(config: DecoderConfig) -> list[DecoderConfig]:
    return list(map(config.specialize_for_layer, range(len(config.layers))))


def _count_layer_parameters(layer: DecoderConfig) -> int:
    """Returns the number of matrix elements that one token uses."""
    attention_size = sum(layer.get_qkv_sizes()) + layer.num_attention_heads * layer.head_dim
    if delta := layer.delta_net:
        attention_size = delta.num_channels + 2 * delta.num_heads * delta.value_dim
    expert_size = layer.experts.num_active * layer.experts.intermediate_size if layer.experts else 0
    return layer.width * (3 * (layer.intermediate_size + expert_size) + attention_size)


def _estimate_attention_size(layer: DecoderConfig, config: BatchConfig) -> int:
    tiles, length = config.tiles, config.batch_lengths[-1]
    num_blocks = get_block_capacity(length, tiles)
    if delta := layer.delta_net:
        head_size = delta.key_dim + delta.value_dim + 4 * tiles.queries
        num_rows = num_blocks * tiles.queries + config.max_tree_size
        return length * 4 * delta.num_channels + num_rows * delta.num_heads * head_size
    num_keys = tiles.keys
    if tiles.static_shapes:
        all_keys = num_blocks * config.max_tree_size
        num_keys = min(all_keys, max(tiles.gathered_keys, config.max_tree_size))
    key_value_size = 2 * layer.num_key_value_heads * layer.head_dim
    score_size = 2 * tiles.queries * layer.num_attention_heads
    query_size = max(layer.width, layer.get_qkv_sizes()[0])
    return num_keys * (key_value_size + score_size) + 6 * length * query_size


def _estimate_mlp_size(layer: DecoderConfig, config: BatchConfig) -> int:
    length, width, mixture = config.batch_lengths[-1], layer.width, layer.experts
    size = length * (3 * layer.intermediate_size + 12 * width)
    if mixture is None:
        return size
    if config.tiles.static_shapes:
        num_blocks, block_size, group_size = experts.plan_static_blocks(length, width, mixture)
        size += num_blocks * block_size * width
        size += group_size * experts.count_block_elements(block_size, width, mixture)
    # A device gathers all experts of a sharded layer, in 16 bits.
    return size + mixture.num_experts * 3 * width * mixture.intermediate_size // 2
