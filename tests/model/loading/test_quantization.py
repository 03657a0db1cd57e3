"""FP8 and MXFP4 checkpoints, against arithmetic by hand and against transformers."""

import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

from tests import tiny
from tests.model.family_cases import write_case_model
from tests.model.helpers import (
    compute_letter_outputs,
    compute_reference_letter_outputs,
    load_language_model,
    load_reference_model,
    make_random_prompts,
    update_json,
)
from ucq_jax import InputError, load_model, save_model
from ucq_jax.model.config import Quantization
from ucq_jax.model.loading.quantization import dequantize_tensors
from ucq_jax.model.loading.tensor_files import index_file

pytestmark = pytest.mark.usefixtures("fast_compilation")

PROMPTS = make_random_prompts(50, 130)


def dequantize_arrays(directory, arrays, quantization):
    save_file(arrays, directory / "model.safetensors")
    tensors = index_file(directory / "model.safetensors")
    return {x: y.read() for x, y in dequantize_tensors(tensors, quantization, directory).items()}


def assert_matches_transformers(directory, quantization_config):
    pytest.importorskip("accelerate")
    reference = load_reference_model(directory, quantization_config=quantization_config).float()
    actual = compute_letter_outputs(load_language_model(directory), PROMPTS)
    np.testing.assert_allclose(
        actual, compute_reference_letter_outputs(reference, PROMPTS), atol=1e-3
    )


@pytest.mark.parametrize(
    ("scales", "block_shape", "expected"),
    [
        (np.float32([[1, 10], [100, 1000]]), (2, 2), [[1, 2, 30], [4, 5, 60], [700, 800, 9000]]),
        (np.uint8([[126], [129]]), (2, 4), [[0.5, 1, 1.5], [2, 2.5, 3], [28, 32, 36]]),
        (np.array(2, jnp.bfloat16), None, [[2, 4, 6], [8, 10, 12], [14, 16, 18]]),
    ],
    ids=["partial blocks", "exponents", "one scale"],
)
def test_fp8_values_are_multiplied_by_their_scales(tmp_path, scales, block_shape, expected):
    arrays = {
        "w.weight": np.arange(1, 10).reshape(3, 3).astype(jnp.float8_e4m3fn),
        "w.weight_scale_inv": scales,
        "w.activation_scale": np.float32([3]),
    }
    actual = dequantize_arrays(tmp_path, arrays, Quantization("fp8", block_shape))
    assert {name: x.tolist() for name, x in actual.items()} == {"w.weight": expected}


def test_mxfp4_has_the_low_nibble_first(tmp_path):
    blocks = np.zeros((1, 1, 2, 16), np.uint8)
    blocks[0, 0, :, 0] = 0x71, 0xB2  # 0.5 and 6, then 1 and -1.5.
    arrays = {"w_blocks": blocks, "w_scales": np.uint8([[[127, 129]]])}
    actual = dequantize_arrays(tmp_path, arrays, Quantization("mxfp4"))["w"]
    assert actual.shape == (1, 64, 1)
    assert actual[0, [0, 1, 2, 32, 33], 0].tolist() == [0.5, 6, 0, 4, -6]


def write_fp8_model(directory, block_size=8):
    options = {"quant_method": "fp8", "weight_block_size": [block_size] * 2}
    path = tiny.write_model(directory, quantization_config=options) / "model.safetensors"
    tensors, rng = load_file(path), np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        scales = np.float32(rng.uniform(0.001, 0.003, np.array(tensors[name].shape) // 8))
        tensors[name] = (500 * tensors[name]).clip(-448, 448).astype(jnp.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales
    save_file(tensors, path)
    return directory


def test_fp8_checkpoint_matches_transformers(tmp_path):
    directory = write_fp8_model(tmp_path / "fp8")
    assert_matches_transformers(directory, transformers.FineGrainedFP8Config(dequantize=True))
    save_model(load_model(directory), tmp_path / "saved")
    assert load_model(tmp_path / "saved").config.quantization is None


def test_mxfp4_checkpoint_matches_transformers(tmp_path):
    path = write_case_model(tmp_path, "gpt_oss", intermediate_size=64) / "model.safetensors"
    tensors, rng = load_file(path), np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        num_experts, input_size, output_size = tensors.pop(name).shape
        shape = num_experts, output_size, input_size // 32
        tensors[f"{name}_blocks"] = rng.integers(256, size=(*shape, 16), dtype=np.uint8)
        tensors[f"{name}_scales"] = rng.integers(121, 125, size=shape, dtype=np.uint8)
    save_file(tensors, path)
    update_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_matches_transformers(tmp_path, transformers.Mxfp4Config(dequantize=True))


def test_scales_that_contradict_the_config_are_rejected(tmp_path):
    with pytest.raises(InputError, match="weight_scale_inv is missing, or its shape does not"):
        load_model(write_fp8_model(tmp_path, block_size=16))
    update_json(tmp_path / "config.json", quantization_config=None)
    with pytest.raises(InputError, match="weight_scale_inv is not part of the architecture"):
        load_model(tmp_path)
