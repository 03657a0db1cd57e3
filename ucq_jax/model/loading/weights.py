"""Loads a checkpoint's tensors onto the devices, one at a time."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from ucq_jax.errors import InputError
from ucq_jax.model.config import DecoderConfig
from ucq_jax.model.decoder import Decoder
from ucq_jax.model.layers.builder import LoadedParameter, ParameterSpec
from ucq_jax.model.loading.quantization import dequantize_tensors
from ucq_jax.model.loading.tensor_files import LazyTensor, find_weight_files, index_file

type _TensorSpecs = Mapping[str, LazyTensor | jax.ShapeDtypeStruct]

_RANK_MULTIPLE = 8  # Tensor cores need the rows of a 16-bit matrix aligned to 16 bytes.


def index_tensors(directory: Path, config: DecoderConfig) -> dict[str, LazyTensor]:
    """Returns the tensors in `directory`, which must be exactly those that `config` requires."""
    tensors: dict[str, LazyTensor] = {}
    for path in find_weight_files(directory):
        for stored_name, tensor in index_file(path).items():
            name = config.rename_tensor(stored_name)
            if name and not name.endswith("rotary_emb.inv_freq"):  # Old checkpoints save it.
                tensors[name] = tensor
    if config.quantization:
        tensors = dequantize_tensors(tensors, config.quantization, directory)
    head_name, table_name = (f"{config.tensors[x][0]}.weight" for x in ("head", "embedding"))
    if config.tie_word_embeddings and head_name in tensors:
        head, table = tensors.pop(head_name), tensors.get(table_name)
        if table and not np.array_equal(head.read(), table.read()):
            raise InputError(
                f"{directory}: tie_word_embeddings is true, but {head_name} differs from "
                f"{table_name}. Set it to false in config.json."
            )
    validate_tensors(tensors, get_tensor_shapes(config), directory)
    return tensors


def validate_tensors(
    tensors: _TensorSpecs, expected_shapes: Mapping[str, tuple[int, ...]], directory: Path
) -> None:
    """Raises `InputError` unless `tensors` are floats of exactly the expected shapes."""
    if unexpected_names := tensors.keys() - expected_shapes.keys():
        raise InputError(
            f"{directory}: tensor {min(unexpected_names)} is not part of the architecture in "
            "config.json. Use the config.json that was saved with these weights."
        )
    for name, shape in expected_shapes.items():
        if name not in tensors:
            raise InputError(f"{directory}: tensor {name} is missing. Download the model again.")
        tensor = tensors[name]
        if tensor.shape != shape or tensor.dtype not in ("float32", "float16", "bfloat16"):
            raise InputError(
                f"{directory}: tensor {name} is {tensor.dtype} {tensor.shape}, "
                f"but config.json requires 16- or 32-bit floats of shape {shape}."
            )


def build_abstract_decoder(
    config: DecoderConfig,
) -> tuple[Decoder, list[tuple[ParameterSpec, Any]]]:
    """Returns a decoder of `jax.ShapeDtypeStruct` placeholders, and each one with its spec."""
    specs: list[tuple[ParameterSpec, Any]] = []

    def record_spec(spec: ParameterSpec) -> LoadedParameter:
        specs.append((spec, jax.ShapeDtypeStruct(spec.shape, jnp.float32)))
        return LoadedParameter(specs[-1][1])

    return Decoder(record_spec, config), specs


def get_tensor_shapes(config: DecoderConfig) -> dict[str, tuple[int, ...]]:
    """Returns the name and shape of each tensor that the decoder loads."""
    _, specs = build_abstract_decoder(config)
    return {name: shape for spec, _ in specs for name, shape in spec.tensor_shapes.items()}


def compute_min_weight_bytes(config: DecoderConfig) -> int:
    """Returns the size of the weights in a 16-bit dtype."""
    return 2 * sum(map(math.prod, get_tensor_shapes(config).values()))


def choose_storage_dtypes(
    tensors: _TensorSpecs, dtype: str, max_upcast_bytes: float
) -> dict[str, np.dtype]:
    """Returns the dtype of each tensor in device memory, for the compute dtype `dtype`.

    A tensor of a narrower dtype keeps it, and is upcast at each use, unless upcasting all tensors
    at load time adds at most `max_upcast_bytes`.
    """
    upcast = dict.fromkeys(tensors, jnp.dtype(dtype))
    narrowest = {
        name: min(jnp.dtype(dtype), jnp.dtype(tensor.dtype), key=lambda x: x.itemsize)
        for name, tensor in tensors.items()
    }
    added_bytes = compute_weight_bytes(tensors, upcast) - compute_weight_bytes(tensors, narrowest)
    return upcast if added_bytes <= max_upcast_bytes else narrowest


def compute_weight_bytes(tensors: _TensorSpecs, dtypes: dict[str, np.dtype]) -> int:
    """Returns the size of one replica of the weights."""
    return sum(math.prod(tensor.shape) * dtypes[name].itemsize for name, tensor in tensors.items())


def load_decoder(
    tensors: dict[str, LazyTensor],
    dtypes: dict[str, np.dtype],
    config: DecoderConfig,
    get_sharding: Callable[[tuple[int, ...]], NamedSharding],
) -> Decoder:
    """Builds the decoder. The host holds one matrix at a time, and a device only its shards."""

    def put_array(array: np.ndarray) -> jax.Array:
        sharding = get_sharding(array.shape)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def load_parameter(spec: ParameterSpec) -> LoadedParameter:
        dtype = jnp.result_type(*{dtypes[name] for name in spec.tensor_shapes})
        parts = [tensors[name] for name in spec.tensor_shapes]
        blocks = [part.read().astype(dtype, copy=False) for part in parts]
        weight = np.concatenate(blocks) if len(blocks) > 1 else blocks[0]
        weight = (weight.swapaxes(-1, -2) if spec.is_transposed else weight).reshape(spec.shape)
        if not any(part.read_lora for part in parts):
            return LoadedParameter(put_array(weight))
        a, b = _stack_lora_factors(parts)
        if dtype == np.float32:
            return LoadedParameter(put_array(weight + b @ a))
        # A typical update is smaller than the spacing of 16-bit weights, so it is not merged.
        weight = np.hstack([weight, b.astype(dtype)])
        return LoadedParameter(put_array(weight), put_array(a.astype(dtype)))

    return Decoder(load_parameter, config)


def _stack_lora_factors(parts: list[LazyTensor]) -> tuple[np.ndarray, np.ndarray]:
    """Returns factors A and B whose product B A concatenates the updates of `parts` by rows."""
    factors = {index: part.read_lora() for index, part in enumerate(parts) if part.read_lora}
    row_offsets = np.cumsum([0, *(part.shape[0] for part in parts)])
    a = np.vstack([a for a, _ in factors.values()])
    b = np.hstack(
        [
            np.pad(b, ((row_offsets[index], row_offsets[-1] - row_offsets[index + 1]), (0, 0)))
            for index, (_, b) in factors.items()
        ]
    )
    padding = 0, -len(a) % _RANK_MULTIPLE
    return np.pad(a, (padding, (0, 0))), np.pad(b, ((0, 0), padding))
