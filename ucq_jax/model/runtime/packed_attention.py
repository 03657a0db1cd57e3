"""Causal attention over a packed batch, in which a block of queries reads only its own tree's keys.

The dense kernels gather each block's keys, and have static shapes and trip counts, as an
accelerator needs. The tiled kernel is for CPUs: it loops over only the key tiles that a block
attends to, with an online softmax. There a masked key adds exactly zero, so a token's sums have the
same order however its tree was packed, and whether or not its prefix was cached.

Shapes: T tokens, S slots, H query heads, G key-value heads, R = H / G, E head dimension, X blocks,
B queries of a block, C keys of a tile.
"""

import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ucq_jax.model.attention import (
    MASKED_SCORE,
    AttentionConfig,
    DenseKernel,
    apply_soft_cap,
    compute_attention,
    multiply_arrays,
)
from ucq_jax.model.runtime.packing import PackedTokens, QueryBlocks, TileConfig

type AttentionKernel = DenseKernel | Literal["tiled"]


class Block(NamedTuple):
    """One row of each per-block array of `QueryBlocks`, or several rows along a leading axis."""

    rows: jax.Array
    tree_indices: jax.Array
    key_length: jax.Array
    slots: jax.Array


class _OnlineSoftmax(NamedTuple):
    """The maximum score so far, and sums of exp(score - max_score)."""

    max_score: jax.Array
    weight_sum: jax.Array
    weighted_values: jax.Array


def compute_packed_attention(
    queries: jax.Array,
    cache: jax.Array,
    tokens: PackedTokens,
    blocks: QueryBlocks,
    config: AttentionConfig,
    tiles: TileConfig,
    kernel: AttentionKernel,
    sinks: jax.Array | None,
) -> jax.Array:
    """Returns [len(blocks.output_indices), H E] for [T, H, E] queries and an [S, 2, G, E] cache."""
    num_blocks, block_size = blocks.rows.shape
    all_blocks = Block(*map(jnp.asarray, blocks[:4]))
    if kernel == "tiled":

        def add_block(index: jax.Array, outputs: jax.Array) -> jax.Array:
            block = Block(*(x[index] for x in all_blocks))
            return outputs.at[index].set(
                _compute_tiled(queries, cache, tokens, block, config, tiles, sinks)
            )

        outputs = jnp.zeros((num_blocks, block_size, queries[0].size), queries.dtype)
        outputs = lax.fori_loop(0, jnp.count_nonzero(blocks.key_lengths), add_block, outputs)
    else:
        max_group_size = max(1, tiles.gathered_keys // blocks.slot_mapping.shape[1])
        group_size = (
            num_blocks if num_blocks <= max_group_size else math.gcd(num_blocks, max_group_size)
        )
        groups = Block(*(x.reshape(-1, group_size, *x.shape[1:]) for x in all_blocks))
        outputs = lax.map(
            lambda group: _compute_dense(queries, cache, tokens, group, config, kernel, sinks),
            groups,
        )
    return gather_rows(outputs.reshape(num_blocks * block_size, -1), blocks.output_indices)


def _compute_dense(
    queries: jax.Array,
    cache: jax.Array,
    tokens: PackedTokens,
    group: Block,
    config: AttentionConfig,
    kernel: DenseKernel,
    sinks: jax.Array | None,
) -> jax.Array:
    """Returns [X, B, H, E] for a group of blocks, each of which is one sequence of a batch."""
    cache_rows = cache.reshape(-1, *cache.shape[2:])
    mask = jax.vmap(compute_mask, (None, None, 0, 0, None, 0))(
        tokens, config.window, group.rows, group.tree_indices, 0, group.slots
    )
    return compute_attention(
        gather_rows(queries, group.rows),
        gather_rows(cache_rows, 2 * group.slots),
        gather_rows(cache_rows, 2 * group.slots + 1),
        mask,
        config,
        kernel,
        key_lengths=jnp.maximum(group.key_length, 1),
        sinks=sinks,
    )


def _compute_tiled(
    queries: jax.Array,
    cache: jax.Array,
    tokens: PackedTokens,
    block: Block,
    config: AttentionConfig,
    tiles: TileConfig,
    sinks: jax.Array | None,
) -> jax.Array:
    """Returns [B, H E] for one block."""
    num_groups, head_dim = config.num_key_value_heads, config.head_dim
    num_repeats, block_size = config.num_heads // num_groups, len(block.rows)
    tile_size = tiles.keys * (2 if block_size > tiles.queries else 1)
    cache_rows = cache.reshape(-1, head_dim)
    block_queries = gather_rows(queries, block.rows).swapaxes(0, 1)
    block_queries = block_queries.reshape(num_groups, -1, head_dim)  # [G, R B, E]
    repeated_indices = jnp.tile(block.rows, num_repeats), jnp.tile(block.tree_indices, num_repeats)

    def add_tile(tile_index: jax.Array, softmax: _OnlineSoftmax) -> _OnlineSoftmax:
        offset = tile_index * tile_size
        slots = lax.dynamic_slice_in_dim(block.slots, offset, tile_size)
        # Gathering one head's row at a time yields [G, C, E] without a transpose.
        key_rows = 2 * num_groups * slots + jnp.arange(num_groups)[:, None]
        keys = gather_rows(cache_rows, key_rows)
        values = gather_rows(cache_rows, key_rows + num_groups)
        mask = compute_mask(tokens, config.window, *repeated_indices, offset, slots)
        scores = multiply_arrays("gqe,gce->gqc", block_queries, keys) * config.scale
        scores = jnp.where(mask, apply_soft_cap(scores, config.soft_cap), MASKED_SCORE)
        return _update_softmax(softmax, scores, values)

    first_key = jnp.int32(0)
    if config.window:
        min_position = gather_rows(tokens.positions, block.rows).min()
        first_key = jnp.maximum(min_position - config.window + 1, 0)
    zeros = jnp.zeros((*block_queries.shape[:2], 1), jnp.float32)
    softmax = _OnlineSoftmax(
        zeros + MASKED_SCORE, zeros, jnp.zeros(block_queries.shape, jnp.float32)
    )
    if sinks is not None:  # A sink is a key whose value is zero.
        max_score = sinks.repeat(block_size).reshape(zeros.shape)
        softmax = softmax._replace(max_score=max_score, weight_sum=zeros + 1)
    softmax = lax.fori_loop(
        first_key // tile_size, -(-block.key_length // tile_size), add_tile, softmax
    )
    outputs = (softmax.weighted_values / softmax.weight_sum).astype(queries.dtype)
    return outputs.reshape(-1, block_size, head_dim).swapaxes(0, 1).reshape(block_size, -1)


def compute_mask(
    tokens: PackedTokens,
    window: int | None,
    rows: jax.Array,
    tree_indices: jax.Array,
    key_offset: jax.Array | int,
    slots: jax.Array,
) -> jax.Array:
    """Returns the [queries, keys] mask for `slots`, which hold a tree's keys from `key_offset`."""
    query_index, key_index = tree_indices[:, None], key_offset + jnp.arange(len(slots))
    subtree_ends = gather_rows(tokens.slot_subtree_ends, slots)
    mask = (key_index <= query_index) & (query_index < subtree_ends)
    if window:
        query_positions = gather_rows(tokens.positions, rows)[:, None]
        mask &= query_positions - gather_rows(tokens.slot_positions, slots) < window
    return mask


def _update_softmax(
    softmax: _OnlineSoftmax, scores: jax.Array, values: jax.Array
) -> _OnlineSoftmax:
    """Adds a tile's [G, R B, C] scores and [G, C, E] values."""
    max_score = jnp.maximum(softmax.max_score, scores.max(-1, keepdims=True))
    weights, decay = jnp.exp(scores - max_score), jnp.exp(softmax.max_score - max_score)
    weighted_values = multiply_arrays("gqc,gce->gqe", weights.astype(values.dtype), values)
    return _OnlineSoftmax(
        max_score=max_score,
        weight_sum=softmax.weight_sum * decay + weights.sum(-1, keepdims=True),
        weighted_values=softmax.weighted_values * decay + weighted_values,
    )


def gather_rows(array: ArrayLike, rows: ArrayLike) -> jax.Array:
    """Returns `array[rows]`, without a bounds check."""
    return jnp.asarray(array).at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def write_slots(cache: jax.Array, slots: ArrayLike, rows: jax.Array) -> jax.Array:
    """Returns `cache` with `rows` in the distinct `slots`."""
    return cache.at[slots].set(rows, unique_indices=True, mode="promise_in_bounds")
