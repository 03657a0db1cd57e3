"""The paper's main table: miscoverage and set size over random splits."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ucq_jax.analysis.moments import compute_mean_and_std
from ucq_jax.analysis.scored_run import ScoredRun
from ucq_jax.records.results import POOLED_SUBJECT, CoverageRow
from ucq_jax.stats.conformal import compute_min_calibration_size, gather_true_scores
from ucq_jax.stats.exact import compute_expected_metrics
from ucq_jax.stats.resampling.kernel import SplitMetrics, resample_rankings
from ucq_jax.stats.resampling.mondrian import resample_mondrian
from ucq_jax.stats.resampling.ranking import Ranking, rank_options


class _MethodMetrics(NamedTuple):
    """One method's [S, A] metrics on the sampled splits, and its [A] exact means where defined."""

    miscoverage: np.ndarray
    set_size: np.ndarray
    exact: dict[str, list[float]] | dict[str, list[None]]


def compute_coverage_rows(run: ScoredRun, subject: str = POOLED_SUBJECT) -> Iterator[CoverageRow]:
    """Yields a row per method and alpha, from splits of `subject` or of the pooled questions."""
    settings = run.settings
    rows = slice(None) if subject == POOLED_SUBJECT else run.evaluation.subject_rows[subject]
    num_questions = len(run.evidence.answers[rows])
    if num_questions < 2:
        return
    alphas, num_calibration = np.sort(settings.alphas), run.compute_calibration_size(num_questions)
    min_calibration_sizes = [
        compute_min_calibration_size(alpha, settings.delta) for alpha in alphas.tolist()
    ]
    if run.categories is not None and np.ptp(run.categories[rows]):
        method_metrics = _evaluate_mondrian_thresholds(run, rows, alphas)
    else:
        rankings = run.rankings if subject == POOLED_SUBJECT else run.compute_rankings(rows)
        method_metrics = _evaluate_single_threshold(run, rows, rankings, num_calibration, alphas)
    for method, metrics in zip(run.scores, method_metrics, strict=True):
        emr_mean, emr_std = compute_mean_and_std(metrics.miscoverage, ddof=0)
        apss_mean, apss_std = compute_mean_and_std(metrics.set_size, ddof=0)
        for i, alpha in enumerate(alphas.tolist()):
            yield CoverageRow(
                *run.model_and_dataset,
                subject=subject,
                method=method,
                alpha=alpha,
                questions=num_questions,
                splits=settings.splits,
                emr_mean=emr_mean[i],
                emr_std=emr_std[i],
                apss_mean=apss_mean[i],
                apss_std=apss_std[i],
                emr_exact=metrics.exact["miscoverage"][i],
                apss_exact=metrics.exact["set_size"][i],
                empty_exact=metrics.exact["empty"][i],
                calibration_questions=num_calibration,
                calibration_needed=min_calibration_sizes[i],
            )


def resample_with_categories(
    run: ScoredRun, rows: np.ndarray | slice, alphas: np.ndarray, num_splits: int
) -> dict[str, SplitMetrics]:
    """Returns each method's metrics on `rows`, with one threshold per Mondrian category."""
    assert run.categories is not None
    answers = run.evidence.answers[rows]
    results = resample_mondrian(
        run.key,
        [scores[rows] for scores in run.scores.values()],
        answers,
        run.evaluation.mask[rows],
        run.categories[rows],
        run.compute_calibration_size(len(answers)),
        alphas,
        num_splits,
        run.settings.delta,
    )
    return dict(zip(run.scores, results, strict=True))


def _evaluate_mondrian_thresholds(
    run: ScoredRun, rows: np.ndarray | slice, alphas: np.ndarray
) -> Iterator[_MethodMetrics]:
    """Yields metrics without exact means, because category sizes vary between splits."""
    no_exact_means = dict.fromkeys(["miscoverage", "set_size", "empty"], [None] * len(alphas))
    for result in resample_with_categories(run, rows, alphas, run.settings.splits).values():
        yield _MethodMetrics(*result, exact=no_exact_means)


def _evaluate_single_threshold(
    run: ScoredRun,
    rows: np.ndarray | slice,
    rankings: dict[str, Ranking],
    num_calibration: int,
    alphas: np.ndarray,
) -> Iterator[_MethodMetrics]:
    answers, mask = run.evidence.answers[rows], run.evaluation.mask[rows]
    num_splits, delta = run.settings.splits, run.settings.delta
    results = resample_rankings(
        run.key, [*rankings.values()], num_calibration, alphas, num_splits, mask.shape[1], delta
    )
    for (method, ranking), result in zip(rankings.items(), results, strict=True):
        means = compute_expected_metrics(ranking, num_calibration, alphas, delta)
        best_option_ranking = _rank_best_options(run.scores[method][rows], answers, mask)
        nonempty_fraction = compute_expected_metrics(
            best_option_ranking, num_calibration, alphas, delta
        ).set_size
        exact = {
            "miscoverage": means.miscoverage.tolist(),
            "set_size": means.set_size.tolist(),
            # Adding 0.0 converts -0.0 to 0.0.
            "empty": (np.round(1 - nonempty_fraction, 9).clip(0) + 0.0).tolist(),
        }
        yield _MethodMetrics(*result, exact)


def _rank_best_options(scores: np.ndarray, answers: np.ndarray, mask: np.ndarray) -> Ranking:
    """Ranks only each question's lowest-scoring option: a set is nonempty if it contains that."""
    min_scores = np.where(mask, scores, np.inf).min(1, keepdims=True)
    return rank_options(gather_true_scores(scores, answers), min_scores, None)
