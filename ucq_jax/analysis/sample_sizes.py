"""Set size and AUROC as functions of the number of samples M, without further inference."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from ucq_jax.analysis.moments import compute_mean_and_std
from ucq_jax.analysis.scored_run import EvidenceStatistics, ScoredRun
from ucq_jax.analysis.splits import compute_set_sizes
from ucq_jax.inference.votes import sample_votes
from ucq_jax.prompting.rotations import allocate_samples
from ucq_jax.records import Evidence
from ucq_jax.records.method import Method
from ucq_jax.records.results import SET_SIZE_TOLERANCE, SampleSizeRow
from ucq_jax.scoring.apply import compute_scores
from ucq_jax.stats.conformal import build_sets, gather_true_scores, threshold
from ucq_jax.stats.exact import expected
from ucq_jax.stats.metrics import auroc, compute_log_softmax
from ucq_jax.stats.resampling.replay import compute_calibration_masks
from ucq_jax.stats.sampling import subsample_votes
from ucq_jax.stats.simulation.simulate import simulate

_SAMPLE_COUNTS = (1, 2, 5, 10, 20, 50, 100)
_SIMULATED_METHODS = ("frequency", "tight")  # The methods that `simulate` supports.

# The work is bounded: a large dataset is subsampled, and only a small one, whose results are
# noisier, gets the larger numbers of splits and resamples.
_MAX_QUESTIONS = 2048
_MAX_TOTAL_OPTIONS = 2**18
_SMALL_DATASET_SIZE = 512
_NUM_SPLITS_AND_RESAMPLES = {"small": (128, 8), "large": (32, 4)}


def compute_sample_size_rows(run: ScoredRun) -> Iterator[SampleSizeRow]:
    """Yields a row per M and method.

    Votes from logits are resampled for any M. Votes from replies can only be subsampled.
    """
    evidence, seed = _subsample_questions(run), run.settings.seed
    available_samples, num_questions = evidence.inference_config.samples, len(evidence)
    sample_counts = [
        m
        for m in sorted({*_SAMPLE_COUNTS, available_samples})
        if m <= available_samples or evidence.inference_config.samples_from_logits
    ]
    if len(sample_counts) < 2:
        return
    size_class = "small" if num_questions <= _SMALL_DATASET_SIZE else "large"
    num_splits, num_resamples = _NUM_SPLITS_AND_RESAMPLES[size_class]
    calibration_masks = compute_calibration_masks(
        run.key, num_questions, run.compute_calibration_size(num_questions), np.arange(num_splits)
    )
    seeds = np.random.SeedSequence(seed).generate_state(num_resamples).tolist()
    aurocs = {}
    curves: dict[str, list[tuple[float, float]]] = {method.name: [] for method in run.methods}
    vote_independent = _find_vote_independent_methods(run, evidence)
    for num_samples in sample_counts:
        resamples = [
            EvidenceStatistics(_resample_votes(evidence, num_samples, resample_seed), resample_seed)
            for resample_seed in seeds
        ]
        aurocs[num_samples] = compute_mean_and_std(
            [auroc(resample.entropy, resample.is_incorrect) for resample in resamples], ddof=1
        )
        for method in run.methods:
            curve = curves[method.name]
            if method.name in vote_independent and curve:
                point = curve[0]
            elif method.name in vote_independent:
                point = _measure_set_size(run, method, resamples[:1], calibration_masks)
            elif method.name in _SIMULATED_METHODS and _is_softmax_sampled(evidence):
                point = _simulate_set_size(run, evidence, method, num_samples, num_splits)
            else:
                point = _measure_set_size(run, method, resamples, calibration_masks)
            curve.append(point)
    for i, num_samples in enumerate(sample_counts):
        auroc_mean, auroc_std = (
            (None, None) if np.isnan(aurocs[num_samples][0]) else aurocs[num_samples]
        )
        for name, curve in curves.items():
            yield SampleSizeRow(
                *run.model_and_dataset,
                method=name,
                alpha=run.alpha,
                samples=num_samples,
                apss_mean=curve[i][0],
                apss_std=curve[i][1],
                auroc_mean=auroc_mean,
                auroc_std=auroc_std,
                questions=num_questions,
                enough=has_converged([mean for mean, _ in curve[i:]]),
            )


def has_converged(set_sizes: list[float]) -> bool:
    """Returns whether all `set_sizes`, by ascending M, are at most the last plus the tolerance."""
    return max(set_sizes) <= set_sizes[-1] * (1 + SET_SIZE_TOLERANCE)


def _subsample_questions(run: ScoredRun) -> Evidence:
    num_questions, num_options = run.evidence.counts.shape
    max_questions = min(_MAX_QUESTIONS, max(_SMALL_DATASET_SIZE, _MAX_TOTAL_OPTIONS // num_options))
    if num_questions <= max_questions:
        return run.evidence
    rng = np.random.default_rng(run.settings.seed)
    return run.evidence.take_rows(np.sort(rng.choice(num_questions, max_questions, replace=False)))


def _is_softmax_sampled(evidence: Evidence) -> bool:
    """Returns whether every question's votes are sampled from a single untruncated softmax."""
    inference_config = evidence.inference_config
    has_no_errors = evidence.error_messages is None or not any(evidence.error_messages)
    return (
        inference_config.samples_from_logits
        and inference_config.top_p == 1
        and evidence.orders is None
        and has_no_errors
    )


def _find_vote_independent_methods(run: ScoredRun, evidence: Evidence) -> set[str]:
    """Returns the names of the methods whose scores are unchanged by resampling with M = 1."""
    one_vote = _resample_votes(evidence, 1, run.settings.seed)
    return {
        method.name
        for method in run.methods
        if np.array_equal(
            _compute_score_ranks(run, evidence, method), _compute_score_ranks(run, one_vote, method)
        )
    }


def _simulate_set_size(
    run: ScoredRun, evidence: Evidence, method: Method, num_samples: int, num_splits: int
) -> tuple[float, float]:
    """Returns the mean and standard deviation of set size, with new votes for every split."""
    assert evidence.logits is not None
    result = simulate(
        run.key,
        evidence.logits,
        evidence.answers,
        [run.alpha],
        num_splits,
        num_samples=num_samples,
        temperature=evidence.inference_config.temperature,
        method=method.name,
        calibration_fraction=run.settings.calibration_fraction,
        mask=evidence.mask,
    )
    return compute_mean_and_std(np.ravel(result.set_size), ddof=1)


def _measure_set_size(
    run: ScoredRun,
    method: Method,
    resamples: list[EvidenceStatistics],
    calibration_masks: np.ndarray,
) -> tuple[float, float]:
    """Returns the mean exact set size of `resamples`, and the standard deviation over splits."""
    fraction = run.settings.calibration_fraction
    means, split_set_sizes = [], []
    for resample, resample_masks in zip(
        resamples, np.split(calibration_masks, len(resamples)), strict=True
    ):
        scores = _compute_score_ranks(run, resample.evidence, method)
        answers = resample.evidence.answers
        means.append(expected(scores, answers, run.alpha, fraction, resample.mask).set_size)
        true_scores = gather_true_scores(scores, answers)
        for calibration_mask in resample_masks:
            sets = build_sets(
                scores, threshold(true_scores[calibration_mask], run.alpha), resample.mask
            )
            split_set_sizes.append(compute_set_sizes(sets)[~calibration_mask].mean())
    return float(np.mean(means)), compute_mean_and_std(split_set_sizes, ddof=1)[1]


def _compute_score_ranks(run: ScoredRun, evidence: Evidence, method: Method) -> np.ndarray:
    scaling_params = run.scaling_params.get(method.name)
    return compute_scores(evidence, method, run.settings.seed, scaling_params).to_ranks()


def _resample_votes(evidence: Evidence, num_samples: int, seed: int) -> Evidence:
    """Returns `evidence` with `num_samples` resampled or subsampled replies per question."""
    inference_config = copy.replace(evidence.inference_config, samples=num_samples, seed=seed)
    rng = np.random.default_rng(seed)
    if _is_softmax_sampled(evidence):
        assert evidence.logits is not None
        # These votes are not stored, so they need no per-question random stream. `sample_votes`
        # provides one, and takes several times as long.
        probabilities = np.exp(compute_log_softmax(evidence.logits / inference_config.temperature))
        return copy.replace(
            evidence,
            inference_config=inference_config,
            counts=rng.multinomial(num_samples, probabilities),
        )
    if inference_config.samples_from_logits:
        return sample_votes(evidence, inference_config)
    return _subsample_replies(
        rng, copy.replace(evidence, inference_config=inference_config), evidence.samples
    )


def _subsample_replies(
    rng: np.random.Generator, evidence: Evidence, num_available: np.ndarray
) -> Evidence:
    """Subsamples each question's [N] `num_available` replies to `inference_config.samples`."""
    num_requested = np.minimum(evidence.inference_config.samples, num_available)
    if evidence.orders is None or evidence.order_counts is None:
        order_counts = None
        counts = _subsample_rows(rng, evidence.counts, num_available, num_requested)
    else:  # A smaller run would also allocate its samples evenly over the orders.
        samples_per_order = (
            allocate_samples(evidence.orders, int(m.max())) for m in (num_available, num_requested)
        )
        order_counts = _subsample_rows(rng, evidence.order_counts, *samples_per_order)
        counts = order_counts.sum(1)
    invalid = num_requested - counts.sum(1)
    return copy.replace(evidence, counts=counts, order_counts=order_counts, invalid=invalid)


def _subsample_rows(
    rng: np.random.Generator, counts: np.ndarray, num_available: Any, num_requested: Any
) -> np.ndarray:
    """Subsamples [..., K] `counts`, with `num_available` and `num_requested` given per row."""
    rows = counts.reshape(-1, counts.shape[-1])
    return subsample_votes(rng, rows, num_available.ravel(), num_requested.ravel()).reshape(
        counts.shape
    )
