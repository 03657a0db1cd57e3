"""Detects distribution drift, which invalidates the guarantee, from unlabeled predictions."""

import threading
from collections.abc import Iterable, Sequence

import numpy as np

from ucq_jax.records.cascade import CascadePrediction
from ucq_jax.records.prediction import NOT_ASKED, Prediction
from ucq_jax.stats.drift import Martingale

type Observation = Prediction | CascadePrediction


class Monitor:
    """Raises an alarm when new entropies are not exchangeable with those of calibration.

    The probability of a false alarm is at most 1 % over any number of updates. It is thread-safe.

    Args:
        entropy_histogram: The (entropy, count) pairs of the calibration questions.

    Attributes:
        num_predictions: The number of predictions passed to `update`, except for the rows that
            were not asked: calibration has no such rows.
        num_predictions_at_alarm: That number when the alarm was raised, or None without an alarm.
    """

    def __init__(
        self, entropy_histogram: Sequence[tuple[float, int]], seed: int | None = None
    ) -> None:
        self.num_predictions = 0
        self.num_predictions_at_alarm: int | None = None
        self._has_calibration_entropies = bool(entropy_histogram)
        self._martingale = Martingale(entropy_histogram, np.random.default_rng(seed))
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"Monitor({self.verdict!r})"

    @property
    def alarm(self) -> bool:
        """Whether drift was detected. It never resets: recalibrate, and create a new monitor."""
        return self.num_predictions_at_alarm is not None

    def update(self, predictions: Observation | Iterable[Observation]) -> bool:
        """Adds `predictions`, in the arrival order of their questions, and returns `alarm`."""
        items = predictions if isinstance(predictions, Iterable) else [predictions]
        return self.add_entropies((item.entropy, item.reason) for item in items)

    def add_entropies(self, rows: Iterable[tuple[float, str | None]]) -> bool:
        """Like `update`, for the (entropy, reason) of each prediction."""
        with self._lock:
            for entropy, reason in rows:
                if (reason or "").startswith(NOT_ASKED):
                    continue
                self.num_predictions += 1
                if not self.alarm:
                    self._martingale.add_observation(entropy)
                    if self._martingale.exceeds_threshold:
                        self.num_predictions_at_alarm = self.num_predictions
        return self.alarm

    @property
    def verdict(self) -> str:
        """A description of the current result of the drift test."""
        if self.alarm:
            direction = "higher" if self._martingale.indicates_increase else "lower"
            return (
                f"Drift alarm after {self.num_predictions_at_alarm:,} questions: the entropy "
                f"is {direction} than before. The guarantee may no longer hold. Recalibrate on "
                "recent questions."
            )
        if not self._has_calibration_entropies:
            return (
                "This predictor has no calibration entropies, so new questions were compared only "
                "with each other. Recalibrate to detect drift from the calibration set."
            )
        return f"No drift was found in the entropies of {self.num_predictions:,} questions."
