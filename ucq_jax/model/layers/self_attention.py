"""Self-attention with rotary position embedding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from ucq_jax.model.attention import AttentionConfig, compute_attention
from ucq_jax.model.config import Rope
from ucq_jax.model.layers.builder import LayerBuilder
from ucq_jax.model.layers.primitives import normalize_rms


class RopeTable(NamedTuple):
    """The [T, 1, pairs] cosines and sines of each token, and the [T, 1, 1] factor of its query."""

    cos: jax.Array
    sin: jax.Array
    query_scale: jax.Array | None


class Projections(NamedTuple):
    """The inputs of attention.

    Attributes:
        queries: [T, H, E].
        key_values: [T, 2, G, E], or None if the layer reuses another's.
        gate: The [T, H E] factors of the outputs, or None.
    """

    queries: jax.Array
    key_values: jax.Array | None
    gate: jax.Array | None


class SelfAttention(nnx.Module):
    """The first half of a layer, up to but excluding the output projection."""

    def __init__(self, builder: LayerBuilder, window: int | None) -> None:
        config, head_dim = builder.config, builder.config.head_dim
        self.config = nnx.static(
            AttentionConfig(
                num_heads=config.num_attention_heads,
                num_key_value_heads=config.num_key_value_heads,
                head_dim=head_dim,
                scale=config.attention_scale,
                soft_cap=config.attn_logit_softcapping,
                window=window,
                has_sinks=builder.has_module("sinks"),
            )
        )
        self.output_size = query_size = config.num_attention_heads * head_dim
        key_size, per_head = config.num_key_value_heads * head_dim, config.per_head_qk_norm
        self.norm = builder.build_norm("norm_before_attention", config.width)
        self.qkv = builder.build_linear("qkv", config.width, *config.get_qkv_sizes())
        self.query_norm = builder.build_norm("query_norm", head_dim if per_head else query_size)
        self.key_norm = builder.build_norm("key_norm", head_dim if per_head else key_size)
        self.sinks = builder.build_optional_parameter("sinks", config.num_attention_heads)
        self.has_gate, self.clip_bound = config.attention_gate, config.clip_qkv
        self.value_norm_epsilon = config.rms_norm_eps if config.value_norm else None

    def __call__(
        self, x: jax.Array, rope_table: RopeTable | None, key_values: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the [B T, H E] outputs for [B, T, D] sequences, and their keys and values.

        Args:
            key_values: Those of an earlier layer, if this layer has none.
        """
        batch_size, length, width = x.shape
        projections = self.project(x.reshape(-1, width), rope_table)
        key_values = projections.key_values if key_values is None else key_values
        assert key_values is not None
        queries, keys, values = (
            heads.reshape(batch_size, length, -1, self.config.head_dim)
            for heads in (projections.queries, key_values[:, 0], key_values[:, 1])
        )
        distances = jnp.arange(length)[:, None] - jnp.arange(length)
        mask = (distances >= 0) & (distances < (self.config.window or length))
        outputs = compute_attention(
            queries, keys, values, mask[None], self.config, sinks=self.get_sinks()
        ).reshape(-1, self.output_size)
        return outputs if projections.gate is None else outputs * projections.gate, key_values

    def project(self, x: jax.Array, rope_table: RopeTable | None) -> Projections:
        """Returns the inputs of attention for [T, D] hidden states."""
        num_query_heads = self.config.num_heads * (2 if self.has_gate else 1)
        heads = self.qkv(self.norm(x)).reshape(len(x), -1, self.config.head_dim)
        queries, heads, gate = heads[:, :num_query_heads], heads[:, num_query_heads:], None
        if self.has_gate:
            queries, gate = queries[:, ::2], jax.nn.sigmoid(queries[:, 1::2]).reshape(len(x), -1)
        queries = _apply_rope(self._clip(self.query_norm(queries)), rope_table)
        if rope_table is not None and rope_table.query_scale is not None:
            queries *= rope_table.query_scale.astype(x.dtype)
        if not heads.size:
            return Projections(queries, None, gate)
        # Without a value projection, both slices are the keys.
        num_groups = self.config.num_key_value_heads
        keys, values = heads[:, :num_groups], heads[:, -num_groups:]
        keys = _apply_rope(self._clip(self.key_norm(keys)), rope_table)
        if self.value_norm_epsilon is not None:
            values = normalize_rms(values, self.value_norm_epsilon).astype(x.dtype)
        return Projections(queries, jnp.stack([keys, self._clip(values)], axis=1), gate)

    def get_sinks(self) -> jax.Array | None:
        """Returns the [H] scores that each head adds to its softmax's denominator, or None."""
        return None if self.sinks is None else self.sinks[...].astype(jnp.float32)

    def _clip(self, x: jax.Array) -> jax.Array:
        return x if self.clip_bound is None else jnp.clip(x, -self.clip_bound, self.clip_bound)


def compute_rope_table(
    rope: Rope | None, positions: jax.Array, is_long: jax.Array
) -> RopeTable | None:
    """Returns the table for [T] `positions`. [T] `is_long` selects `long_frequencies`."""
    if rope is None:
        return None
    short, long = jnp.array([rope.frequencies, rope.long_frequencies], jnp.float32)
    positions, query_scale = positions[:, None, None], None
    angles = positions * jnp.where(is_long[:, None, None], long, short)
    if rope.query_scale_beta:
        query_scale = 1 + rope.query_scale_beta * jnp.log1p(positions // rope.query_scale_period)
    return RopeTable(
        rope.amplitude * jnp.cos(angles), rope.amplitude * jnp.sin(angles), query_scale
    )


def _apply_rope(x: jax.Array, rope_table: RopeTable | None) -> jax.Array:
    """Rotates feature i of each head together with feature i + num_pairs."""
    if rope_table is None:
        return x
    (cos, sin, _), num_pairs = rope_table, rope_table.cos.shape[-1]
    a, b, unrotated = jnp.split(x, [num_pairs, 2 * num_pairs], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, unrotated], -1).astype(x.dtype)
