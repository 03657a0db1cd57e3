"""The accelerator path on four virtual CPU devices, against transformers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import tiny
from tests.model.helpers import (
    compute_letter_outputs,
    compute_likelihoods,
    compute_reference_letter_outputs,
    compute_reference_likelihoods,
    load_language_model,
    load_reference_model,
    make_random_prompts,
    use_accelerator_path,
)
from ucq_jax.model.runtime import devices

# The lengths are uneven, so the devices need different numbers of blocks and keys.
PROMPTS = make_random_prompts(*range(5, 300, 30), prefix=range(20))
STARTS = [len(prompt) - 4 for prompt in PROMPTS]
CONFIGS = {
    "mistral": {},
    "gemma2": {"head_dim": 8, "query_pre_attn_scalar": 8, "attn_logit_softcapping": 2.0},
}


def test_sharded_model_matches_transformers(tmp_path):
    pytest.importorskip("torch")
    for model_type, changes in CONFIGS.items():
        tiny.write_model(tmp_path / model_type, model_type=model_type, sliding_window=40, **changes)
    subprocess.run(
        [sys.executable, "-m", "tests.model.runtime.test_virtual_devices", tmp_path],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"},
        check=True,
    )
    with np.load(tmp_path / "outputs.npz") as outputs:
        expected = compute_reference_letter_outputs(
            load_reference_model(tmp_path / "mistral"), PROMPTS
        )
        np.testing.assert_allclose(outputs["logits"], expected, atol=1e-3)
        expected = compute_reference_likelihoods(
            load_reference_model(tmp_path / "gemma2"), PROMPTS, STARTS
        )
        np.testing.assert_allclose(outputs["likelihoods"], expected, atol=1e-3)


def write_outputs(directory):
    use_accelerator_path(pytest.MonkeyPatch())
    devices.get_device_bytes = lambda: 60_000  # Too small for a replica of the weights.
    mistral, gemma = (load_language_model(directory / name) for name in CONFIGS)
    placement, _ = mistral._loaded
    assert (placement.mesh.size, placement.is_sharded) == (4, True)
    np.savez(
        directory / "outputs.npz",
        logits=compute_letter_outputs(mistral, PROMPTS),
        likelihoods=compute_likelihoods(gemma, PROMPTS, STARTS),
    )


if __name__ == "__main__":
    write_outputs(Path(sys.argv[1]))
