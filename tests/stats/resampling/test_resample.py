import collections
import itertools
import os

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ucq_jax
from tests.reference import compute_masked_metrics, compute_split_metrics, make_random_scores
from ucq_jax.stats import conformal
from ucq_jax.stats.exact import compute_expected_metrics
from ucq_jax.stats.resampling import bands, dispatch, kernel, sharding
from ucq_jax.stats.resampling.ranking import rank_scores
from ucq_jax.stats.resampling.replay import compute_calibration_masks

KEY = jax.random.key(3)
ALPHAS = [0.01, 0.1, 0.35, 0.7, 0.99]


@pytest.fixture(params=["numpy", "compiled"])
def engine(request, monkeypatch):
    monkeypatch.setattr(dispatch, "_NUMPY_BUDGET", np.inf if request.param == "numpy" else 0)


def assert_matches_loop(scores, answers, mask, fraction, splits):
    actual = ucq_jax.resample(KEY, scores, answers, ALPHAS, 300, fraction, mask)
    for split in splits:
        replayed = ucq_jax.replay(KEY, scores, answers, ALPHAS, split, fraction, mask)
        for a, alpha in enumerate(ALPHAS):
            expected = compute_split_metrics(scores, answers, mask, replayed.calibration, alpha)
            assert tuple(part[split, a] for part in actual) == expected
            assert replayed.threshold[a] == expected[2]
            assert replayed.sets[a][~replayed.calibration].sum(1).mean() == expected[1]


@given(
    seed=st.integers(0, 10**6),
    num_questions=st.one_of(st.integers(2, 512), st.sampled_from([31, 32, 33, 511, 512])),
    num_levels=st.sampled_from([None, 1, 3, 21]),
    percent=st.integers(1, 99),
)
def test_splits_match_reference_loop(seed, num_questions, num_levels, percent):
    assert_matches_loop(
        *make_random_scores(seed, num_questions, 5, num_levels), percent / 100, [0, 37, 299]
    )


@pytest.mark.parametrize(("num_questions", "num_options"), [(5000, 4), (2048, 2), (600, 1000)])
def test_large_inputs_match_reference_loop(num_questions, num_options, engine):
    scores, answers, mask = make_random_scores(0, num_questions, num_options)
    assert_matches_loop(scores, answers, mask | (num_options == 2), 0.5, [0, 255, 256])


def test_infinite_scores_and_masked_nans(engine):
    scores, answers, mask = make_random_scores(1, 60, 5, num_levels=4)
    scores[scores == 3] = np.inf
    scores[~mask] = np.nan
    assert_matches_loop(scores, answers, mask, 0.5, range(5))


@pytest.mark.parametrize(("num_questions", "n"), [(6, 3), (7, 2), (7, 6), (35, 1), (34, 32)])
def test_every_subset_is_equally_likely(num_questions, n):
    masks = compute_calibration_masks(KEY, num_questions, n, np.arange(20_000))
    assert (masks.sum(1) == n).all()
    frequencies = np.unique(masks, axis=0, return_counts=True)[1]
    assert len(frequencies) == len(list(itertools.combinations(range(num_questions), n)))
    assert stats.chisquare(frequencies).pvalue > 1e-4


@pytest.mark.parametrize("n", [30, 250, 365])
def test_questions_and_splits_are_independent(n):
    masks = compute_calibration_masks(KEY, 500, n, np.arange(20_000))
    fraction = n / 500
    z = (masks.mean(0) - fraction) / np.sqrt(fraction * (1 - fraction) / len(masks))
    assert np.abs(z).max() < 4.5
    overlap = (masks[::2] & masks[1::2]).sum(1)
    distribution = stats.hypergeom(500, n, n)
    assert abs(overlap.mean() - distribution.mean()) < 4.5 * distribution.std() / np.sqrt(
        len(overlap)
    )
    assert abs(overlap.var() / distribution.var() - 1) < 4.5 * np.sqrt(3 / len(overlap))


def test_split_is_independent_of_padding_and_num_splits(monkeypatch):
    scores, answers, _ = make_random_scores(2, 100, 5)
    many = ucq_jax.resample(KEY, scores, answers, ALPHAS, 3000)
    monkeypatch.setattr(kernel, "get_capacity", lambda size: 2048)
    few = ucq_jax.resample(KEY, scores, answers, ALPHAS, 7)
    for long, short in zip(many, few, strict=True):
        np.testing.assert_array_equal(long[:7], short)


def test_sizes_and_fractions_share_one_compilation(monkeypatch, compile_events):
    monkeypatch.setattr(dispatch, "_NUMPY_BUDGET", 0)
    ucq_jax.resample(KEY, *make_random_scores(0, 20, 5)[:2], ALPHAS, 300)
    compile_events.clear()
    for num_questions in 50, 133, 400:
        ucq_jax.resample(
            KEY, *make_random_scores(0, num_questions, 5)[:2], ALPHAS, 300, num_questions / 1000
        )
    assert not compile_events


def test_mmlu_sized_job_compiles_only_when_repeated(monkeypatch, compile_events):
    monkeypatch.setattr(dispatch, "_numpy_work_by_shape", collections.Counter())
    scores, answers, _ = make_random_scores(0, 14_042, 4)
    alphas = np.arange(1, 20) / 20
    first = ucq_jax.resample(KEY, scores, answers, alphas, 1000)
    ucq_jax.expected(scores, answers, alphas)
    assert not compile_events
    for _ in range(5):
        later = ucq_jax.resample(KEY, scores, answers, alphas, 1000)
    assert compile_events
    np.testing.assert_array_equal(first, later)


def test_kernel_matches_vmapped_reference_on_all_splits():
    scores, answers, mask = make_random_scores(5, 200, 5, num_levels=30)
    calibration_masks = ucq_jax.split_masks(KEY, 200, 100, 300)

    def evaluate_split(calibration):
        calibration_scores = jnp.where(
            calibration, conformal.gather_true_scores(scores, answers), jnp.inf
        )
        threshold = conformal.select_kth_smallest(
            calibration_scores, conformal.compute_threshold_rank(100, 0.35)
        )
        sets = ucq_jax.prediction_sets(jnp.array(scores), threshold, mask)
        return *compute_masked_metrics(sets, answers, ~calibration), threshold

    actual = ucq_jax.resample(KEY, scores, answers, ALPHAS, 300, mask=mask)
    np.testing.assert_allclose(
        jax.jit(jax.vmap(evaluate_split))(calibration_masks), np.array(actual)[..., 2], 1e-6
    )


def assert_groups_match_loop(scores, answers, mask, groups):
    actual = ucq_jax.resample(KEY, scores, answers, ALPHAS, 40, mask=mask, groups=groups)
    for split in 0, 39:
        replayed = ucq_jax.replay(KEY, scores, answers, ALPHAS, split, mask=mask)
        miscovered = ~replayed.sets[:, np.arange(len(answers)), answers]
        members = ~replayed.calibration[:, None] & (groups[:, None] == np.arange(groups.max() + 1))
        with np.errstate(invalid="ignore"):
            expected = [
                1.0 * x @ members / members.sum(0) for x in (miscovered, replayed.sets.sum(2))
            ]
        np.testing.assert_array_equal(actual.group_miscoverage[split], expected[0])
        np.testing.assert_array_equal(actual.group_set_size[split], expected[1])


@pytest.mark.parametrize(
    ("num_questions", "num_levels"), [(2, None), (40, 3), (257, None), (512, 21)]
)
def test_group_results_match_reference_loop(num_questions, num_levels, engine):
    groups = np.random.default_rng(0).choice(7, num_questions, p=[0.02, 0.6, 0, 0.2, 0.1, 0.08, 0])
    groups[-1] = 6
    assert_groups_match_loop(
        *make_random_scores(num_questions, num_questions, 5, num_levels), groups
    )


def test_group_names_are_sorted():
    scores, answers, _ = make_random_scores(0, 30, 5)
    named, numbered = (
        ucq_jax.resample(KEY, scores, answers, ALPHAS, 9, groups=groups * 10).group_set_size
        for groups in (["law", "art", "law"], [1, 0, 1])
    )
    np.testing.assert_array_equal(named, numbered)


@pytest.mark.parametrize("num_levels", [None, 1, 21])
def test_banded_path_matches_full_sort_with_groups(num_levels, monkeypatch):
    scores, answers, mask = make_random_scores(0, 90, 20, num_levels)
    scores[~mask] = np.nan
    arguments = KEY, scores, answers, [0.1, 0.2], 64, 0.5, mask
    expected = ucq_jax.resample(*arguments, groups=answers % 2)
    monkeypatch.setattr(kernel, "_BANDED_MIN_SCORES", 0)
    monkeypatch.setattr(kernel, "rank_scores", None)
    np.testing.assert_array_equal(ucq_jax.resample(*arguments), expected[:3])
    if num_levels == 21:
        chex.assert_trees_all_equal(ucq_jax.resample(*arguments, groups=answers % 2), expected)


@pytest.mark.parametrize("alphas", [[0.6, 0.05, 0.3, 0.31, 0.0001], np.arange(1, 99) / 100])
@pytest.mark.parametrize("splits", [1, 40])
def test_banded_path_matches_full_sort_with_many_bands(alphas, splits, monkeypatch):
    scores, answers, mask = make_random_scores(1, 2000, 20, 200)
    scores[::7, 3] = -np.inf
    arguments = KEY, scores, answers, alphas, splits, 0.5, mask
    expected = ucq_jax.resample(*arguments)
    monkeypatch.setattr(kernel, "_BANDED_MIN_SCORES", 0)
    monkeypatch.setattr(kernel, "rank_scores", None)
    monkeypatch.setattr(bands, "_SCORES_PER_BLOCK", 20 * 300)
    chex.assert_trees_all_equal(ucq_jax.resample(*arguments), expected)


def test_overlapping_bands_are_merged():
    thresholds = np.array([[8, 1, 2, 5], [9, 3, 4, 5]])
    edges, band_indices = bands.find_bands(thresholds, max_bands=3)
    assert (edges.tolist(), band_indices.tolist()) == ([1, 4, 5, 5, 8, 9], [2, 0, 0, 1])
    assert bands.find_bands(thresholds, max_bands=2)[0].tolist() == [1, 9]


def test_delta_selects_pac_rank():
    scores, answers, mask = make_random_scores(0, 100, 5)
    ranking, alphas = rank_scores(scores, answers, mask), np.array([0.1])
    (result,) = kernel.resample_rankings(KEY, [ranking], 50, alphas, 2000, 5, delta=0.05)
    true_scores = conformal.gather_true_scores(scores, answers)
    for split, is_calibration in enumerate(np.asarray(ucq_jax.split_masks(KEY, 100, 50, 8))):
        sets = mask & (scores <= np.sort(true_scores[is_calibration])[48])
        assert result.set_size[split] == sets[~is_calibration].sum() / 50
    exact = compute_expected_metrics(ranking, 50, alphas, delta=0.05)
    np.testing.assert_allclose(exact.miscoverage, 1 - 49 / 51)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="Requires os.sched_setaffinity.")
def test_threads_follow_the_cpu_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert sharding.count_usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_float64_scores_stay_distinct():
    scores, answers, mask = make_random_scores(3, 200, 5)
    scores = 1 + scores * 1e-10
    assert_matches_loop(scores, answers, mask, 0.5, [0])
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_device_arrays_with_raw_key_preserve_dtype(dtype):
    scores, answers, _ = make_random_scores(4, 100, 5, num_levels=50)
    on_host = ucq_jax.resample(KEY, scores, answers, ALPHAS, 300)
    on_device = ucq_jax.resample(
        jax.random.PRNGKey(3), jnp.array(scores, dtype), jnp.array(answers), jnp.array(ALPHAS), 300
    )
    assert on_device.threshold.dtype == dtype
    for host, device in zip(on_host, on_device, strict=True):
        assert isinstance(device, jax.Array)
        np.testing.assert_array_equal(host.astype(np.float32), np.float32(device))


def test_split_masks_support_empty_and_full_calibration_sets():
    assert [ucq_jax.split_masks(KEY, 70, n, 3).sum() for n in (0, 70)] == [0, 210]


def test_fraction_is_read_exactly():
    scores, answers, _ = make_random_scores(0, 100, 5)
    assert ucq_jax.replay(KEY, scores, answers, [0.1], 0, 0.29).calibration.sum() == 29


def test_infinite_threshold_excludes_padding():
    mask = np.tile(np.arange(10) < 3, (16, 1))
    result = ucq_jax.resample(KEY, np.zeros((16, 10)), np.zeros(16, int), [0.1], 5, mask=mask)
    assert (result.threshold == np.inf).all()
    assert (result.set_size == 3).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"answers": [0, -1, 2]}, "Row 1 .* outside the range 0 to 3"),
        ({"answers": [0, 1, 7]}, "Row 2 .* outside the range 0 to 3"),
        ({"answers": [0, 1]}, "need answers of shape"),
        ({"answers": [0.5, 1, 2]}, "integer indices"),
        ({"scores": [[0] * 4, [0, np.nan, 0, 0], [0] * 4]}, "Row 1 .* NaN"),
        ({"scores": [1, 2, 3]}, "must have shape"),
        ({"scores": [["a"] * 4] * 3}, "real numbers"),
        ({"scores": np.broadcast_to(0.0, (10**6, 1000))}, "limit"),
        ({"mask": np.arange(12).reshape(3, 4) != 5}, "Row 1 .* mask excludes"),
        ({"alphas": [0.1, 1.0]}, "between 0 and 1"),
        ({"alphas": [np.nan]}, "between 0 and 1"),
        ({"alphas": []}, "alphas must be a list of 1 to 1,000"),
        ({"calibration_fraction": 1.0}, "between 0 and 1"),
        ({"scores": [[0, 1], [0], [0, 1]]}, "differ in length"),
        ({"mask": [True] * 3}, "need a mask of that shape"),
        ({"alphas": ["high"]}, "real numbers"),
        ({"groups": [0, 1]}, "one per question"),
        ({"groups": [0, -1, 1]}, "Row 1 .* group outside"),
        ({"groups": [0, 0.5, 1]}, "must be integers"),
        ({"groups": [0, 1, 10**12]}, "number of groups"),
        ({"key": 0}, "must be a JAX key"),
        ({"calibration_fraction": None}, "calibration_fraction"),
        ({"num_splits": None}, "num_splits"),
        ({"num_splits": 0}, "num_splits"),
        ({"num_splits": 10**9}, "num_splits"),
    ],
)
def test_invalid_argument_raises_input_error(overrides, message):
    valid_arguments = {
        "scores": np.zeros((3, 4)),
        "answers": [0, 1, 2],
        "alphas": [0.1],
        "num_splits": 2,
    }
    with pytest.raises(ucq_jax.InputError, match=message):
        ucq_jax.resample(**{"key": KEY} | valid_arguments | overrides)
