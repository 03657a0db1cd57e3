"""Masked attention kernels with static shapes, and the arithmetic that all kernels share.

Shapes: B batch, T queries, S keys, H query heads, G key-value heads, R = H / G, E head dimension.
"""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

# "cudnn" and "xla" are the implementations of `jax.nn.dot_product_attention`.
type DenseKernel = Literal["cudnn", "xla", "reference"]

MASKED_SCORE = -1e30  # Finite, so that a query with no visible key gives no NaN.


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    """The shape and score function of one attention layer.

    Attributes:
        scale: Multiplies the dot product of a query and a key.
        soft_cap: The bound of the scaled product, as in `apply_soft_cap`.
        window: The number of most recent tokens that a query attends to, itself included.
        has_sinks: Whether each head has a learned score that adds to its softmax's denominator.
    """

    num_heads: int
    num_key_value_heads: int
    head_dim: int
    scale: float
    soft_cap: float | None
    window: int | None
    has_sinks: bool = False

    @property
    def is_standard(self) -> bool:
        """Whether `jax.nn.dot_product_attention` can express the score function."""
        return not (self.soft_cap or self.has_sinks)


def compute_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    config: AttentionConfig,
    kernel: DenseKernel = "reference",
    key_lengths: jax.Array | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Returns the [B, T, H, E] attention outputs.

    Args:
        queries: [B, T, H, E].
        keys: [B, S, G, E], as is `values`.
        mask: [B, T, S] bool, true where a query attends to a key. It includes `config.window`.
        key_lengths: [B] indices from which `mask` is false, so that cuDNN can skip those keys.
        sinks: [H] float32 scores, if `config.has_sinks`.
    """
    if kernel == "reference":
        return _compute_reference_attention(queries, keys, values, mask, config, sinks)
    if not config.is_standard:
        raise ValueError(f"kernel={kernel!r} cannot apply the soft cap or sinks of {config}.")
    with jax.default_matmul_precision(_get_precision(queries)):
        return jax.nn.dot_product_attention(
            queries,
            keys,
            values,
            mask=mask[:, None],
            scale=config.scale,
            key_value_seq_lengths=key_lengths,
            implementation=kernel,
        )


def multiply_arrays(
    subscripts: str, left: jax.Array, right: jax.Array, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """Returns the einsum of `left` and `right` as `dtype`, multiplying in the operands' dtype."""
    precision = _get_precision(left)
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=dtype)


def apply_soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    """Returns cap * tanh(x / cap), or `x` if `cap` is None."""
    return cap * jnp.tanh(x / cap) if cap else x


def _get_precision(operand: jax.Array) -> str | None:
    """Returns the matmul precision that prevents a GPU from rounding float32 to TF32."""
    return "highest" if operand.dtype == jnp.float32 else None


def _compute_reference_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    config: AttentionConfig,
    sinks: jax.Array | None,
) -> jax.Array:
    grouped_queries = queries.reshape(*queries.shape[:2], keys.shape[2], -1, config.head_dim)
    scores = multiply_arrays("btgre,bsge->bgrts", grouped_queries, keys) * config.scale
    scores = jnp.where(mask[:, None, None], apply_soft_cap(scores, config.soft_cap), MASKED_SCORE)
    weights = jax.nn.softmax(scores)
    if sinks is not None:
        log_ratio = jax.nn.logsumexp(scores, -1, keepdims=True) - sinks.reshape(
            keys.shape[2], -1, 1, 1
        )
        weights *= jax.nn.sigmoid(log_ratio)
    weights = weights.astype(values.dtype)
    outputs = multiply_arrays("bgrts,bsge->btgre", weights, values, queries.dtype)
    return outputs.reshape(queries.shape)
