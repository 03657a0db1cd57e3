"""A directory that `save_model` wrote, with the logits that transformers gave for its weights."""

import json
from pathlib import Path

import numpy as np

from tests.model.helpers import compute_plain_logits
from ucq_jax import load_model

DIRECTORY = Path(__file__).parent / "v3"


def test_saved_model_gives_the_recorded_logits():
    recorded = json.loads((DIRECTORY / "model_logits.json").read_text())
    actual = compute_plain_logits(load_model(DIRECTORY / "model"), recorded["input_ids"])
    np.testing.assert_allclose(actual[-1], recorded["logits"], atol=1e-4)
