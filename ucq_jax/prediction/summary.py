"""Summarizes a batch of predictions: set sizes, coverage on any labeled rows, and drift."""

import numpy as np

from ucq_jax.prediction.monitor import Monitor
from ucq_jax.prediction.predict import evaluate_predictions
from ucq_jax.prediction.table_output import PredictionColumns
from ucq_jax.records import UNLABELED
from ucq_jax.records.calibration import CalibrationState
from ucq_jax.stats.bounds import compute_binomial_interval

# The monitor compares each row with the calibration rows and all earlier new rows. Later rows of a
# shuffled batch are therefore compared mostly with the batch itself, and add little power.
_MAX_DRIFT_ROWS = 50_000


def summarize_predictions(
    state: CalibrationState, columns: PredictionColumns, answers: np.ndarray
) -> list[str]:
    """Returns the lines of the summary. `answers` has [N] option indices, or UNLABELED."""
    return [
        f"Sets: {len(answers):,}, of mean size {columns['set'].sum() / len(answers):.2f}. "
        f"Abstentions: {columns['abstain'].sum():,}.",
        *_summarize_coverage(state, columns, answers),
        _summarize_drift(state, columns),
    ]


def summarize_escalations(primary: CalibrationState, columns: PredictionColumns) -> list[str]:
    """Returns the lines of a cascade's summary."""
    num_rows, num_escalated = len(columns["id"]), int(columns["escalated"].sum())
    return [
        f"Escalated: {num_escalated:,} of {num_rows:,} questions. "
        f"Calls to the fallback avoided: {1 - num_escalated / max(num_rows, 1):.0%}.",
        _summarize_drift(primary, columns),
    ]


def _summarize_coverage(
    state: CalibrationState, columns: PredictionColumns, answers: np.ndarray
) -> list[str]:
    if (answers == UNLABELED).all():
        return []
    evaluation = evaluate_predictions(state, columns, answers)
    num_covered = round(evaluation.coverage * evaluation.questions)
    coverage = _format_proportion(num_covered, evaluation.questions)
    lines = [f"Coverage: {coverage}; the target is {evaluation.target:.4g}."]
    if evaluation.answered:
        error_rate = _format_proportion(evaluation.errors, evaluation.answered)
        lines.append(f"Error rate among answers: {error_rate}.")
    if evaluation.below_target:
        lines.append(
            "Coverage is below the target: the model or the questions have drifted, or a small "
            "calibration set gave a low threshold. Recalibrate with --delta."
        )
    return lines


def _summarize_drift(state: CalibrationState, columns: PredictionColumns) -> str:
    # The monitor would detect a file that is sorted by subject as drift, so shuffle the rows.
    rows = np.random.default_rng([state.seed, 1]).permutation(len(columns["id"]))[:_MAX_DRIFT_ROWS]
    entropies, reasons = columns["entropy"][rows].tolist(), columns["reason"][rows]
    monitor = Monitor(state.entropies, state.seed)
    monitor.add_entropies(zip(entropies, reasons, strict=True))
    return monitor.verdict


def _format_proportion(count: int, total: int) -> str:
    low, high = compute_binomial_interval(count, total)
    return f"{count / total:.3f} ({count:,} of {total:,}; 95 % interval {low:.3f} to {high:.3f})"
