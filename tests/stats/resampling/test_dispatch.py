import collections

import jax
import numpy as np
import pytest

import ucq_jax
from tests.reference import make_random_scores
from ucq_jax.stats.resampling import dispatch
from ucq_jax.stats.resampling.kernel import resample_rankings
from ucq_jax.stats.resampling.ranking import rank_scores


@pytest.fixture(autouse=True)
def empty_shape_history(monkeypatch):
    monkeypatch.setattr(dispatch, "_compiled_shapes", collections.defaultdict(set))
    monkeypatch.setattr(dispatch, "_padding_work", collections.Counter())


def select_shape(num_questions, num_options, num_splits=10_000):
    return dispatch.select_report_shape(num_questions, num_options, num_splits, 3, 19)


def test_larger_shape_is_reused_until_padding_budget_is_spent(monkeypatch):
    monkeypatch.setattr(dispatch, "_PADDING_BUDGET", 2 * (14_336 - 8192) * 5 // 32 * 30_000)
    large = select_shape(14_042, 4)
    assert [select_shape(4183, 4) for _ in range(4)] == [large] * 2 + [(8192, 32_768)] * 2


def test_incompatible_or_oversized_shape_is_not_reused():
    assert select_shape(2000, 4) == (2048, 8192)
    assert select_shape(100, 4) == (512, 2048)  # The ratio would be 4.
    assert select_shape(2000, 5) == (2048, 10_240)  # Too many options.
    assert select_shape(2049, 2) == (8192, 16_384)  # Too many questions.
    assert select_shape(500, 10, num_splits=5000) == (512, 5120)  # Compiled for other splits.


def test_reused_shape_gives_identical_results_without_compiling(compile_events):
    key, alphas = jax.random.key(0), np.array([0.1, 0.4])
    for num_questions, num_options in (600, 4), (300, 10):
        scores, answers, mask = make_random_scores(0, num_questions, num_options)
        rankings = [rank_scores(scores, answers, mask)]
        compile_events.clear()
        (actual,) = resample_rankings(key, rankings, num_questions // 2, alphas, 2100, num_options)
    assert not compile_events
    expected = ucq_jax.resample(key, scores, answers, alphas, 64, mask=mask)
    np.testing.assert_array_equal(np.array(actual)[:, :64], expected[:2])
