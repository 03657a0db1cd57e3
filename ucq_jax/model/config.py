"""The decoder's config, and the record with which a model family parses it."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ucq_jax.errors import InputError

# The contents of a config.json.
type ConfigDict = dict[str, Any]
# Maps each module of the decoder to its checkpoint names, with {} for the layer index. Multiple
# names are concatenated into one matrix, which needs only one matmul. The names of projections and
# norms omit ".weight" and ".bias". Those of experts that are stored separately contain {expert}.
type TensorNames = Mapping[str, tuple[str, ...]]

_ENDPOINT_HINT = (
    "To use this model, serve it with vLLM or llama.cpp, and pass --endpoint with --logprobs."
)


class Rope(NamedTuple):
    """Rotary position embedding.

    Attributes:
        frequencies: The angle per position, for each pair of a head's rotated features.
        long_frequencies: The frequencies for a prompt longer than
            `DecoderConfig.original_max_position_embeddings`.
        amplitude: Multiplies the cosines and sines.
        query_scale_beta: A query is multiplied by 1 + beta ln(1 + position // query_scale_period).
    """

    frequencies: tuple[float, ...]
    long_frequencies: tuple[float, ...]
    amplitude: float
    query_scale_beta: float = 0.0
    query_scale_period: int = 1


class ExpertConfig(NamedTuple):
    """A mixture of experts.

    Attributes:
        num_active: The number of experts for each token.
        renormalize: Whether the router's softmax is over only the active experts.
        clipped_swiglu: The (alpha, limit) of gpt-oss's activation, whose inputs are interleaved.
    """

    num_experts: int
    num_active: int
    intermediate_size: int
    renormalize: bool = True
    clipped_swiglu: tuple[float, float] | None = None


class DeltaNetConfig(NamedTuple):
    """A gated DeltaNet. Each of its key heads serves `num_heads / num_key_heads` value heads."""

    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int

    @property
    def num_channels(self) -> int:
        """The number of query, key and value features, which the convolution mixes over time."""
        return 2 * self.num_key_heads * self.key_dim + self.num_heads * self.value_dim


class Quantization(NamedTuple):
    """The format of a checkpoint's quantized tensors.

    Attributes:
        method: "fp8" or "mxfp4".
        block_shape: The rows and columns of an FP8 matrix that share a scale, or None for all.
    """

    method: str
    block_shape: tuple[int, int] | None = None


class LayerConfig(NamedTuple):
    """The settings that can differ between layers.

    Attributes:
        window: The sliding window in tokens, including the query, or None for full attention.
        rope: None for a layer without position embedding.
        overrides: The fields of `DecoderConfig` that have another value in this layer.
        key_value_source: The index of an earlier layer whose keys and values this one uses.
    """

    window: int | None
    rope: Rope | None
    overrides: Mapping[str, Any] = frozendict()
    key_value_source: int | None = None


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """The architecture of a decoder. The defaults are Llama's.

    Attributes:
        width: The hidden size.
        intermediate_size: The hidden size of the dense MLP, or 0 if there are only experts.
        max_position_embeddings: The maximum prompt length in tokens.
        original_max_position_embeddings: The maximum prompt length that uses `Rope.frequencies`.
        tensors: The checkpoint names of the modules. An optional one without an entry is omitted.
        tie_word_embeddings: Whether the embedding table is also the output projection.
        attention_scale: Multiplies the dot product of a query and a key.
        biases: The modules in `tensors` that have a bias.
        norm_offset: A constant that is added to each norm's weight.
        per_head_qk_norm: Whether the query and key norms apply per head, or across all heads.
        residual_scale: Multiplies the attention and MLP outputs before the residual addition.
        attn_logit_softcapping: The cap c in c tanh(x / c), applied to the attention scores.
        final_logit_softcapping: The cap for the output logits.
        prefix_renames: Maps prefixes of checkpoint names to replacements, or to None to skip them.
        transposed_tensors: The stacked experts in `tensors` that have the input axis first.
        num_key_value_projections: 2 for keys and values, 1 if the keys are also the values, or 0
            with `LayerConfig.key_value_source`.
        attention_gate: Whether each query head is followed by a gate for its output.
        value_norm: Whether the values have a norm, which has no weight.
        clip_qkv: The bound of the absolute values of queries, keys and values.
        layer_input_size: The size of each layer's own embedding of a token, or 0.
        delta_net: The recurrence that replaces self-attention.
    """

    vocab_size: int
    width: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    original_max_position_embeddings: int
    layers: tuple[LayerConfig, ...]
    tensors: TensorNames
    rms_norm_eps: float
    tie_word_embeddings: bool
    activation: str
    attention_scale: float
    biases: frozenset[str] = frozenset()
    norm_offset: float = 0.0
    per_head_qk_norm: bool = True
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    prefix_renames: Mapping[str, str | None] = frozendict()
    transposed_tensors: frozenset[str] = frozenset()
    num_key_value_projections: int = 2
    attention_gate: bool = False
    value_norm: bool = False
    clip_qkv: float | None = None
    layer_input_size: int = 0
    experts: ExpertConfig | None = None
    delta_net: DeltaNetConfig | None = None
    quantization: Quantization | None = None

    def __post_init__(self) -> None:
        for name in "tensors", "prefix_renames":  # `nnx.jit` hashes the config.
            object.__setattr__(self, name, frozendict(getattr(self, name)))

    def specialize_for_layer(self, index: int) -> DecoderConfig:
        """Returns this config with the overrides of layer `index`."""
        return copy.replace(self, **self.layers[index].overrides)

    def get_qkv_sizes(self) -> list[int]:
        """Returns the output sizes of the query projection and of any key and value projections."""
        query_size = self.num_attention_heads * self.head_dim * (2 if self.attention_gate else 1)
        key_size = self.num_key_value_heads * self.head_dim
        return [query_size, *[key_size] * self.num_key_value_projections]

    def rename_tensor(self, name: str) -> str | None:
        """Returns `name` after `prefix_renames`, or None if the text model does not use it."""
        for old_prefix, new_prefix in self.prefix_renames.items():
            if name.startswith(old_prefix):
                return None if new_prefix is None else new_prefix + name.removeprefix(old_prefix)
        return name


class Family(NamedTuple):
    """One `model_type` of transformers.

    Attributes:
        architectures: The names of its causal language model classes.
        read: Parses a config.json of transformers 4 or 5.
    """

    architectures: tuple[str, ...]
    read: Callable[[ConfigDict], DecoderConfig]


def require_supported(name: str, value: object, *supported: object) -> None:
    """Raises `InputError` if `value` is not in `supported`. Ignoring it would corrupt logits."""
    if value not in supported:
        raise InputError(
            f"{name} {value!r} is not implemented (only {', '.join(map(str, supported))}). "
            + _ENDPOINT_HINT
        )
