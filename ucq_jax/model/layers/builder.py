"""Builds parameters and primitive layers from a checkpoint's tensors."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
from flax import nnx

from ucq_jax.model.config import DecoderConfig
from ucq_jax.model.layers.primitives import Identity, Linear, RMSNorm


class ParameterSpec(NamedTuple):
    """A parameter that is the concatenation of checkpoint tensors along their first axis.

    Attributes:
        tensor_shapes: The shape of each of those tensors, by name.
        shape: The shape to which the concatenation is reshaped.
        is_transposed: Whether the last two axes are swapped before the reshape.
    """

    tensor_shapes: Mapping[str, tuple[int, ...]]
    shape: tuple[int, ...]
    is_transposed: bool = False

    @property
    def name(self) -> str:
        """The name of the first tensor, which identifies the parameter."""
        return next(iter(self.tensor_shapes))


class LoadedParameter(NamedTuple):
    """A weight on the devices.

    Attributes:
        value: The weight W. With `lora_a`, it is [W | B], for the unmerged LoRA update B A.
        lora_a: The [rank, input size] matrix A of that update.
    """

    value: jax.Array
    lora_a: jax.Array | None = None


type ParameterLoader = Callable[[ParameterSpec], LoadedParameter]


@dataclasses.dataclass(frozen=True)
class LayerBuilder:
    """Builds the modules of one layer from the tensors that `config.tensors` names."""

    loader: ParameterLoader
    config: DecoderConfig
    layer_index: int | None = None

    def has_module(self, module: str) -> bool:
        """Returns whether the layer has `module`."""
        return module in self.config.tensors

    def build_parameter(self, module: str, *shape: int, suffix: str = "") -> nnx.Param:
        """Returns a parameter that is one tensor."""
        return nnx.Param(self._load_rows(module, suffix, shape[:1], *shape[1:]).value)

    def build_optional_parameter(self, module: str, *shape: int) -> nnx.Param | None:
        """Returns the parameter, or None if the layer does not have it."""
        return self.build_parameter(module, *shape) if self.has_module(module) else None

    def build_linear(self, module: str, input_size: int, *output_sizes: int) -> Linear:
        """Returns one projection whose output concatenates blocks of `output_sizes` features."""
        weight, lora_a = self._load_rows(module, ".weight", output_sizes, input_size)
        has_bias = module in self.config.biases
        bias = nnx.Param(self._load_rows(module, ".bias", output_sizes).value) if has_bias else None
        return Linear(nnx.Param(weight), lora_a, bias)

    def build_norm(self, module: str, size: int) -> RMSNorm | Identity:
        """Returns the norm, or `Identity` if the layer does not have it."""
        if not self.has_module(module):
            return Identity()
        weight = self._load_rows(module, ".weight", (size,)).value
        return RMSNorm(weight, self.config.norm_offset, self.config.rms_norm_eps)

    def build_expert_weights(self, module: str, shape: tuple[int, int, int]) -> nnx.Param:
        """Returns [experts, output size, input size] weights, whether stored stacked or not."""
        (num_experts, output_size, input_size), templates = shape, self.config.tensors[module]
        if "{expert}" in templates[0]:
            tensor_shapes = {
                name.format(self.layer_index, expert=i): (output_size // len(templates), input_size)
                for i in range(num_experts)
                for name in templates
            }
            return nnx.Param(self.loader(ParameterSpec(tensor_shapes, shape)).value)
        is_transposed = module in self.config.transposed_tensors
        stored_shape = (num_experts, input_size, output_size) if is_transposed else shape
        stacked_shapes = {templates[0].format(self.layer_index): stored_shape}
        return nnx.Param(self.loader(ParameterSpec(stacked_shapes, shape, is_transposed)).value)

    def _load_rows(
        self, module: str, suffix: str, row_counts: tuple[int, ...], *other_dims: int
    ) -> LoadedParameter:
        """Returns blocks of `row_counts` rows as one array, whether stored separately or fused."""
        names = [name.format(self.layer_index) + suffix for name in self.config.tensors[module]]
        shape = sum(row_counts), *other_dims
        shapes = [(count, *other_dims) for count in row_counts] if len(names) > 1 else [shape]
        return self.loader(ParameterSpec(dict(zip(names, shapes, strict=True)), shape))
