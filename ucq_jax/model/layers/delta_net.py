"""Gated DeltaNet (Yang et al. 2025), a recurrent replacement for self-attention.

Each head has a [K, E] state S. A token with key k, value v, decay a and rate b computes the update
u = b (v - a S' k), sets S = a S + k u', and outputs S' q for its query q.

Shapes: H value heads, K key dimension, E value dimension, C channels of the convolution, W its
kernel size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from ucq_jax.model.attention import multiply_arrays
from ucq_jax.model.config import DeltaNetConfig
from ucq_jax.model.layers.builder import LayerBuilder
from ucq_jax.model.layers.primitives import RMSNorm

_L2_NORM_EPSILON = 1e-6


class DeltaProjections(NamedTuple):
    """The [T, C] inputs of the convolution, [T, H E] output gate, and [T, H] float32 scalars."""

    channels: jax.Array
    gate: jax.Array
    rates: jax.Array
    log_decays: jax.Array


class GatedDeltaNet(nnx.Module):
    """The first half of a recurrent layer, up to but excluding the output projection."""

    def __init__(self, builder: LayerBuilder, config: DeltaNetConfig) -> None:
        width, num_heads, num_channels = builder.config.width, config.num_heads, config.num_channels
        self.config, self.output_size = nnx.static(config), num_heads * config.value_dim
        self.norm = builder.build_norm("norm_before_attention", width)
        self.input = builder.build_linear(
            "delta_input", width, num_channels, self.output_size, num_heads, num_heads
        )
        self.kernel = builder.build_parameter("delta_kernel", num_channels, 1, config.kernel_size)
        self.log_decay_scale = builder.build_parameter("delta_log_decay_scale", num_heads)
        self.decay_bias = builder.build_parameter("delta_decay_bias", num_heads)
        norm_weight = builder.build_parameter("delta_output_norm", config.value_dim).get_value()
        self.output_norm = RMSNorm(norm_weight, 0.0, builder.config.rms_norm_eps)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Returns the [B T, H E] outputs for [B, T, D] sequences, one token after another."""
        return jax.checkpoint(jax.vmap(self._run_sequence))(x).reshape(-1, self.output_size)

    def project(self, x: jax.Array) -> DeltaProjections:
        """Returns the projections of [T, D] hidden states."""
        boundaries = self.config.num_channels, self.config.num_channels + self.output_size
        channels, gate, scalars = jnp.split(self.input(self.norm(x)), boundaries, axis=1)
        rates, decays = jnp.split(scalars.astype(jnp.float32), 2, axis=1)
        decay_scale = jnp.exp(self.log_decay_scale[...].astype(jnp.float32))
        log_decays = -decay_scale * jax.nn.softplus(decays + self.decay_bias[...])
        return DeltaProjections(channels, gate, jax.nn.sigmoid(rates), log_decays)

    def convolve_channels(self, history: list[jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns [T, H, K] queries and keys, and [T, H, E] values.

        Args:
            history: W arrays. Array i has the [T, C] channels of the token i positions earlier, or
                zeros before the start of a sequence.
        """
        config, dtype = self.config, history[0].dtype
        taps = self.kernel[...][:, 0, ::-1].T.astype(jnp.float32)
        mixed = jax.nn.silu(sum(tap * x for tap, x in zip(taps, history, strict=True)))
        heads, values = jnp.split(mixed, [2 * config.num_key_heads * config.key_dim], axis=1)
        heads = heads.reshape(len(mixed), -1, config.key_dim)
        heads *= lax.rsqrt((heads * heads).sum(-1, keepdims=True) + _L2_NORM_EPSILON)
        queries, keys = jnp.split(heads.repeat(config.num_heads // config.num_key_heads, 1), 2, 1)
        values = values.reshape(len(mixed), -1, config.value_dim).astype(dtype)
        return (queries * config.key_dim**-0.5).astype(dtype), keys.astype(dtype), values

    def gate_outputs(self, outputs: jax.Array, gate: jax.Array) -> jax.Array:
        """Returns [T, H E] for the recurrence's [T, H, E] `outputs`."""
        return self.output_norm(outputs).reshape(gate.shape).astype(gate.dtype) * jax.nn.silu(gate)

    def _run_sequence(self, x: jax.Array) -> jax.Array:
        def run_token(state: jax.Array, token: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
            query, key, value, rate, log_decay = (x.astype(jnp.float32) for x in token)
            state *= jnp.exp(log_decay)[:, None, None]
            update = rate[:, None] * (value - multiply_arrays("hke,hk->he", state, key))
            state += key[:, :, None] * update[:, None]
            return state, multiply_arrays("hke,hk->he", state, query)

        config, (channels, gate, rates, log_decays) = self.config, self.project(x)
        history = [jnp.pad(channels, ((i, 0), (0, 0)))[: len(x)] for i in range(config.kernel_size)]
        state = jnp.zeros((config.num_heads, config.key_dim, config.value_dim), jnp.float32)
        _, outputs = lax.scan(
            run_token, state, [*self.convolve_channels(history), rates, log_decays]
        )
        return self.gate_outputs(outputs, gate)
