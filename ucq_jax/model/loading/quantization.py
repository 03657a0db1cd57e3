"""Dequantizes FP8 and MXFP4 tensors as they are read."""

import functools
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from ucq_jax.errors import InputError
from ucq_jax.model.config import Quantization
from ucq_jax.model.loading.tensor_files import LazyTensor

_E2M1_VALUES = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32)
_MXFP4_BLOCK_BYTES = 16


def dequantize_tensors(
    tensors: dict[str, LazyTensor], quantization: Quantization, directory: Path
) -> dict[str, LazyTensor]:
    """Returns `tensors` with each pair of values and scales replaced by one tensor of floats."""
    tensors = dict(tensors)
    if quantization.method == "mxfp4":
        for name in [x.removesuffix("_blocks") for x in tensors if x.endswith("_blocks")]:
            blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales", None)
            if not scales or blocks.shape != (*scales.shape, _MXFP4_BLOCK_BYTES):
                raise _make_scales_error(directory, f"{name}_scales")
            *num_experts, num_rows, num_blocks = scales.shape
            shape = *num_experts, num_blocks * 2 * _MXFP4_BLOCK_BYTES, num_rows
            read = functools.partial(_read_mxfp4, blocks, scales)
            tensors[name] = LazyTensor(shape, "bfloat16", read)
        return tensors
    for name in [name for name, tensor in tensors.items() if tensor.dtype == "float8_e4m3fn"]:
        values, scales = tensors[name], tensors.pop(f"{name}_scale_inv", None)
        block_shape = quantization.block_shape or values.shape[-2:]
        grid_shape = *values.shape[:-2], *(-(-np.array(values.shape[-2:]) // block_shape))
        if not scales or _drop_ones(scales.shape) != _drop_ones(grid_shape):
            raise _make_scales_error(directory, f"{name}_scale_inv")
        read = functools.partial(_read_fp8, values, scales, block_shape, grid_shape)
        # The products do not fit 16 bits, so they are held in the compute dtype.
        tensors[name] = LazyTensor(values.shape, "float32", read)
    # Activations are not quantized.
    return {name: x for name, x in tensors.items() if not name.endswith("activation_scale")}


def _read_fp8(
    values: LazyTensor,
    scales: LazyTensor,
    block_shape: tuple[int, ...],
    grid_shape: tuple[int, ...],
) -> np.ndarray:
    factors = scales.read().reshape(grid_shape)
    if factors.dtype == np.uint8:  # Exponents.
        factors = factors.view(jnp.float8_e8m0fnu)
    factors = factors.astype(np.float32).repeat(block_shape[1], -1).repeat(block_shape[0], -2)
    # A table is several times as fast as a cast.
    table = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)
    return (
        table[values.read().view(np.uint8)] * factors[..., : values.shape[-2], : values.shape[-1]]
    )


def _read_mxfp4(blocks: LazyTensor, scales: LazyTensor) -> np.ndarray:
    """Decodes bytes of two E2M1 values, low nibble first, and their blocks' E8M0 scales."""
    byte_values = np.arange(256, dtype=np.uint8)
    pairs = _E2M1_VALUES[np.stack([byte_values & 15, byte_values >> 4], axis=1)]
    with np.errstate(over="ignore"):  # Checkpoints do not use the largest scales.
        table = byte_values.view(jnp.float8_e8m0fnu).astype(np.float32)[:, None, None] * pairs
    packed_pairs = table.astype(jnp.bfloat16).view(np.uint32)[..., 0]  # By scale and byte.
    values = packed_pairs[scales.read()[..., None], blocks.read()].view(jnp.bfloat16)
    return values.reshape(*scales.shape[:-1], -1).swapaxes(-1, -2)


def _drop_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _make_scales_error(directory: Path, name: str) -> InputError:
    return InputError(
        f"{directory}: tensor {name} is missing, or its shape does not match quantization_config. "
        "Use the config.json that was saved with these weights."
    )
