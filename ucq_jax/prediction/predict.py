"""Applies a `CalibrationState` to evidence: each question's set, answer and abstention reason."""

import itertools
import logging
from collections.abc import Mapping, Sequence

import numpy as np

from ucq_jax.prediction.duplicates import prepare_new_rows, simulate_votes
from ucq_jax.prediction.row_scores import NO_ANSWER, RowScores, score_rows
from ucq_jax.prediction.validation import has_vote_deficit, needs_vote_sampling
from ucq_jax.records import UNLABELED, Evidence
from ucq_jax.records.calibration import CalibrationState, Threshold
from ucq_jax.records.method import Method
from ucq_jax.records.prediction import Evaluation, Prediction
from ucq_jax.records.subjects import normalize_subject
from ucq_jax.stats.bounds import compute_binomial_interval
from ucq_jax.stats.conformal import compute_min_calibration_size
from ucq_jax.stats.scores import Scores

_LOG = logging.getLogger(__name__)
_TIE_BREAK_REASON = "the other options only tie with the threshold, and a tie-break included them"
_CUTOFF_DECIMALS = 9  # Of `compute_uncertainty`. Format version 2 stored 12.


def compute_prediction_columns(
    state: CalibrationState, method: Method, evidence: Evidence, logged_warnings: set[str]
) -> dict[str, np.ndarray]:
    """Returns an [N] array for each field of `Prediction`, except that `set` is an [N, K] mask.

    Args:
        evidence: Must pass `validate_evidence`.
        logged_warnings: See `report_model_changes`.
    """
    evidence, is_unmatched = prepare_new_rows(state, evidence)
    if _should_simulate_votes(state, evidence):
        evidence = simulate_votes(evidence, state.inference_config)
    row_scores = score_rows(state, method, evidence, is_unmatched)
    sets, is_tied, full_set_reasons = _compute_conformal_sets(state, evidence, row_scores.scores)
    full_set_reasons[has_vote_deficit(state, evidence)] = (
        f"it has fewer than the {state.min_num_votes} votes of the calibration questions"
    )
    has_answer = row_scores.answers != NO_ANSWER
    is_answer = np.arange(sets.shape[1]) == row_scores.answers[:, None]
    is_full = (full_set_reasons != "") | ~has_answer
    sets = (sets | is_answer | is_full[:, None]) & evidence.mask

    abstention_reasons = np.full(len(evidence), "", object)
    if state.max_error is None:
        is_alternative = sets & ~is_answer
        abstention_reasons[is_alternative.any(1)] = _TIE_BREAK_REASON
        is_ambiguous = (is_alternative & (~is_tied | is_full[:, None])).any(1)
        abstention_reasons[is_ambiguous] = "several options are plausible"
    else:
        is_uncertain, reason = _apply_cutoff(state, row_scores)
        abstention_reasons[is_uncertain] = reason
    abstention_reasons[~has_answer], full_set_reasons[~has_answer] = "no reply named an option", ""
    if evidence.error_messages is not None:
        has_failed = ~has_answer & (evidence.error_messages != "")
        abstention_reasons[has_failed] = evidence.error_messages[has_failed]

    option_names = np.array([*state.inference_config.option_names[: sets.shape[1]], None], object)
    model_changes = report_model_changes(state.served_model, evidence, logged_warnings)
    return {
        "id": evidence.ids,
        "answer": option_names[row_scores.answers],  # `NO_ANSWER` selects the last element.
        "set": sets,
        "entropy": row_scores.entropies,
        "abstain": abstention_reasons != "",
        "reason": _join_reasons(abstention_reasons, full_set_reasons, model_changes),
    }


def make_empty_columns(num_options: int) -> dict[str, np.ndarray]:
    """Returns the result of `compute_prediction_columns` for zero rows."""
    return {
        "id": np.empty(0, object),
        "answer": np.empty(0, object),
        "set": np.empty((0, num_options), bool),
        "entropy": np.empty(0),
        "abstain": np.empty(0, bool),
        "reason": np.empty(0, object),
    }


def build_predictions(
    columns: Mapping[str, np.ndarray], option_names: Sequence[str]
) -> list[Prediction]:
    """Converts the result of `compute_prediction_columns` to one prediction for each row."""
    values = {name: column.tolist() for name, column in columns.items()}
    values["set"] = [list(itertools.compress(option_names, mask)) for mask in values["set"]]
    return list(map(Prediction, *values.values(), strict=True))


def report_model_changes(
    calibrated_model: str, evidence: Evidence, logged_warnings: set[str]
) -> np.ndarray:
    """Returns [N] messages, empty unless the row's served model is known and differs.

    A message that is not in `logged_warnings` is logged and added to it.
    """
    messages = np.full(len(evidence), "", object)
    served_models = evidence.served_models
    names = {evidence.served_model} if served_models is None else set(served_models)
    for name in names - {"", calibrated_model} if calibrated_model else ():
        text = f"the server now reports the model {name!r}, but {calibrated_model!r} was calibrated"
        messages[... if served_models is None else served_models == name] = text
        if text not in logged_warnings:
            logged_warnings.add(text)
            _LOG.warning("The guarantee may no longer hold: %s. Recalibrate.", text)
    return messages


def _should_simulate_votes(state: CalibrationState, evidence: Evidence) -> bool:
    if state.ignores_votes:
        return False
    if state.duplicate_policy is None or not state.inference_config.samples_from_logits:
        return needs_vote_sampling(evidence)
    # Existing votes may have been seeded by ids or by the other rows.
    return evidence.inference_config.samples_from_logits


def _apply_cutoff(state: CalibrationState, row_scores: RowScores) -> tuple[np.ndarray, str]:
    """Returns [N] bool: `max_error` requires an abstention; and the reason for those rows."""
    if state.uncertainty_cutoff is None:
        reason = f"no cutoff guarantees an error rate under {state.max_error:g}"
        return np.ones(len(row_scores.answers), bool), reason
    cutoff = np.round(state.uncertainty_cutoff, _CUTOFF_DECIMALS)
    reason = f"the entropy is above the cutoff of {cutoff:.3f}"
    if state.ignores_votes:
        reason = f"the margin between the top two logits is below the cutoff of {abs(cutoff):.3f}"
    return row_scores.uncertainty > cutoff, reason


def _join_reasons(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Joins the nonempty strings of each row of the [N] columns; None for a row without any."""
    joined = first.copy()
    for column in others:
        for row in np.flatnonzero(column != ""):
            joined[row] = f"{joined[row]}; {column[row]}" if joined[row] else column[row]
    joined[joined == ""] = None
    return joined


def _compute_conformal_sets(
    state: CalibrationState, evidence: Evidence, scores: Scores
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compares `scores` with the thresholds of each row's category.

    Returns:
        sets: [N, K] bool.
        is_tied: [N, K] bool: the score equals the threshold, so a tie-break decided membership.
        full_set_reasons: [N] strings: why a row has no finite threshold, and therefore a set of
            all options. Empty for the other rows.
    """
    sets, is_tied = np.ones(scores.values.shape, bool), np.zeros(scores.values.shape, bool)
    full_set_reasons = np.full(len(evidence), "", object)
    thresholds_by_key = {normalize_subject(name): value for name, value in state.thresholds.items()}
    groups = (
        evidence.group_rows_by_subject() if state.by_subject else {"": np.arange(len(evidence))}
    )
    for subject, rows in groups.items():
        thresholds = thresholds_by_key.get(normalize_subject(subject), ())
        if not thresholds:
            full_set_reasons[rows] = f"calibration had no question with the subject {subject!r}"
        elif all(threshold.score is None for threshold in thresholds):
            size = max(threshold.num_questions for threshold in thresholds)
            min_size = compute_min_calibration_size(state.alpha, state.delta)
            full_set_reasons[rows] = f"calibration had {size} of the {min_size} questions required"
        else:
            threshold_array = _stack_thresholds(state, thresholds, scores)
            sets[rows] = scores.take_rows(rows).is_at_most(threshold_array)
            has_tie_break = np.isfinite(threshold_array[1:]).any(0)
            is_tied[rows] = (scores.values[rows] == threshold_array[0]) & has_tie_break
    return sets, is_tied, full_set_reasons


def _stack_thresholds(
    state: CalibrationState, thresholds: tuple[Threshold, ...], scores: Scores
) -> np.ndarray:
    """Returns [1 + num_tie_breaks, K] thresholds, infinite for an option without one.

    Without `state.by_class`, the last axis has size 1.
    """
    num_options = scores.values.shape[1]
    stacked = np.full((1 + len(scores.tie_breaks), num_options), np.inf)
    for option, threshold in enumerate(thresholds[:num_options]):
        if threshold.score is not None:
            stacked[:, option] = threshold.score
    return stacked if state.by_class else stacked[:, :1]


def evaluate_predictions(
    state: CalibrationState, columns: Mapping[str, np.ndarray], answers: np.ndarray
) -> Evaluation:
    """Returns the coverage, set size and errors on the rows whose [N] `answers` are labeled."""
    rows = np.flatnonzero(answers != UNLABELED)
    num_covered = int(columns["set"][rows, answers[rows]].sum())
    low, high = compute_binomial_interval(num_covered, len(rows))
    answered_rows = rows[~columns["abstain"][rows]]
    answer_names = np.array(state.inference_config.option_names, object)[answers[answered_rows]]
    return Evaluation(
        questions=len(rows),
        coverage=num_covered / len(rows),
        coverage_low=low,
        coverage_high=high,
        target=1 - state.alpha,
        below_target=high < 1 - state.alpha,
        set_size=int(columns["set"][rows].sum()) / len(rows),
        answered=len(answered_rows),
        errors=int((columns["answer"][answered_rows] != answer_names).sum()),
    )
