"""Split conformal prediction for one split: the rank, thresholds, sets and p-values.

This is the reference implementation. The rest of this package repeats it faster over many splits,
and is tested against it. Ranks use exact Python arithmetic, and the single-threshold array
functions can be batched with `vmap`.
"""

import functools
import math
from fractions import Fraction
from typing import Any, NamedTuple

import chex
import numpy as np
from jax.typing import ArrayLike

from ucq_jax.errors import InputError
from ucq_jax.stats.arrays import Array, get_array_namespace
from ucq_jax.stats.boundary import compute_min_sample_size
from ucq_jax.stats.validation import (
    raise_on_invalid_rows,
    validate_fraction,
    validate_mask,
    validate_real_array,
)
lazy from ucq_jax.stats.bounds import compute_pac_rank  # Imports SciPy, which only `delta` needs.

_ROUNDING_TOLERANCE = 2.0**-52  # The maximum float64 rounding error of a value such as 1 - 0.9.


@functools.lru_cache(maxsize=4096)
def to_fraction(value: float) -> Fraction:
    """Returns the fraction that `value` approximates, so that `1 - 0.9` gives exactly 1/10."""
    fraction = Fraction(value).limit_denominator(10**6)
    if 0 < fraction < 1 and abs(fraction - Fraction(value)) <= _ROUNDING_TOLERANCE:
        return fraction
    return Fraction(str(value))


def compute_conformal_rank(n: int, alpha: float) -> int:
    """Returns k = ceil((n + 1)(1 - alpha)); n + 1 means an infinite threshold.

    The paper prints a floor (its Eq. 5 and 9), which covers only 0.882 at n = 50, alpha 0.1.
    """
    # In floats, 10 * (1 - 0.7) exceeds 3 and would round up to 4.
    numerator, denominator = to_fraction(validate_fraction(alpha, "alpha")).as_integer_ratio()
    return int(n) + 1 - (int(n) + 1) * numerator // denominator


def compute_threshold_rank(n: int, alpha: float, delta: float | None = None) -> int:
    """Returns the rank of the threshold among `n` calibration scores; n + 1 means infinite.

    With `delta`, the rank is increased until coverage, conditional on the calibration set, is at
    least 1 - `alpha` with probability 1 - `delta`.
    """
    rank = compute_conformal_rank(n, alpha)
    if delta is None:
        return rank
    return max(
        rank,
        compute_pac_rank(n, validate_fraction(alpha, "alpha"), validate_fraction(delta, "delta")),
    )


def compute_threshold_ranks(n: int, alphas: np.ndarray, delta: float | None = None) -> np.ndarray:
    """Returns the [A] results of `compute_threshold_rank` for `alphas`."""
    return np.array([compute_threshold_rank(n, alpha, delta) for alpha in alphas], np.int32)


def compute_min_calibration_size(alpha: float, delta: float | None = None) -> int:
    """Returns the smallest n that has a finite threshold, and so can exclude an option."""
    marginal_size = math.ceil(1 / to_fraction(validate_fraction(alpha, "alpha"))) - 1
    if delta is None:
        return marginal_size
    # The largest of n scores undercovers with probability (1 - alpha) ** n.
    return max(marginal_size, compute_min_sample_size(alpha, delta))


def compute_calibration_size(num_questions: int, fraction: float) -> int:
    """Returns n = floor(N * fraction), in exact arithmetic."""
    return math.floor(
        num_questions * to_fraction(validate_fraction(fraction, "calibration_fraction"))
    )


def gather_true_scores(scores: Any, answers: Any) -> Any:
    """Returns the [N] entries of the correct options, from [N, K] scores and [N] answers."""
    chex.assert_equal_shape_prefix([scores, answers], 1)
    return get_array_namespace(scores, answers).asarray(scores)[np.arange(len(answers)), answers]


def append_infinity(scores: Any) -> Any:
    """Appends infinity to [n] scores. Integers become floats; other dtypes are preserved."""
    xp = get_array_namespace(scores)
    dtype = float if scores.dtype.kind in "iub" else scores.dtype
    return xp.append(scores.astype(dtype), xp.asarray(np.inf, dtype))


def select_kth_smallest(scores: Any, rank: Any) -> Any:
    """Returns the rank-th smallest of [n] scores, counting from 1, or infinity for rank n + 1."""
    chex.assert_rank(scores, 1)
    xp = get_array_namespace(scores, rank)
    return append_infinity(xp.sort(scores))[rank - 1]


def threshold(scores: ArrayLike, alpha: float) -> Array:
    """Returns the k-th smallest score, or infinity if k > n; sets include scores up to it.

    Args:
        scores: [n] calibration scores of the true answers; higher means less plausible.
        alpha: The error rate. Static under `jit`.
    """
    calibration = _validate_calibration_scores(scores, "scores")
    return select_kth_smallest(calibration, compute_threshold_rank(len(calibration), alpha))


def assign_categories(subject_indices: np.ndarray, num_classes: int) -> np.ndarray:
    """Returns the [N, num_classes] Mondrian categories: subject_index * num_classes + class.

    Args:
        subject_indices: [N] the index of each question's subject, or zeros to pool the subjects.
        num_classes: K for a threshold per class, or 1 to pool the classes. In both cases the
            result broadcasts to [N, K].
    """
    return subject_indices[:, None] * num_classes + np.arange(num_classes)


class CategoryThresholds(NamedTuple):
    """The thresholds of C categories on S calibration sets.

    Attributes:
        num_questions: [S, C] n, the number of calibration questions in the category.
        ranks: [S, C] k, from `compute_threshold_rank`.
        rows: [S, C] a question whose true score is the threshold, or -1 if it is infinite (k > n).
    """

    num_questions: np.ndarray
    ranks: np.ndarray
    rows: np.ndarray


def select_category_thresholds(
    true_scores: np.ndarray,
    true_categories: np.ndarray,
    num_categories: int,
    calibration_masks: np.ndarray,
    alpha: float,
    delta: float | None = None,
    score_order: np.ndarray | None = None,
) -> CategoryThresholds:
    """Selects the k-th smallest calibration score of each category, with one sort for all splits.

    Args:
        true_scores: [N] scores of the correct options.
        true_categories: [N] categories of the correct options, each below `num_categories`.
        num_categories: C. A category without calibration questions has an infinite threshold.
        calibration_masks: [S, N] bool, the questions of each calibration set.
        alpha: The target miscoverage.
        delta: As in `compute_threshold_rank`.
        score_order: [N] indices that sort `true_scores`, if the caller has already computed them.
    """
    order = np.argsort(true_scores) if score_order is None else score_order
    category_starts = np.array([0, len(order)])
    if num_categories > 1:
        order = order[np.argsort(true_categories[order], kind="stable")]
        category_starts = true_categories[order].searchsorted(np.arange(num_categories + 1))
    compute_rank = functools.cache(lambda n: compute_threshold_rank(n, alpha, delta))
    num_questions, ranks, rows = np.full((3, len(calibration_masks), num_categories), -1)
    for split, calibration_mask in enumerate(calibration_masks):
        indices = np.flatnonzero(calibration_mask[order])  # Sorted by category, then by score.
        offsets = indices.searchsorted(category_starts)
        num_questions[split] = np.diff(offsets)
        ranks[split] = [compute_rank(n) for n in num_questions[split].tolist()]
        is_finite = ranks[split] <= num_questions[split]
        rows[split, is_finite] = order[indices[(offsets[:-1] + ranks[split] - 1)[is_finite]]]
    return CategoryThresholds(num_questions, ranks, rows)


def prediction_sets(
    scores: ArrayLike, threshold: ArrayLike, mask: ArrayLike | None = None
) -> Array:
    """Returns [N, K] bool: the unmasked options whose score is at most the threshold.

    Args:
        scores: [N, K], or [K] for one question.
        threshold: A scalar, [K] with one per class, or [N, 1] with one per question.
        mask: The same shape as `scores`, false for padding.
    """
    values = validate_real_array(scores, "scores")
    thresholds = validate_real_array(threshold, "threshold")
    sizes = zip(thresholds.shape[::-1], values.shape[::-1], strict=False)
    if thresholds.ndim > values.ndim or any(
        size not in (1, score_size) for size, score_size in sizes
    ):
        raise InputError(
            f"threshold of shape {thresholds.shape} does not broadcast to scores of shape "
            f"{values.shape}. Pass a scalar, one threshold per class, or one per question."
        )
    option_mask = validate_mask(mask, values.shape)
    raise_on_invalid_rows(thresholds != thresholds, "of the threshold is NaN")
    is_nan = values != values
    raise_on_invalid_rows(
        is_nan if option_mask is None else is_nan & option_mask, "has a NaN score"
    )
    if isinstance(threshold, float | int):  # A Python scalar takes the dtype of `scores`.
        thresholds = threshold
    return build_sets(values, thresholds, option_mask)


def build_sets(scores: Any, threshold: Any, mask: Any = None) -> Any:
    """Computes `prediction_sets` without input validation, for loops over splits."""
    sets = scores <= threshold
    return sets if mask is None else sets & mask


def p_values(
    calibration_scores: ArrayLike, scores: ArrayLike, lots: ArrayLike | None = None
) -> Array:
    """Returns each option's conformal p-value. The set at alpha is the options with p > alpha.

    p = (1 + number of calibration scores at least as high) / (n + 1). It is rounded down in its
    last digits, so that a p-value of 0.1 does not exceed an alpha written as `1 - 0.9`.

    Args:
        calibration_scores: [n] scores of the true answers.
        scores: [N, K] or [N] scores of new questions. The result has the same shape.
        lots: [N] uniform variates that break ties, which makes a true answer's p-value exactly
            uniform.
    """
    calibration = _validate_calibration_scores(calibration_scores, "calibration_scores")
    test_scores = validate_real_array(scores, "scores")
    raise_on_invalid_rows(test_scores != test_scores, "has a NaN score")
    tie_weights = 1 if lots is None else validate_uniforms(lots, test_scores.shape)
    xp = get_array_namespace(calibration, test_scores, tie_weights)
    calibration = xp.sort(calibration)
    num_less = xp.searchsorted(calibration, test_scores, "left")
    num_less_equal = xp.searchsorted(calibration, test_scores, "right")
    num_greater = len(calibration) - num_less_equal
    num_tied = num_less_equal - num_less + 1  # A test score also ties with itself.
    p = (num_greater + tie_weights * num_tied) / (len(calibration) + 1)
    rounded_down = p * (1 - 2 * xp.finfo(p.dtype).eps) - 2 * _ROUNDING_TOLERANCE
    return xp.where(p < 1, xp.maximum(rounded_down, 0), p)


def validate_uniforms(lots: ArrayLike, shape: tuple[int, ...]) -> Any:
    """Validates [N] uniform variates `lots`, and reshapes them to broadcast to `shape`."""
    uniforms = validate_real_array(lots, "lots")
    if uniforms.shape != shape[:1]:
        raise InputError(
            f"Values of shape {shape} need lots of shape {shape[:1]}, not {uniforms.shape}."
        )
    raise_on_invalid_rows(~((uniforms >= 0) & (uniforms <= 1)), "of lots is outside 0 to 1")
    return uniforms.reshape(shape[:1] + (1,) * (len(shape) - 1))


def _validate_calibration_scores(scores: ArrayLike, name: str) -> Any:
    calibration = validate_real_array(scores, name)
    if calibration.ndim != 1:
        raise InputError(
            f"{name} must have shape [n], one score per question, not {calibration.shape}."
        )
    raise_on_invalid_rows(calibration != calibration, "has a NaN calibration score")
    return calibration
