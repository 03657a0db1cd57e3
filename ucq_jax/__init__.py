"""Conformal prediction sets for language models on multiple-choice questions."""

# Lazy imports keep `--help` and config files from loading JAX.
lazy from ucq_jax.errors import EndpointError, InputError
lazy from ucq_jax.experiment import run
lazy from ucq_jax.model.pretrained import load_model, save_model
lazy from ucq_jax.prediction.calibrate import calibrate
lazy from ucq_jax.prediction.cascade import Cascade
lazy from ucq_jax.prediction.cascade_calibration import calibrate_cascade
lazy from ucq_jax.prediction.predictor import Predictor
lazy from ucq_jax.readers.evidence import make_evidence
lazy from ucq_jax.readers.questions import read_questions
lazy from ucq_jax.records import Question
lazy from ucq_jax.settings import Settings
lazy from ucq_jax.stats.aps import aps, raps
lazy from ucq_jax.stats.comparison import compare
lazy from ucq_jax.stats.conformal import p_values, prediction_sets, threshold
lazy from ucq_jax.stats.exact import expected
lazy from ucq_jax.stats.metrics import auroc, entropy, risk_coverage
lazy from ucq_jax.stats.resampling.kernel import resample
lazy from ucq_jax.stats.resampling.replay import replay, split_masks
lazy from ucq_jax.stats.resampling.selection import resample_selection
lazy from ucq_jax.stats.sampling import sample_counts
lazy from ucq_jax.stats.simulation.simulate import simulate
lazy from ucq_jax.storage.evidence import read_evidence

__version__ = "0.4.0"

__all__ = [
    "Cascade",
    "EndpointError",
    "InputError",
    "Predictor",
    "Question",
    "Settings",
    "aps",
    "auroc",
    "calibrate",
    "calibrate_cascade",
    "compare",
    "entropy",
    "expected",
    "load_model",
    "make_evidence",
    "p_values",
    "prediction_sets",
    "raps",
    "read_evidence",
    "read_questions",
    "replay",
    "resample",
    "resample_selection",
    "risk_coverage",
    "run",
    "sample_counts",
    "save_model",
    "simulate",
    "split_masks",
    "threshold",
]
