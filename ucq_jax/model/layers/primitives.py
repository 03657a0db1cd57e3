"""Projections, norms and activations."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from ucq_jax.model.attention import multiply_arrays

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}
# A large matrix is transposed in two passes over stripes, each of which uses whole cache lines.
_MIN_STRIPED_SIZE, _STRIPE_ROWS = 256, 16


class Linear(nnx.Module):
    """Computes x W' + b, and upcasts W to the dtype of x at each call."""

    def __init__(
        self, weight: nnx.Param, lora_a: jax.Array | None = None, bias: nnx.Param | None = None
    ) -> None:
        self.weight, self.bias = weight, bias
        self.lora_a = None if lora_a is None else nnx.Param(lora_a)

    def __call__(self, x: jax.Array) -> jax.Array:
        return transpose_matrix(self.project_columns(transpose_matrix(x)))

    def project_columns(self, columns: jax.Array) -> jax.Array:
        """Returns [output size, T] for [input size, T] `columns`."""
        bias = None if self.bias is None else self.bias[...]
        return project_columns(self.weight[...], bias, self.append_lora_features(columns))

    def append_lora_features(self, columns: jax.Array) -> jax.Array:
        """Stacks `columns` on A `columns`, so that [W | B] adds the update in the accumulator."""
        if self.lora_a is None:
            return columns
        return jnp.vstack([columns, project_columns(self.lora_a[...], None, columns)])


class RMSNorm(nnx.Module):
    """Root-mean-square normalization in float32, over groups of `len(weight)` features."""

    def __init__(self, weight: jax.Array, offset: float, epsilon: float) -> None:
        self.weight = nnx.Param(weight)
        self.offset, self.epsilon = offset, epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.weight[...].astype(jnp.float32) + self.offset
        groups = normalize_rms(x.reshape(-1, len(scale)), self.epsilon)
        return (groups * scale).astype(x.dtype).reshape(x.shape)


class Identity(nnx.Module):
    """Replaces a norm that a family does not have."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return x


def normalize_rms(x: jax.Array, epsilon: float) -> jax.Array:
    """Returns `x` in float32, divided by the root mean square of its last axis."""
    x = x.astype(jnp.float32)
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon)


def project_columns(weight: jax.Array, bias: jax.Array | None, columns: jax.Array) -> jax.Array:
    """Returns `weight @ columns + bias` in the dtype of `columns`."""
    # Accumulation is in float32 regardless. An output in the input dtype halves a GPU's writes.
    y = multiply_arrays("oi,it->ot", weight.astype(columns.dtype), columns, columns.dtype)
    return y if bias is None else y + bias.astype(columns.dtype)[:, None]


def transpose_matrix(x: jax.Array) -> jax.Array:
    """Returns `x.T`, which on a CPU is materialized and not folded into an adjacent matmul.

    XLA's fastest CPU matmul has the weight on the left and the tokens in contiguous columns.
    """
    return lax.platform_dependent(x, cpu=_copy_transposed, default=jnp.transpose)


def _copy_transposed(x: jax.Array) -> jax.Array:
    # Flattening before a barrier prevents XLA from choosing a column-major layout instead.
    barrier, (num_rows, num_columns) = lax.optimization_barrier, x.shape
    if min(x.shape) < _MIN_STRIPED_SIZE or num_rows % _STRIPE_ROWS:
        return barrier(barrier(x).T.ravel()).reshape(num_columns, num_rows)
    stripes = barrier(x).reshape(-1, _STRIPE_ROWS, num_columns).swapaxes(1, 2)
    stripes = barrier(stripes.ravel()).reshape(stripes.shape)
    return barrier(stripes.swapaxes(0, 1).ravel()).reshape(num_columns, num_rows)
