"""The second half of a layer, which treats each token separately."""

import jax
import jax.numpy as jnp
from flax import nnx

from ucq_jax.model.layers.builder import LayerBuilder
from ucq_jax.model.layers.experts import MixtureOfExperts
from ucq_jax.model.layers.primitives import ACTIVATIONS, transpose_matrix


class MLP(nnx.Module):
    """A gated multilayer perceptron."""

    def __init__(self, builder: LayerBuilder) -> None:
        width, size = builder.config.width, builder.config.intermediate_size
        self.input_norm = builder.build_norm("norm_before_mlp", width)
        self.gate_up = builder.build_linear("gate_up", width, size, size)
        self.down = builder.build_linear("down", size, width)
        self.output_norm = builder.build_norm("norm_after_dense_mlp", width)
        self.activation = builder.config.activation

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = jnp.split(self.gate_up.project_columns(transpose_matrix(self.input_norm(x))), 2)
        columns = self.down.project_columns(ACTIVATIONS[self.activation](gate) * up)
        return self.output_norm(transpose_matrix(columns))


class LayerInputGate(nnx.Module):
    """Projects a layer's own embedding of each token, gated by the token's hidden state."""

    def __init__(self, builder: LayerBuilder) -> None:
        width, size = builder.config.width, builder.config.layer_input_size
        self.gate = builder.build_linear("layer_input_gate", width, size)
        self.projection = builder.build_linear("layer_input_projection", size, width)
        self.norm = builder.build_norm("layer_input_norm", width)
        self.activation = builder.config.activation

    def __call__(self, x: jax.Array, layer_input: jax.Array) -> jax.Array:
        return self.norm(self.projection(ACTIVATIONS[self.activation](self.gate(x)) * layer_input))


class FeedForward(nnx.Module):
    """The output projection of attention, the MLP or experts or both, and their residuals."""

    def __init__(self, builder: LayerBuilder, attention_size: int) -> None:
        config, width = builder.config, builder.config.width
        self.output = builder.build_linear("attention_output", attention_size, width)
        self.norm_after_attention = builder.build_norm("norm_after_attention", width)
        self.mlp = MLP(builder) if config.intermediate_size else None
        self.experts = MixtureOfExperts(builder, config.experts) if config.experts else None
        self.norm_after_mlp = builder.build_norm("norm_after_mlp", width)
        self.layer_input_gate = LayerInputGate(builder) if config.layer_input_size else None
        self.output_scale = builder.build_optional_parameter("layer_scale", 1)
        self.residual_scale = config.residual_scale

    def __call__(
        self,
        x: jax.Array,
        attended: jax.Array,
        layer_input: jax.Array | None,
        static_shapes: bool = True,
    ) -> jax.Array:
        """Returns the layer's output from its [T, D] input and [T, H E] attention outputs.

        Args:
            layer_input: This layer's entry in the result of `Embedding`.
            static_shapes: As for `MixtureOfExperts`.
        """
        x += self.residual_scale * self.norm_after_attention(self.output(attended))
        update = jnp.zeros_like(x) if self.mlp is None else self.mlp(x)
        if self.experts is not None:
            update += self.experts(x, static_shapes)
        x += self.residual_scale * self.norm_after_mlp(update)
        if self.layer_input_gate is not None and layer_input is not None:
            x += self.layer_input_gate(x, layer_input)
        return x if self.output_scale is None else x * self.output_scale[...].astype(x.dtype)
