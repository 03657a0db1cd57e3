"""Saves and restores a decoder's parameters as an Orbax checkpoint.

The checkpoint is a flat dictionary by `ParameterSpec.name`, so it is independent of the decoder's
attribute names.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
lazy import orbax.checkpoint as ocp  # Slow to import.

from ucq_jax.errors import InputError
from ucq_jax.model.config import DecoderConfig
from ucq_jax.model.decoder import Decoder
from ucq_jax.model.layers.builder import LoadedParameter, ParameterSpec
from ucq_jax.model.layers.primitives import Linear
from ucq_jax.model.loading.weights import build_abstract_decoder, validate_tensors


def save_parameters(decoder: Decoder, path: Path) -> None:
    """Writes the parameters to the new directory `path`. LoRA updates are merged, in float32."""
    layout, specs = build_abstract_decoder(decoder.config)
    parameters = _get_parameters(decoder)
    for module_path, module in nnx.iter_modules(decoder):
        if isinstance(module, Linear) and module.lora_a is not None:
            a = parameters.pop((*module_path, "lora_a")).astype(jnp.float32)
            weight, b = jnp.split(module.weight[...].astype(jnp.float32), [a.shape[1]], axis=1)
            parameters[*module_path, "weight"] = weight + jnp.dot(b, a, precision="highest")
    expected = _get_parameters(layout)
    for key in sorted(parameters.keys() | expected.keys(), key=str):
        if (
            key not in parameters
            or key not in expected
            or parameters[key].shape != expected[key].shape
        ):
            raise InputError(
                f"model.{'.'.join(map(str, key))} was added, removed or resized, so the model no "
                "longer has the architecture in its config.json. Change only parameters' values."
            )
    names = {id(placeholder): spec.name for spec, placeholder in specs}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, {names[id(expected[key])]: x for key, x in parameters.items()})


def index_parameters(path: Path, config: DecoderConfig) -> dict[str, Any]:
    """Returns the shape and dtype of each parameter, which must be those that `config` requires."""
    with _translate_read_errors(path), ocp.StandardCheckpointer() as checkpointer:
        metadata = checkpointer.metadata(path.absolute()).item_metadata.tree
        parameters = {x: jax.ShapeDtypeStruct(y.shape, y.dtype) for x, y in metadata.items()}
    expected_shapes = {spec.name: spec.shape for spec, _ in build_abstract_decoder(config)[1]}
    validate_tensors(parameters, expected_shapes, path)
    return parameters


def restore_decoder(
    path: Path,
    parameters: Mapping[str, Any],
    dtypes: Mapping[str, np.dtype],
    config: DecoderConfig,
    get_sharding: Callable[[tuple[int, ...]], NamedSharding],
) -> Decoder:
    """Builds the decoder. Each device's shards are read and cast without assembling any array."""
    targets = {
        name: jax.ShapeDtypeStruct(x.shape, dtypes[name], sharding=get_sharding(x.shape))
        for name, x in parameters.items()
    }
    with _translate_read_errors(path), ocp.StandardCheckpointer(restore_concurrent_gb=8) as reader:
        arrays = reader.restore(path.absolute(), targets)

    def get_parameter(spec: ParameterSpec) -> LoadedParameter:
        return LoadedParameter(arrays[spec.name])

    return Decoder(get_parameter, config)


def _get_parameters(decoder: Decoder) -> dict[tuple[Any, ...], Any]:
    return {path: x.get_value() for path, x in nnx.to_flat_state(nnx.state(decoder, nnx.Param))}


@contextlib.contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many exception types.
        reason = " ".join(str(error).split())[:120]
        raise InputError(
            f"Cannot read the Orbax checkpoint {path} ({reason}). Copy or save the model again."
        ) from error
