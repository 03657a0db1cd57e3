"""The paper's preset, with a real model on a sample of each real dataset."""

import copy

import pytest

import ucq_jax
from tests.tiny import SMOLLM_MODEL_ID
from ucq_jax import paper

DATASETS = "mmlu", "medmcqa/dev.json", "mmlu_pro", "medqa"


def test_tight_miscoverage_is_just_below_alpha_on_every_dataset(data_directory, tmp_path):
    datasets = tuple(str(data_directory / "data" / name) for name in DATASETS)
    changes = {"models": (SMOLLM_MODEL_ID,), "datasets": datasets, "limit": 12, "methods": "tight"}
    results = ucq_jax.run(copy.replace(paper.STUDY, **changes, out=tmp_path))
    assert not results.failures
    assert [row.letter_mass > 0.2 for row in results.overview] == [True] * 4
    rows = [row for row in results.coverage if (row.subject, row.method) == ("all", "tight")]
    assert len(rows) == 4 * 19
    for row in rows:
        assert row.emr_exact == pytest.approx(int(7 * row.alpha) / 7)
