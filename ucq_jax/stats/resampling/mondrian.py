"""Mondrian conformal prediction over random splits: one threshold for each category.

Questions and options are sorted by category, and then by score. Each category is then a contiguous
range of bits, within which the threshold is selected and the sets are counted as in counting.py.

Shapes: C categories, A alphas, S splits.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ucq_jax.stats.arrays import get_array_namespace, get_at, map_rows, stack_trees
from ucq_jax.stats.conformal import compute_threshold_ranks, gather_true_scores
from ucq_jax.stats.resampling import bits
from ucq_jax.stats.resampling.counting import PaddedRanking, pad_ranking
from ucq_jax.stats.resampling.dispatch import count_splits, get_report_capacity
from ucq_jax.stats.resampling.kernel import SplitMetrics
from ucq_jax.stats.resampling.ranking import rank_scores
from ucq_jax.stats.resampling.splits import SplitSampler, build_split_sampler, sample_splits

_SPLITS_PER_BATCH = 256  # In `_find_calibration_sizes`.


class _CategoryTables(NamedTuple):
    """The per-category tables, which are the same for all scores of the same options.

    Attributes:
        question_offsets: [C + 1, 1] the start of each category among the sorted questions.
        option_offsets: [C + 1, 1] the start of each category among the sorted options.
        ranks: [A, sizes] the threshold's rank for each number of calibration questions.
    """

    question_offsets: Any
    option_offsets: Any
    ranks: Any


def resample_mondrian(
    key: jax.Array,
    scores: Sequence[np.ndarray],
    answers: np.ndarray,
    mask: np.ndarray,
    categories: np.ndarray,
    n: int,
    alphas: np.ndarray,
    num_splits: int,
    delta: float | None = None,
) -> Iterator[SplitMetrics]:
    """Yields the metrics of each [N, K] array in `scores`, on the splits of `resample`.

    A calibration question belongs to the category of its correct option. A category with too few
    calibration questions has an infinite threshold.

    Args:
        categories: [N, K] integers: the category whose threshold applies to each option.
        n: The number of calibration questions.
        delta: Passed to `compute_threshold_rank` for each category.
    """
    num_questions, num_options = mask.shape
    sampler = build_split_sampler(key, num_questions, n)
    capacity = get_report_capacity(num_questions, num_splits)
    category_ids = np.unique(categories, return_inverse=True)[1].reshape(mask.shape)
    num_categories = int(category_ids.max()) + 1

    def compute_offsets(ids: np.ndarray) -> np.ndarray:
        sizes = np.bincount(ids, minlength=num_categories)
        return np.append(0, sizes.cumsum()).astype(np.int32)[:, None]

    def rank_by_category(values: np.ndarray) -> PaddedRanking:
        dense_ranks = np.unique(values, return_inverse=True)[1].reshape(mask.shape)
        ranking = rank_scores(category_ids * values.size + dense_ranks, answers, mask)
        return pad_ranking(ranking, capacity, capacity * num_options)

    rankings = stack_trees([rank_by_category(values) for values in scores])
    offsets = compute_offsets(gather_true_scores(category_ids, answers))
    ranks = np.zeros((len(alphas), capacity + 1), np.int32)
    for size in _find_calibration_sizes(sampler, rankings.question_indices[0], offsets, num_splits):
        ranks[:, size] = compute_threshold_ranks(size, alphas, delta)
    tables = _CategoryTables(offsets, compute_offsets(category_ids[mask]), ranks)
    num_covered, total_set_size = count_splits(
        _count_chunk, sampler, rankings, tables, num_splits, num_categories * len(alphas)
    )
    num_test = num_questions - n
    for i in range(len(scores)):
        yield SplitMetrics(
            (num_test - num_covered[:, i]) / num_test, total_set_size[:, i] / num_test
        )


def _find_calibration_sizes(
    sampler: SplitSampler, question_indices: np.ndarray, offsets: np.ndarray, num_splits: int
) -> list[int]:
    """Returns the numbers of calibration questions that occur in any category and split.

    Ranks are computed only for these sizes, because a rank with `delta` is expensive.
    """
    occurs = np.zeros(len(question_indices) + 1, bool)
    num_words = len(question_indices) // bits.WORD_BITS
    for start in range(0, num_splits, _SPLITS_PER_BATCH):
        calibration = sample_splits(sampler, np.arange(start, start + _SPLITS_PER_BATCH), num_words)
        transposed = bits.transpose_bits(calibration)
        num_before = _permute_and_count(transposed, question_indices, offsets)[2]
        occurs[np.diff(num_before, axis=0)] = True
    return np.flatnonzero(occurs).tolist()


def _permute_and_count(transposed: Any, order: Any, offsets: Any) -> tuple[Any, Any, Any]:
    """Returns the bitsets in `order`, their prefix sums, and the set bits before `offsets`."""
    words = bits.permute_bits(transposed, order)
    prefix_sums = bits.compute_prefix_sums(bits.count_bits(words))
    offsets = get_array_namespace(words).broadcast_to(offsets, (len(offsets), words.shape[1]))
    return words, prefix_sums, bits.count_before(words, prefix_sums, offsets)


def _count_chunk(
    sampler: SplitSampler, rankings: PaddedRanking, tables: _CategoryTables, split_indices: Any
) -> Any:
    """Returns the number of covered test questions and the total set size, each [S, scores, A]."""
    xp = get_array_namespace(sampler.key, split_indices)
    num_words = rankings.question_indices.shape[1] // bits.WORD_BITS
    transposed = bits.transpose_bits(sample_splits(sampler, split_indices, num_words))
    question_offsets, option_offsets, rank_table = tables

    def count_score(ranking: PaddedRanking) -> Any:
        words, prefix_sums, num_before = _permute_and_count(
            transposed, ranking.question_indices, question_offsets
        )
        num_calibration = xp.diff(num_before, axis=0)
        count_options = bits.build_prefix_counter(transposed, ranking.option_question_indices)
        option_starts = xp.broadcast_to(option_offsets[:-1], num_calibration.shape)
        # The test questions and test options in the preceding categories.
        num_prior_questions = question_offsets[:-1] - num_before[:-1]
        num_prior_options = option_starts - count_options(option_starts)

        def count_alpha(ranks: Any) -> Any:
            rank = get_at(ranks, num_calibration)
            position = bits.select_bit(words, prefix_sums, num_before[:-1] + rank)
            is_finite = rank <= num_calibration
            question_stop = xp.where(
                is_finite, get_at(ranking.num_covered, position), question_offsets[1:]
            )
            option_stop = xp.where(
                is_finite, get_at(ranking.num_included, position), option_offsets[1:]
            )
            num_test = question_stop - bits.count_before(words, prefix_sums, question_stop)
            return (
                (num_test - num_prior_questions).sum(0),
                (option_stop - count_options(option_stop) - num_prior_options).sum(0),
            )

        return map_rows(count_alpha, rank_table)

    return jax.tree.map(lambda x: xp.moveaxis(x, -1, 0), map_rows(count_score, rankings))
