"""Selects each layer's attention kernel, and verifies it against the reference kernel."""

import copy
import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np

from ucq_jax.model.attention import AttentionConfig, DenseKernel, compute_attention
from ucq_jax.model.runtime.packed_attention import AttentionKernel
from ucq_jax.model.runtime.packing import TileConfig

_LOG = logging.getLogger(__name__)
# Of the error's root mean square, relative to the output's. Rounding to bfloat16 gives about 0.004,
# and an ignored mask, scale or length gives more than 0.1.
_TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}


def select_kernel(config: AttentionConfig, dtype: str, tiles: TileConfig) -> AttentionKernel:
    """Returns the fastest kernel that supports the layer and matches the reference kernel."""
    if not tiles.static_shapes:
        return "tiled"
    device = jax.local_devices()[0]
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    kernel = choose_dense_kernel(config, dtype, float(device.compute_capability) if is_cuda else 0)
    # The window is part of the mask, so layers that differ only in it share one verification.
    config = copy.replace(config, window=None)
    is_verified = kernel == "reference" or _verify_kernel(kernel, config, dtype, tiles)
    return kernel if is_verified else "reference"


def choose_dense_kernel(
    config: AttentionConfig, dtype: str, compute_capability: float
) -> DenseKernel:
    """Returns the fastest kernel that supports the layer. `compute_capability` is 0 off CUDA."""
    if not config.is_standard:
        return "reference"
    max_head_dim = 256 if compute_capability >= 9 else 128 if compute_capability >= 8 else 0
    supports_head_dim = config.head_dim % 8 == 0 and config.head_dim <= max_head_dim
    return "cudnn" if dtype == "bfloat16" and supports_head_dim else "xla"


@functools.cache
def _verify_kernel(
    kernel: DenseKernel, config: AttentionConfig, dtype: str, tiles: TileConfig
) -> bool:
    """Returns whether `kernel` compiles and matches the reference kernel. Logs why it does not."""
    try:
        error = _measure_relative_error(kernel, config, dtype, tiles)
    except Exception as exception:  # JAX, XLA and cuDNN share no exception type.
        reason = f"failed ({' '.join(str(exception).split())[:200]})"
    else:
        if error <= _TOLERANCES[dtype]:
            return True
        reason = f"has a relative error of {error:.2g}, above {_TOLERANCES[dtype]:g}"
    _LOG.warning(
        f"The {kernel} attention kernel for dtype={dtype} and head_dim={config.head_dim} {reason}. "
        "Using the slower reference kernel."
    )
    return False


def _measure_relative_error(
    kernel: DenseKernel, config: AttentionConfig, dtype: str, tiles: TileConfig
) -> float:
    """Compares the kernels on two random blocks, at both block sizes of a packed batch."""
    rng, num_keys = np.random.default_rng(0), tiles.keys

    def draw_heads(length: int, num_heads: int) -> np.ndarray:
        return rng.standard_normal((2, length, num_heads, config.head_dim), np.float32)

    # The scores have unit variance, so that neither one key nor the mean value dominates.
    queries = draw_heads(tiles.queries, config.num_heads) / (config.scale * config.head_dim**0.5)
    keys, values = (draw_heads(num_keys, config.num_key_value_heads) for _ in range(2))
    key_lengths = np.int32([num_keys, num_keys // 3])
    mask = rng.random((2, tiles.queries, num_keys)) < 0.5
    mask &= np.arange(num_keys) < key_lengths[:, None, None]

    @jax.jit
    def compute_error(
        inputs: tuple[jax.Array, ...], mask: jax.Array, key_lengths: jax.Array
    ) -> jax.Array:
        queries, keys, values = (x.astype(dtype) for x in inputs)
        errors = []
        for size in tiles.queries, 1:
            arguments = queries[:, :size], keys, values, mask[:, :size], config
            expected = compute_attention(*arguments).astype(jnp.float32)
            actual = compute_attention(*arguments, kernel, key_lengths)
            errors.append(jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected))
        return jnp.stack(errors).sum()

    return float(compute_error((queries, keys, values), mask, key_lengths))
