"""The compiled functions of a decoder, each of which runs on every device of the mesh.

Each half of a layer is a separate call. Layers of one structure share a compilation, so compile
time is independent of the number of layers, and only one layer's weights are upcast or gathered at
a time. A `scan` over stacked layers would be one call, but it copies each layer's weights.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

from ucq_jax.model.config import Rope
from ucq_jax.model.decoder import Decoder
from ucq_jax.model.layers.delta_net import GatedDeltaNet
from ucq_jax.model.layers.feed_forward import FeedForward
from ucq_jax.model.layers.self_attention import RopeTable, SelfAttention, compute_rope_table
from ucq_jax.model.layers.vocabulary import Embedding, LMHead
from ucq_jax.model.runtime.devices import SHARD_AXIS
from ucq_jax.model.runtime.kernel_selection import select_kernel
from ucq_jax.model.runtime.memory import DeltaCache
from ucq_jax.model.runtime.packed_attention import (
    AttentionKernel,
    compute_packed_attention,
    write_slots,
)
from ucq_jax.model.runtime.packed_delta_net import run_packed_delta_net
from ucq_jax.model.runtime.packing import PackedTokens, QueryBlocks, TileConfig

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # YNNPACK keeps the reductions, but its matmuls are slower than Eigen's for few tokens.
    "cpu": {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"},
    # Otherwise XLA times many kernels for each matmul, which makes compilation slow and lets the
    # rounding differ between runs.
    "gpu": {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0},
}


class LayerInputs(NamedTuple):
    """The inputs of the layers, with a row for each token.

    Attributes:
        x: The hidden states.
        rope_tables: One for each distinct RoPE; see `CompiledFunctions.rope_indices`.
        embeddings: Each layer's additional embeddings, or None.
    """

    x: jax.Array
    rope_tables: list[RopeTable | None]
    embeddings: list[jax.Array] | list[None]


class CompiledFunctions:
    """A decoder's functions with their weights bound. Other arguments are sharded by rows.

    Attributes:
        rope_indices: For each layer, the index of its table in `LayerInputs.rope_tables`.
        upcast_shapes: For each layer, the shapes of the buffers that `feed_forward` reuses.
    """

    def __init__(self, decoder: Decoder, mesh: Mesh, dtype: str, tiles: TileConfig) -> None:
        def bind_weights(function: Callable[..., Any], module: Any, **options: Hashable) -> Any:
            # Flattening a module takes longer than a dispatch, so it is done once.
            weights, structure = jax.tree.flatten(module)
            return functools.partial(
                _compile_function(function, structure, mesh, **options), weights
            )

        def bind_attention(module: SelfAttention | GatedDeltaNet) -> Any:
            if isinstance(module, GatedDeltaNet):
                return bind_weights(_run_delta_net, module, donate=1, tiles=tiles)
            kernel = select_kernel(module.config, dtype, tiles)
            return bind_weights(_run_attention, module, donate=1, tiles=tiles, kernel=kernel)

        ropes = tuple(dict.fromkeys(layer.rope for layer in decoder.config.layers))
        self.rope_indices = [ropes.index(layer.rope) for layer in decoder.config.layers]
        self.embed_tokens = bind_weights(_embed_tokens, decoder.embedding, dtype=dtype, ropes=ropes)
        self.attention = [bind_attention(layer.attention) for layer in decoder.layers]
        self.select_last_tokens = bind_weights(_select_last_tokens, None)
        modules = [layer.feed_forward for layer in decoder.layers]
        self.feed_forward = [
            bind_weights(_run_feed_forward, module, donate=1, tiles=tiles) for module in modules
        ]
        self.upcast_shapes = [
            tuple(x.shape for x in jax.tree.leaves(module) if _needs_upcast(x, dtype))
            for module in modules
        ]
        head = decoder.get_head()
        self.letter_logits = bind_weights(_compute_letter_logits, head, tiles=tiles)
        self.token_logits = bind_weights(_compute_token_logits, head)
        self.logsumexp = bind_weights(_compute_logsumexp, head, tiles=tiles)


def _embed_tokens(
    embedding: Embedding, tokens: PackedTokens, *, dtype: str, ropes: tuple[Rope | None, ...]
) -> LayerInputs:
    ids, positions, is_long = map(jnp.asarray, (tokens.ids, tokens.positions, tokens.is_long))
    x, embeddings = embedding(ids, dtype)
    return LayerInputs(
        x, [compute_rope_table(rope, positions, is_long) for rope in ropes], embeddings
    )


def _run_attention(
    module: SelfAttention,
    cache: jax.Array,
    x: jax.Array,
    rope_table: RopeTable | None,
    tokens: PackedTokens,
    blocks: QueryBlocks,
    *,
    tiles: TileConfig,
    kernel: AttentionKernel,
) -> tuple[jax.Array, jax.Array]:
    """Returns the [S, 2, G, E] cache with the batch's keys and values, and the blocks' outputs."""
    queries, key_values, gate = module.project(x, rope_table)
    if key_values is not None:
        cache = write_slots(cache, tokens.slots, key_values)
    outputs = compute_packed_attention(
        queries, cache, tokens, blocks, module.config, tiles, kernel, module.get_sinks()
    )
    return cache, outputs if gate is None else outputs * gate[_get_output_rows(blocks)]


def _run_delta_net(
    module: GatedDeltaNet,
    cache: DeltaCache,
    x: jax.Array,
    _rope_table: None,
    tokens: PackedTokens,
    blocks: QueryBlocks,
    *,
    tiles: TileConfig,
) -> tuple[DeltaCache, jax.Array]:
    return run_packed_delta_net(module, cache, x, tokens, blocks, tiles)


def _select_last_tokens(
    _: None, inputs: LayerInputs, tokens: PackedTokens, blocks: QueryBlocks
) -> tuple[LayerInputs, PackedTokens, QueryBlocks]:
    """Returns a batch of only the queries of `blocks`, which have one query each."""
    inputs, positions = jax.tree.map(lambda x: x[blocks.rows[:, 0]], (inputs, tokens.positions))
    rows: Any = jnp.arange(len(positions))[:, None]
    return inputs, tokens._replace(positions=positions), blocks._replace(rows=rows)


def _run_feed_forward(
    module: FeedForward,
    _upcast_buffers: list[jax.Array],
    x: jax.Array,
    attended: jax.Array,
    layer_input: jax.Array | None,
    *,
    tiles: TileConfig,
) -> tuple[list[jax.Array], jax.Array]:
    # Returning the upcast weights places them in the donated buffers. As temporaries they would
    # get new pages at every call, which takes a tenth of the time on a CPU.
    upcast = jax.tree.map(lambda w: w.astype(x.dtype) if _needs_upcast(w, x.dtype) else w, module)
    pairs = zip(jax.tree.leaves(module), jax.tree.leaves(upcast), strict=True)
    buffers = [new for old, new in pairs if _needs_upcast(old, x.dtype)]
    return buffers, upcast(x, attended, layer_input, tiles.static_shapes)


def _compute_letter_logits(
    head: LMHead, x: jax.Array, letter_ids: jax.Array, *, tiles: TileConfig
) -> tuple[jax.Array, jax.Array]:
    logits = head.compute_logits(x, jnp.broadcast_to(letter_ids, (len(x), len(letter_ids))))
    # The sum over the vocabulary has another order, so it could round to less than the letters'.
    lower_bound = jax.nn.logsumexp(logits, axis=1)
    return logits, jnp.maximum(head.compute_logsumexp(x, tiles.vocabulary), lower_bound)


def _compute_token_logits(
    head: LMHead, x: jax.Array, rows: jax.Array, token_ids: jax.Array
) -> jax.Array:
    return head.compute_logits(x[rows], token_ids[:, None])[:, 0]


def _compute_logsumexp(
    head: LMHead, x: jax.Array, rows: jax.Array, *, tiles: TileConfig
) -> jax.Array:
    return head.compute_logsumexp(x[rows], tiles.vocabulary)


def _needs_upcast(weight: jax.Array, dtype: Any) -> bool:
    """Returns whether `weight` is a narrower matrix. Stacked experts are upcast one at a time."""
    return weight.ndim == 2 and weight.dtype != dtype


def _get_output_rows(blocks: QueryBlocks) -> Any:
    return blocks.rows.ravel()[blocks.output_indices]


@functools.cache
def _compile_function(
    function: Callable[..., Any],
    structure: Any,
    mesh: Mesh,
    donate: int | tuple[()] = (),
    **options: Hashable,
) -> Callable[..., Any]:
    """Jits `function` so that each device gets all weights, and its rows of the other arguments.

    Args:
        structure: The pytree definition of the module, which the result takes as a list of leaves.
        donate: The index of the argument whose buffers the result may reuse.
        options: Static keyword arguments of `function`.
    """

    def run_on_shard(weights: list[jax.Array], *arrays: Any) -> Any:
        module: nnx.Module = jax.tree.unflatten(structure, weights)
        return function(module, *arrays, **options)

    def run_on_mesh(weights: list[jax.Array], *arrays: Any) -> Any:
        by_rows = PartitionSpec(SHARD_AXIS)
        in_specs = PartitionSpec(), *[by_rows] * len(arrays)
        return jax.shard_map(
            run_on_shard, mesh=mesh, in_specs=in_specs, out_specs=by_rows, check_vma=False
        )(weights, *arrays)

    run_on_mesh.__name__ = function.__name__  # Profiles and compilation logs show this name.
    return jax.jit(
        run_on_mesh,
        donate_argnums=donate,
        keep_unused=bool(donate),
        compiler_options=_COMPILER_OPTIONS.get(mesh.devices.flat[0].platform),
    )
