"""Gated DeltaNet over a packed batch, with each shared prefix once.

A prompt can leave another at any token, so one recurrent state for each prompt could not be shared.
But the state after a token is the sum of k u' over its ancestors, each decayed by the tokens in
between. The cache therefore holds each token's key k, update u and log decay, in the slots that
attention uses. A block of queries reads earlier tokens as attention does, and finds its own updates
with one triangular solve. Blocks run in order, since each needs the updates of those before it.

Shapes: H heads, K key dimension, E value dimension, B queries of a block, P keys of a tree.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ucq_jax.model.attention import multiply_arrays
from ucq_jax.model.layers.delta_net import GatedDeltaNet
from ucq_jax.model.runtime.memory import DeltaCache
from ucq_jax.model.runtime.packed_attention import Block, compute_mask, gather_rows, write_slots
from ucq_jax.model.runtime.packing import PackedTokens, QueryBlocks, TileConfig


class _Inputs(NamedTuple):
    """[T, H, K] queries and keys, [T, H, E] values, and [T, H] rates."""

    queries: jax.Array
    keys: jax.Array
    values: jax.Array
    rates: jax.Array


def run_packed_delta_net(
    module: GatedDeltaNet,
    cache: DeltaCache,
    x: jax.Array,
    tokens: PackedTokens,
    blocks: QueryBlocks,
    tiles: TileConfig,
) -> tuple[DeltaCache, jax.Array]:
    """Returns the cache with the batch's tokens, and [T, H E] outputs for [T, D] hidden states."""
    channels, gate, rates, log_decays = module.project(x)
    cached_channels = write_slots(cache.channels, tokens.slots, channels)
    history, slots = [channels], jnp.asarray(tokens.slots)
    for distance in range(1, module.config.kernel_size):
        slots = jnp.asarray(tokens.slot_parents)[slots]
        history.append(jnp.where(tokens.positions[:, None] >= distance, cached_channels[slots], 0))
    inputs = _Inputs(*module.convolve_channels(history), rates)
    cache = cache._replace(
        channels=cached_channels,
        keys=write_slots(cache.keys, tokens.slots, inputs.keys),
        log_decays=write_slots(cache.log_decays, tokens.slots, log_decays),
    )
    all_blocks = Block(*map(jnp.asarray, blocks[:4]))

    def add_block(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (updates, outputs), block = carry, Block(*(x[index] for x in all_blocks))
        # Padding repeats a block's last row, and an unused block has no keys.
        is_used = (jnp.diff(block.rows, prepend=-1) > 0) & (block.key_length > 0)
        block_updates, block_outputs = _run_block(
            inputs, cache._replace(updates=updates), tokens, block, tiles
        )
        slots = jnp.where(is_used, gather_rows(tokens.slots, block.rows), len(updates))
        rows = jnp.where(is_used, block.rows, len(outputs))
        return (
            updates.at[slots].set(block_updates.astype(x.dtype), mode="drop"),
            outputs.at[rows].set(block_outputs.astype(x.dtype), mode="drop"),
        )

    num_blocks = len(blocks.rows) if tiles.static_shapes else jnp.count_nonzero(blocks.key_lengths)
    carry = cache.updates, jnp.zeros_like(inputs.values)
    updates, outputs = lax.fori_loop(0, num_blocks, add_block, carry)
    return cache._replace(updates=updates), module.gate_outputs(outputs, gate)


def _run_block(
    inputs: _Inputs, cache: DeltaCache, tokens: PackedTokens, block: Block, tiles: TileConfig
) -> tuple[jax.Array, jax.Array]:
    """Returns the [B, H, E] updates and outputs of one block."""
    queries, keys, values, rates = (gather_rows(x, block.rows).swapaxes(0, 1) for x in inputs)
    mask = compute_mask(tokens, None, block.rows, block.tree_indices, 0, block.slots)  # [B, P]
    first_index, dtype = block.tree_indices[0], keys.dtype

    # Log decays are summed from the block's first token, since sums from the root lose precision.
    # In depth-first order, a query's ancestors before the block are also that token's ancestors.
    log_decays = gather_rows(cache.log_decays, block.slots).T  # [H, P]
    query_sums = multiply_arrays("hp,bp->hb", log_decays, mask.astype(jnp.float32) - mask[0])
    path_decays = jnp.where(mask[0], log_decays, 0)
    key_sums = path_decays - lax.cumsum(path_decays, axis=1, reverse=True)

    probes = jnp.concatenate([keys, queries], axis=1).swapaxes(1, 2)  # [H, K, 2 B]

    def score_keys(keys_read: jax.Array, sums: jax.Array, is_visible: jax.Array) -> jax.Array:
        """Returns the [H, 2, B, keys] decayed products with the block's keys and its queries."""
        decays = jnp.exp(jnp.where(is_visible, query_sums[:, :, None] - sums[:, None], -jnp.inf))
        products = multiply_arrays("hck,hkb->hcb", keys_read, probes).swapaxes(1, 2)
        return products.reshape(len(keys), 2, *decays.shape[1:]) * decays[:, None]

    def gather_heads(array: jax.Array, slots: jax.Array) -> jax.Array:
        """Returns [H, keys, features] from a cache array, without a transpose."""
        head_rows = len(keys) * slots + jnp.arange(len(keys))[:, None]
        return gather_rows(array.reshape(-1, array.shape[2]), head_rows)

    tile_size = len(block.slots) if tiles.static_shapes else tiles.keys
    earlier_mask = mask & (jnp.arange(len(block.slots)) < first_index)

    def add_tile(tile_index: jax.Array | int, reads: jax.Array) -> jax.Array:
        slots, sums, is_visible = (
            lax.dynamic_slice_in_dim(x, tile_index * tile_size, tile_size, axis=-1)
            for x in (block.slots, key_sums, earlier_mask)
        )
        scores = score_keys(gather_heads(cache.keys, slots), sums, is_visible)
        updates = gather_heads(cache.updates, slots)
        return reads + multiply_arrays("hxbc,hce->hxbe", scores.astype(dtype), updates)

    reads = jnp.zeros((len(values), 2, *values.shape[1:]), jnp.float32)
    if tiles.static_shapes:
        reads = add_tile(0, reads)
    else:
        reads = lax.fori_loop(0, -(-first_index // tile_size), add_tile, reads)

    is_ancestor = jnp.tril(mask[:, block.tree_indices])
    scores, rates = score_keys(keys, query_sums, is_ancestor), rates[:, :, None]
    updates = jax.scipy.linalg.solve_triangular(
        rates * scores[:, 0], rates * (values - reads[:, 0]), lower=True, unit_diagonal=True
    )
    outputs = reads[:, 1] + multiply_arrays("hbc,hce->hbe", scores[:, 1], updates)
    return updates.swapaxes(0, 1), outputs.swapaxes(0, 1)
