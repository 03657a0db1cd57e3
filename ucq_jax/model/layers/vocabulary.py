"""The layers between token ids and hidden states: the embedding and the head."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from ucq_jax.model.attention import apply_soft_cap, multiply_arrays
from ucq_jax.model.config import DecoderConfig
from ucq_jax.model.layers.builder import LayerBuilder
from ucq_jax.model.layers.primitives import Identity, Linear, RMSNorm, transpose_matrix


class LayerInputEmbedding(nnx.Module):
    """Gemma 4's additional embedding of each token for each layer."""

    def __init__(self, builder: LayerBuilder) -> None:
        config, self.size = builder.config, builder.config.layer_input_size
        total_size = len(config.layers) * self.size
        self.table = builder.build_parameter("layer_inputs_table", config.vocab_size, total_size)
        self.projection = builder.build_linear("layer_inputs_projection", config.width, total_size)
        self.norm = builder.build_norm("layer_inputs_norm", self.size)

    def __call__(self, token_ids: jax.Array, x: jax.Array) -> list[jax.Array]:
        """Returns a [T, size] array for each layer, given the tokens' [T, D] embeddings."""
        rows = self.table[...][token_ids].astype(x.dtype) * self.size**0.5
        inputs = (rows + self.norm(self.projection(x) * x.shape[1] ** -0.5)) * 2**-0.5
        return jnp.split(inputs, inputs.shape[1] // self.size, axis=1)


class Embedding(nnx.Module):
    """Maps token ids to hidden states."""

    def __init__(self, builder: LayerBuilder) -> None:
        config = builder.config
        self.table = builder.build_parameter(
            "embedding", config.vocab_size, config.width, suffix=".weight"
        )
        self.layer_inputs = LayerInputEmbedding(builder) if config.layer_input_size else None
        self.scale, self.num_layers = config.embedding_scale, len(config.layers)

    def __call__(
        self, token_ids: jax.Array, dtype: DTypeLike
    ) -> tuple[jax.Array, list[jax.Array] | list[None]]:
        """Returns [T, D] hidden states of `dtype`, and each layer's additional input or None.

        A token id of at least `vocab_size` gives NaN.
        """
        x = jnp.take(self.table[...], token_ids, axis=0).astype(dtype) * self.scale
        if self.layer_inputs is None:
            return x, [None] * self.num_layers
        return x, self.layer_inputs(token_ids, x)


class LMHead(nnx.Module):
    """Maps the last layer's [Q, D] outputs to logits."""

    def __init__(self, norm: RMSNorm | Identity, projection: Linear, config: DecoderConfig) -> None:
        self.norm, self.projection = norm, projection
        self.scale, self.soft_cap = config.logit_scale, config.final_logit_softcapping

    def __call__(self, x: jax.Array) -> jax.Array:
        """Returns the [Q, V] float32 logits."""
        return self._compute_tile(self.projection.weight[...], self._prepare_columns(x)).T

    def compute_logits(self, x: jax.Array, token_ids: jax.Array) -> jax.Array:
        """Returns the [Q, K] logits of [Q, K] `token_ids`."""
        x = self.projection.append_lora_features(self.norm(x).T).T
        rows = self.projection.weight[...][token_ids].astype(x.dtype)
        return self._scale_logits(multiply_arrays("qd,qkd->qk", x, rows))

    def compute_logsumexp(self, x: jax.Array, tile_size: int) -> jax.Array:
        """Returns the [Q] log-sum-exp of the logits over the vocabulary.

        It reduces `tile_size` tokens at a time, so that neither [Q, V] logits nor an upcast
        weight are materialized.
        """
        columns, weight = self._prepare_columns(x), self.projection.weight[...]
        tile_size = min(tile_size, len(weight))

        def reduce_tile(offset: jax.Array) -> jax.Array:
            start = jnp.minimum(offset, len(weight) - tile_size)  # The last tile overlaps.
            logits = self._compute_tile(lax.dynamic_slice_in_dim(weight, start, tile_size), columns)
            is_new = start + jnp.arange(tile_size) >= offset
            return jax.nn.logsumexp(jnp.where(is_new[:, None], logits, -jnp.inf), axis=0)

        offsets = jnp.arange(0, len(weight), tile_size)
        return jax.nn.logsumexp(lax.map(reduce_tile, offsets), axis=0)

    def _prepare_columns(self, x: jax.Array) -> jax.Array:
        return self.projection.append_lora_features(transpose_matrix(self.norm(x)))

    def _compute_tile(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        return self._scale_logits(multiply_arrays("vd,dq->vq", rows.astype(columns.dtype), columns))

    def _scale_logits(self, products: jax.Array) -> jax.Array:
        return apply_soft_cap(products * self.scale, self.soft_cap)
