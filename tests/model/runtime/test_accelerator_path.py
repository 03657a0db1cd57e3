"""The dense attention kernels that accelerators use, on the default device."""

import copy
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from tests import tiny
from tests.model.helpers import (
    compute_letter_outputs,
    compute_likelihoods,
    load_language_model,
    make_random_prompts,
    use_accelerator_path,
)
from ucq_jax.model.attention import AttentionConfig, compute_attention
from ucq_jax.model.runtime import devices, kernel_selection, packing
from ucq_jax.model.runtime.runner import ModelRunner

ATTENTION = AttentionConfig(4, 2, head_dim=8, scale=0.3, soft_cap=None, window=None)
DOT_PRODUCT_ATTENTION = jax.nn.dot_product_attention


def compute_outputs(directory, dtype):
    """Returns log-likelihoods, logits from several batches, and logits from a cached prefix."""
    model = load_language_model(directory, dtype)
    prompts = make_random_prompts(*range(5, 400, 45), prefix=[1, 2, 3])
    labels = make_random_prompts(*range(1, 9), prefix=[*prompts[3], 7])
    scores = compute_likelihoods(model, labels, [len(prompts[3])] * len(labels))
    logits = [compute_letter_outputs(model, subset) for subset in (prompts, prompts[-1:])]
    return np.concatenate([scores, *logits], axis=None)


def test_dense_kernels_match_the_default_kernel(tmp_path, monkeypatch):
    directory = tiny.write_model(tmp_path, model_type="mistral", sliding_window=100)
    expected = compute_outputs(directory, "float32")
    use_accelerator_path(monkeypatch, batch_lengths=(128, 1024))
    np.testing.assert_allclose(compute_outputs(directory, "float32"), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "dtype", "compute_capability", "expected"),
    [
        ({}, "bfloat16", 8.0, "cudnn"),
        ({}, "bfloat16", 7.5, "xla"),
        ({}, "bfloat16", 0, "xla"),
        ({}, "float32", 9.0, "xla"),
        ({"head_dim": 100}, "bfloat16", 9.0, "xla"),
        ({"head_dim": 256}, "bfloat16", 8.9, "xla"),
        ({"head_dim": 256}, "bfloat16", 9.0, "cudnn"),
        ({"head_dim": 512}, "bfloat16", 9.0, "xla"),
        ({"soft_cap": 50.0}, "bfloat16", 9.0, "reference"),
        ({"has_sinks": True}, "bfloat16", 9.0, "reference"),
    ],
)
def test_kernel_choice(changes, dtype, compute_capability, expected):
    config = copy.replace(ATTENTION, **changes)
    assert kernel_selection.choose_dense_kernel(config, dtype, compute_capability) == expected


def test_kernel_without_soft_cap_rejects_one():
    heads, mask = jnp.ones((1, 1, 4, 8)), jnp.ones((1, 1, 1), bool)
    with pytest.raises(ValueError, match="soft_cap=50"):
        compute_attention(heads, heads, heads, mask, copy.replace(ATTENTION, soft_cap=50.0), "xla")


def ignore_mask(*arrays, mask, **options):
    return DOT_PRODUCT_ATTENTION(*arrays, **options)


def ignore_scale(*arrays, scale, **options):
    return DOT_PRODUCT_ATTENTION(*arrays, scale=0.25, **options)


def return_nan(queries, *_, **__):
    return queries * jnp.nan


def require_cudnn_in_float32(*arrays, **options):
    arrays = [array.astype(jnp.float32) for array in arrays]
    return DOT_PRODUCT_ATTENTION(*arrays, **options | {"implementation": "cudnn"})


@pytest.mark.parametrize(
    ("implementation", "warning"),
    [
        (DOT_PRODUCT_ATTENTION, None),
        (ignore_mask, "has a relative error"),
        (ignore_scale, "has a relative error"),
        (return_nan, "has a relative error of nan"),
        (require_cudnn_in_float32, "failed"),
    ],
)
def test_faulty_kernel_is_replaced_by_the_reference(monkeypatch, caplog, implementation, warning):
    monkeypatch.setattr(jax.nn, "dot_product_attention", implementation)
    uncached = kernel_selection._verify_kernel.__wrapped__
    monkeypatch.setattr(kernel_selection, "_verify_kernel", uncached)
    kernel = kernel_selection.select_kernel(ATTENTION, "bfloat16", devices.ACCELERATOR_TILES)
    assert (kernel == "reference") == bool(warning)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(("head_dim", "num_key_value_heads"), [(8, 2), (96, 1), (256, 4)])
def test_cudnn_is_as_accurate_as_the_reference(
    tmp_path, monkeypatch, caplog, head_dim, num_key_value_heads
):
    if jax.default_backend() != "gpu":
        pytest.skip("cuDNN needs a GPU")
    shape = {"head_dim": head_dim, "num_key_value_heads": num_key_value_heads}
    directory = tiny.write_model(tmp_path, model_type="mistral", sliding_window=100, **shape)
    use_accelerator_path(monkeypatch, batch_lengths=(1024,))
    cudnn = compute_outputs(directory, "bfloat16")
    assert "reference kernel" not in caplog.text
    monkeypatch.setattr(kernel_selection, "choose_dense_kernel", lambda *_: "reference")
    expected, reference = (compute_outputs(directory, x) for x in ("float32", "bfloat16"))
    assert np.std(cudnn - expected) < 2 * np.std(reference - expected) < 0.1 * np.std(expected)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_decoder_lowers_for_accelerators(tiny_model, platform):
    if jax.default_backend() != "cpu":
        pytest.skip("JAX cannot nest a function that has an accelerator's compiler options")
    config = devices.make_accelerator_batch_config(1024)
    _, decoder = load_language_model(tiny_model, "bfloat16")._loaded
    runner = ModelRunner(decoder, Mesh(jax.devices(), devices.SHARD_AXIS), "bfloat16", config)
    state = runner.create_state()
    run = jax.jit(
        lambda cache, *arguments: runner.run_letter_batch(state._replace(cache=cache), *arguments)
    )
    export = jax.export.export(run, platforms=[platform])
    exported = export(state.cache, packing.make_empty_batch(8192, config), jnp.arange(4))
    assert exported.out_avals[0].shape == (256, 4)
    program = exported.mlir_module()
    assert "custom_call" not in program  # Such as a callback, which would synchronize the host.
    # Tensor cores need bfloat16 operands, and scores and logits need float32 results.
    matmuls = re.findall(r"stablehlo.dot_general.*x(\w+)>, .*x(\w+)>\) -> .*x(\w+)>", program)
    assert set(matmuls) == {("bf16", "bf16", "bf16"), ("bf16", "bf16", "f32")}
