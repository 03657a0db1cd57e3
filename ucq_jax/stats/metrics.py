"""Entropy, and metrics of how well an uncertainty separates incorrect from correct answers."""

from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from ucq_jax.errors import InputError
from ucq_jax.stats.arrays import Array, get_array_namespace
from ucq_jax.stats.comparison import (
    MAX_BOOTSTRAP_BLOCKS,
    NUM_BOOTSTRAP_RESAMPLES,
    count_resampled_blocks,
)
from ucq_jax.stats.validation import raise_on_invalid_rows, validate_real_array

_NUM_RANK_BINS = 256  # The AUROC bootstrap quantizes the uncertainties' ranks to this many bins.


def entropy(counts: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """Returns -sum f log f in nats for the frequencies f of each row, or log K for a row of zeros.

    Args:
        counts: [N, K] vote counts or probabilities.
        mask: [N, K] bool, false on padding. It only determines K for a row of zeros.
    """
    values = validate_real_array(counts, "counts")
    if not values.ndim or not values.shape[-1]:
        raise InputError(f"counts must have shape [questions, options], not {values.shape}.")
    is_valid = True if mask is None else validate_real_array(mask, "mask")
    if np.shape(is_valid) not in ((), values.shape, values.shape[-1:]):
        raise InputError(
            f"mask must have the shape of counts, {values.shape}, not {np.shape(is_valid)}."
        )
    xp = get_array_namespace(values, is_valid)
    raise_on_invalid_rows(
        ~(xp.isfinite(values) & (values >= 0)), "has a negative, infinite or NaN count"
    )
    values = values.astype(float)
    has_no_votes = _sum_in_order(values)[..., None] == 0
    # A sorted, sequential sum makes rows that differ only in order or padding tie exactly.
    weights = xp.sort(xp.where(has_no_votes, is_valid, values))
    frequencies = weights / _sum_in_order(weights)[..., None]
    return 0 - _sum_in_order(frequencies * xp.log(xp.where(frequencies > 0, frequencies, 1)))


def _sum_in_order(values: Any) -> Any:
    """Sums the last axis from left to right."""
    # NumPy is slow along short rows.
    if get_array_namespace(values) is np and values.shape[-1] <= 16:
        return sum(np.moveaxis(values, -1, 0))
    return values.cumsum(-1)[..., -1]


def compute_vote_entropy(counts: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns `entropy` rounded to 12 decimals, so that a saved value is equal on any machine."""
    return np.round(np.asarray(entropy(counts, mask)), 12)


def compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    """Returns [N, K] float64 log-probabilities, which stay distinct for probabilities near 1."""
    shifted = logits - logits.max(1, keepdims=True)
    non_max_mass = np.exp(np.sort(shifted)[:, :-1]).cumsum(1)[:, -1:]
    return shifted - np.log1p(non_max_mass)


def auroc(uncertainty: ArrayLike, wrong: ArrayLike) -> Array:
    """Returns the probability that an incorrect answer is more uncertain than a correct one.

    Ties count as one half. The result is NaN if all answers are correct, or all incorrect.

    Args:
        uncertainty: [N] values, such as entropies.
        wrong: [N] bool, true where the answer is incorrect.
    """
    values, is_incorrect = _validate_outcomes(uncertainty, wrong)
    xp = get_array_namespace(values, is_incorrect)
    order = xp.argsort(values)
    ascending, is_incorrect = xp.asarray(values)[order], xp.asarray(is_incorrect)[order]
    cumulative_correct = xp.append(0, (~is_incorrect).cumsum()).astype(float)
    # A question is concordant with the correct answers below its tie, and half of those in it.
    tie_starts = xp.searchsorted(ascending, ascending)
    tie_ends = xp.searchsorted(ascending, ascending, "right")
    num_concordant = (cumulative_correct[tie_starts] + cumulative_correct[tie_ends]) / 2
    with np.errstate(invalid="ignore"):
        return (num_concordant * is_incorrect).sum() / (is_incorrect.sum() * cumulative_correct[-1])


def bootstrap_auroc_difference(
    rng: np.random.Generator, first: np.ndarray, second: np.ndarray, is_incorrect: np.ndarray
) -> tuple[float, float]:
    """Returns a 95 % percentile interval of AUROC(`first`) - AUROC(`second`).

    The bootstrap is paired: both [N] uncertainties are evaluated on the same resamples. A resample
    with no incorrect or no correct answer has no AUROC, and is dropped.

    An AUROC counts pairs of questions, so a resample only reweights a table of pairs. Up to 256
    questions, this is the standard bootstrap. More questions are partitioned at random into 256
    blocks, which are the units of resampling, so a resample's cost does not grow with N.
    """
    num_blocks = min(len(is_incorrect), MAX_BOOTSTRAP_BLOCKS)
    block_ids = rng.permutation(len(is_incorrect)) % num_blocks
    shape = NUM_BOOTSTRAP_RESAMPLES, num_blocks
    sampled_blocks = rng.integers(num_blocks, size=shape, dtype=np.uint16)
    weights = count_resampled_blocks(sampled_blocks).astype(np.float32)
    first_pairs = _count_concordant_pairs(first, is_incorrect, block_ids, num_blocks)
    pair_excess = first_pairs - _count_concordant_pairs(second, is_incorrect, block_ids, num_blocks)
    num_incorrect = np.bincount(block_ids, is_incorrect)
    num_correct = np.bincount(block_ids, ~is_incorrect)
    num_pairs = (weights @ num_incorrect) * (weights @ num_correct)
    has_pairs = num_pairs > 0
    differences = ((weights @ pair_excess) * weights).sum(1)[has_pairs] / num_pairs[has_pairs]
    # Correct for the bias that binning the uncertainties adds to the point estimate.
    binned_difference = pair_excess.sum(dtype=float) / (num_incorrect.sum() * num_correct.sum())
    correction = auroc(first, is_incorrect) - auroc(second, is_incorrect) - binned_difference
    low, high = np.percentile(differences, [2.5, 97.5]) + correction
    return float(low), float(high)


def _count_concordant_pairs(
    uncertainty: np.ndarray, is_incorrect: np.ndarray, block_ids: np.ndarray, num_blocks: int
) -> np.ndarray:
    """Returns [blocks, blocks] counts of concordant pairs of an incorrect and a correct answer.

    Entry (i, j) counts the pairs in which the incorrect answer, from block i, is more uncertain
    than the correct answer, from block j. Ranks in the same one of `_NUM_RANK_BINS` bins are tied.
    """
    _, tie_ids, tie_sizes = np.unique(uncertainty, return_inverse=True, return_counts=True)
    midranks = tie_sizes.cumsum() - (tie_sizes + 1) // 2
    rank_bins = (midranks * _NUM_RANK_BINS // len(is_incorrect))[tie_ids]
    flat_indices = (is_incorrect * _NUM_RANK_BINS + rank_bins) * num_blocks + block_ids
    counts = np.bincount(flat_indices, minlength=2 * _NUM_RANK_BINS * num_blocks).astype(np.float32)
    correct_counts, incorrect_counts = counts.reshape(2, _NUM_RANK_BINS, num_blocks)
    return incorrect_counts.T @ (correct_counts.cumsum(0) - correct_counts / 2)


def _validate_outcomes(uncertainty: ArrayLike, wrong: ArrayLike) -> tuple[Any, Any]:
    """Returns `uncertainty` as [N] real numbers and `wrong` as [N] bool."""
    values = validate_real_array(uncertainty, "uncertainty")
    is_incorrect = validate_real_array(wrong, "wrong")
    if values.ndim != 1 or values.shape != is_incorrect.shape:
        raise InputError(
            "uncertainty and wrong must be one-dimensional and have the same length, "
            f"but their shapes are {values.shape} and {is_incorrect.shape}."
        )
    raise_on_invalid_rows(values != values, "has a NaN uncertainty")
    raise_on_invalid_rows(
        (is_incorrect != 0) & (is_incorrect != 1), "of `wrong` is neither true nor false"
    )
    return values, is_incorrect.astype(bool)


class RiskCoverage(NamedTuple):
    """The risk-coverage curve, with one point for each distinct uncertainty.

    Attributes:
        cutoff: The distinct uncertainties, ascending.
        answered: The fraction of all questions whose uncertainty is at most `cutoff`.
        error: The fraction of those questions whose answer is incorrect.
    """

    cutoff: np.ndarray
    answered: np.ndarray
    error: np.ndarray


def risk_coverage(uncertainty: ArrayLike, wrong: ArrayLike) -> RiskCoverage:
    """Returns the risk-coverage curve. Tied questions share a point, as no cutoff divides them."""
    values, is_incorrect = _validate_outcomes(uncertainty, wrong)
    cutoffs, tie_ids = np.unique(values, return_inverse=True)
    num_answered = np.bincount(tie_ids).cumsum()
    num_errors = np.bincount(tie_ids, is_incorrect).cumsum()
    return RiskCoverage(cutoffs, num_answered / len(tie_ids), num_errors / num_answered)
