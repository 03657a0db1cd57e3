"""Miscoverage, set size and threshold on thousands of random splits."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from ucq_jax.stats.arrays import get_array_namespace, index_tree, put_on_device_of, stack_trees
from ucq_jax.stats.conformal import (
    compute_calibration_size,
    compute_threshold_ranks,
    gather_true_scores,
)
from ucq_jax.stats.resampling.bands import find_bands, partition_options
from ucq_jax.stats.resampling.counting import (
    PaddedRanking,
    count_chunk,
    pack_always_included,
    pad_ranking,
)
from ucq_jax.stats.resampling.dispatch import count_splits, select_report_shape
from ucq_jax.stats.resampling.ranking import Ranking, rank_flat_options, rank_scores
from ucq_jax.stats.resampling.splits import SplitSampler, build_split_sampler, get_capacity
from ucq_jax.stats.validation import (
    Alphas,
    Grouping,
    validate_alphas,
    validate_groups,
    validate_num_splits,
    validate_scores,
)

# With at least this many classes and scores, `_resample_banded` is faster than a full sort.
_BANDED_MIN_CLASSES = 16
_BANDED_MIN_SCORES = 2**20


class SplitMetrics(NamedTuple):
    """[S, A] means over the test set of each split."""

    miscoverage: np.ndarray
    set_size: np.ndarray


class ResampleResult(NamedTuple):
    """[S, A] results on the test set of each split, at each alpha."""

    miscoverage: Any
    set_size: Any
    threshold: Any


class GroupResampleResult(NamedTuple):
    """A `ResampleResult` with [S, A, G] per-group results, NaN if a group has no test question."""

    miscoverage: Any
    set_size: Any
    threshold: Any
    group_miscoverage: Any
    group_set_size: Any


def resample(
    key: jax.Array,
    scores: ArrayLike,
    answers: ArrayLike,
    alphas: Alphas,
    num_splits: int,
    calibration_fraction: float = 0.5,
    mask: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    num_groups: int | None = None,
) -> Any:
    """Runs split conformal prediction on `num_splits` uniformly random splits.

    Args:
        key: A JAX random key. Split i depends only on `key`, i, N and n.
        scores: [N, K] nonconformity scores. Higher means less plausible.
        answers: [N] indices of the correct options, from 0.
        alphas: [A] error rates.
        num_splits: S, the number of splits.
        calibration_fraction: Each split has n = floor(N * `calibration_fraction`) calibration
            questions.
        mask: [N, K] bool, false on padding.
        groups: [N] group indices from 0, or names, which are numbered in sorted order. All groups
            share each split's threshold.
        num_groups: G, by default the largest group index plus one. Required if `groups` is traced.

    Returns:
        A `ResampleResult`, or a `GroupResampleResult` if `groups` is given.
    """
    alpha_values = validate_alphas(alphas)
    values, answers, mask = validate_scores(scores, answers, mask)
    num_questions, num_options = values.shape
    grouping = None if groups is None else validate_groups(groups, num_questions, num_groups)
    results_per_split = len(alpha_values) * (grouping.num_groups if grouping else 1)
    num_splits = validate_num_splits(num_splits, results_per_split)
    n = compute_calibration_size(num_questions, calibration_fraction)
    sampler = build_split_sampler(key, num_questions, n)
    ranks = compute_threshold_ranks(n, alpha_values)

    has_many_classes = num_options >= _BANDED_MIN_CLASSES and values.size >= _BANDED_MIN_SCORES
    if has_many_classes and get_array_namespace(sampler.key, values, answers, mask) is np:
        result = _resample_banded(sampler, values, answers, mask, ranks, num_splits, grouping)
    else:
        rank_and_pad = (
            _rank_and_pad if get_array_namespace(values) is np else _rank_and_pad_on_device
        )
        ranking, padded = rank_and_pad(values, answers, mask, grouping)
        result = _resample_padded(sampler, ranking, padded, ranks, num_splits)
    return put_on_device_of(scores, result)


def resample_rankings(
    key: jax.Array,
    rankings: Sequence[Ranking],
    n: int,
    alphas: np.ndarray,
    num_splits: int,
    num_options: int,
    delta: float | None = None,
) -> Iterator[SplitMetrics]:
    """Yields the metrics of `resample` for each of `rankings`, all on the same splits.

    Args:
        rankings: The rankings of several scores of the same N x `num_options` options.
        n: The number of calibration questions.
        delta: Passed to `compute_threshold_rank`.
    """
    num_questions = len(rankings[0].questions)
    sampler = build_split_sampler(key, num_questions, n)
    ranks = compute_threshold_ranks(n, alphas, delta)
    shape = select_report_shape(num_questions, num_options, num_splits, len(rankings), len(ranks))
    padded = stack_trees([pad_ranking(ranking, *shape) for ranking in rankings])
    counts = count_splits(count_chunk, sampler, padded, ranks, num_splits, len(ranks))
    totals, num_test = (counts.num_miscovered, counts.total_set_size), num_questions - n
    for i in range(len(rankings)):
        yield SplitMetrics(*(total[:, i] / num_test for total in totals))


def _rank_and_pad(
    scores: Any, answers: Any, mask: Any, grouping: Grouping | None
) -> tuple[Ranking, PaddedRanking]:
    ranking, capacity = rank_scores(scores, answers, mask), get_capacity(len(scores))
    padded = pad_ranking(ranking, capacity, capacity * scores.shape[1], grouping)
    return ranking, stack_trees([padded])


# Without `jit`, each of its dozens of operations would be compiled and dispatched separately.
_rank_and_pad_on_device = jax.jit(_rank_and_pad)


def _resample_banded(
    sampler: SplitSampler,
    scores: np.ndarray,
    answers: np.ndarray,
    mask: np.ndarray | None,
    ranks: np.ndarray,
    num_splits: int,
    grouping: Grouping | None,
) -> Any:
    """Computes the thresholds of all splits first, and then sorts only the options in a band."""
    num_questions, num_options = scores.shape
    true_scores, capacity = gather_true_scores(scores, answers), get_capacity(num_questions)

    def resample_ranking(ranking: Ranking, padded: PaddedRanking) -> Any:
        return _resample_padded(sampler, ranking, stack_trees([padded]), ranks, num_splits)

    no_options = rank_flat_options(true_scores, true_scores[:0], np.zeros(0, np.int32))
    thresholds = resample_ranking(no_options, pad_ranking(no_options, capacity, 0)).threshold
    edges, band_indices = find_bands(thresholds, max_bands=num_options // 2)
    # The kernel adds always included options to the overall set size, but not to a group's.
    partition = partition_options(scores, mask, edges[-1:] if grouping else edges)
    ranking = rank_flat_options(true_scores, partition.scores, partition.question_indices)
    padded = pad_ranking(ranking, capacity, get_capacity(len(partition.scores)), grouping)
    if not grouping:
        counts = pack_always_included(partition.num_always_included, band_indices, capacity)
        padded = padded._replace(always_included=counts)
    return resample_ranking(ranking, padded)


def _resample_padded(
    sampler: SplitSampler, ranking: Ranking, padded: PaddedRanking, ranks: Any, num_splits: int
) -> Any:
    """Returns the result of `resample`. `padded` is `ranking`, with a leading axis of size 1."""
    counts = count_splits(count_chunk, sampler, padded, ranks, num_splits, len(ranks))
    counts = index_tree(counts, np.s_[:, 0])
    xp = get_array_namespace(counts.threshold_position)
    num_test = sampler.num_questions - sampler.num_calibration
    result = ResampleResult(
        miscoverage=counts.num_miscovered / num_test,
        set_size=counts.total_set_size / num_test,
        threshold=xp.asarray(ranking.thresholds).take(counts.threshold_position),
    )
    if counts.group_num_test is None:
        return result
    group_num_test = xp.where(counts.group_num_test > 0, counts.group_num_test, np.nan)
    return GroupResampleResult(
        *result,
        counts.group_num_miscovered / group_num_test,
        counts.group_total_set_size / group_num_test,
    )
