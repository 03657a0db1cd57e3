"""The decoder that all model families share, and its plain forward pass."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from ucq_jax.errors import InputError
from ucq_jax.model.config import DecoderConfig
from ucq_jax.model.layers.builder import LayerBuilder, ParameterLoader
from ucq_jax.model.layers.delta_net import GatedDeltaNet
from ucq_jax.model.layers.feed_forward import FeedForward
from ucq_jax.model.layers.primitives import Linear
from ucq_jax.model.layers.self_attention import SelfAttention, compute_rope_table
from ucq_jax.model.layers.vocabulary import Embedding, LMHead


class DecoderLayer(nnx.Module):
    """One operation across tokens, followed by one on each token."""

    def __init__(self, loader: ParameterLoader, config: DecoderConfig, index: int) -> None:
        builder = LayerBuilder(loader, config.specialize_for_layer(index), index)
        self.attention = (
            GatedDeltaNet(builder, builder.config.delta_net)
            if builder.config.delta_net
            else SelfAttention(builder, config.layers[index].window)
        )
        self.feed_forward = FeedForward(builder, self.attention.output_size)


class Decoder(nnx.Module):
    """A causal language model. `ModelRunner` runs the same layers on packed batches."""

    source_files: Hashable = None  # The files that `save_model` writes beside the parameters.

    def __init__(self, loader: ParameterLoader, config: DecoderConfig) -> None:
        builder, is_tied = LayerBuilder(loader, config), config.tie_word_embeddings
        self.config = nnx.static(config)
        self.embedding = Embedding(builder)
        self.layers = nnx.List(DecoderLayer(loader, config, i) for i in range(len(config.layers)))
        self.norm = builder.build_norm("final_norm", config.width)
        self.output = (
            None if is_tied else builder.build_linear("head", config.width, config.vocab_size)
        )

    def __call__(self, input_ids: ArrayLike) -> jax.Array:
        """Returns the [B, T, vocab_size] float32 logits for [B, T] `input_ids`.

        Attention is causal, so padding at the end of a sequence changes none of its logits.
        """
        input_ids = jnp.asarray(input_ids)
        if input_ids.ndim != 2 or not jnp.isdtype(input_ids.dtype, "integral"):
            raise InputError(
                "input_ids must be integers of shape [batch, length], not "
                f"{input_ids.dtype} {input_ids.shape}."
            )
        batch_size, length = input_ids.shape
        positions = jnp.tile(jnp.arange(length), batch_size)
        is_long = jnp.full(positions.shape, length > self.config.original_max_position_embeddings)

        x, layer_inputs = self.embedding(input_ids.ravel(), self.embedding.table.dtype)
        key_values: dict[int | None, jax.Array] = {}
        for index, (layer, config) in enumerate(zip(self.layers, self.config.layers, strict=True)):
            sequences = x.reshape(batch_size, length, -1)
            if isinstance(layer.attention, GatedDeltaNet):
                attended = layer.attention(sequences)
            else:
                rope_table = compute_rope_table(config.rope, positions, is_long)
                shared = key_values.get(config.key_value_source)
                attended, key_values[index] = layer.attention(sequences, rope_table, shared)
            x = layer.feed_forward(x, attended, layer_inputs[index])
        return self.get_head()(x).reshape(batch_size, length, -1)

    def get_head(self) -> LMHead:
        """Returns the head. It is not an attribute, so that a tied table is one pytree leaf."""
        return LMHead(self.norm, self.output or Linear(self.embedding.table), self.config)
