"""Accuracy against chance and the distribution of votes, which coverage does not reveal."""

import math

import numpy as np

from ucq_jax.analysis.scored_run import ScoredRun
from ucq_jax.records import Evidence
from ucq_jax.records.results import AccuracyRow
from ucq_jax.scoring.plausibility import compute_chance_accuracy

# Accuracy is near chance if it is under both a Cohen's kappa and a multiple of chance.
_MAX_KAPPA, _MAX_MULTIPLE_OF_CHANCE = 0.1, 2
_MIN_ACCURACY_Z_SCORE = 1.645  # One-sided, at the 5 % level.
# An option with most votes is dominant if they exceed its fraction of the answers by both margins.
_MIN_EXCESS_VOTE_SHARE, _MIN_EXCESS_Z_SCORE = 0.15, 3


def compute_accuracy_row(run: ScoredRun, corrected_run: ScoredRun | None = None) -> AccuracyRow:
    """Evaluates all questions. One without votes counts as incorrect.

    `corrected_run` is `run` after its label prior, if it has one.
    """
    statistics, evidence = run.full, run.full.evidence
    accuracy = _compute_top_accuracy(run)
    chance = float(np.mean(1 / evidence.num_options))
    if evidence.inference_config.labels:  # A model may exploit imbalanced classes without reading.
        chance = max(chance, compute_chance_accuracy(statistics.top_answers, evidence.answers))
    names, answer_counts = evidence.inference_config.option_names, np.bincount(evidence.answers)
    vote_counts = np.einsum("nk->k", evidence.counts, dtype=int)
    num_invalid = evidence.invalid.sum()
    top_option = int(vote_counts.argmax())
    vote_share = float(vote_counts[top_option] / max(vote_counts.sum(), 1))
    return AccuracyRow(
        *run.model_and_dataset,
        modal_accuracy=float(np.mean(~statistics.is_incorrect)),
        logit_accuracy=None if evidence.logits is None else accuracy,
        prior_accuracy=_compute_top_accuracy(corrected_run) if corrected_run else None,
        chance_accuracy=chance,
        near_chance=_is_near_chance(accuracy, chance, len(evidence)),
        top_option=names[top_option],
        top_vote_share=vote_share,
        top_answer_share=float(np.mean(evidence.answers == top_option)),
        top_is_dominant=vote_share > 0.5 and _has_excess_votes(evidence, top_option),
        majority_answer=names[answer_counts.argmax()],
        majority_share=float(answer_counts.max() / len(evidence)),
        invalid_share=float(num_invalid / max(num_invalid + vote_counts.sum(), 1)),
    )


def _compute_top_accuracy(run: ScoredRun) -> float:
    return float(np.mean(run.full.top_answers == run.full.evidence.answers))


def _is_near_chance(accuracy: float, chance: float, num_questions: int) -> bool:
    small_margin = min(_MAX_KAPPA * (1 - chance), (_MAX_MULTIPLE_OF_CHANCE - 1) * chance)
    standard_error = math.sqrt(chance * (1 - chance) / num_questions)
    return accuracy - chance < max(small_margin, _MIN_ACCURACY_Z_SCORE * standard_error)


def _has_excess_votes(evidence: Evidence, option: int) -> bool:
    """Tests the vote fractions of `option` against the answers, with one observation a question."""
    num_votes = evidence.counts.sum(1)
    rows = num_votes > 0
    excess = evidence.counts[rows, option] / num_votes[rows] - (evidence.answers[rows] == option)
    return bool(
        excess.mean() >= _MIN_EXCESS_VOTE_SHARE
        and excess.sum() > _MIN_EXCESS_Z_SCORE * np.linalg.norm(excess)
    )
