"""Builds a `Cascade` from two models' results on the same questions, which need no labels."""

import contextlib
import copy
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ucq_jax.decisions.abstention import DEFAULT_DELTA
from ucq_jax.decisions.escalation import select_escalation_threshold
from ucq_jax.decisions.pairing import match_fallback_rows
from ucq_jax.errors import InputError
from ucq_jax.pipeline.imported import select_evidence_rows
from ucq_jax.pipeline.resolve import ResolvedSettings, resolve_settings
from ucq_jax.prediction.calibrate import classify_inputs, open_calibration_evidence
from ucq_jax.prediction.cascade import Cascade, make_fallback_error
from ucq_jax.prediction.fit import build_uncalibrated_state
from ucq_jax.prediction.row_scores import NO_ANSWER, RowScores, score_rows
from ucq_jax.records import UNLABELED, Evidence, Question
from ucq_jax.records.calibration import CalibrationState
from ucq_jax.records.cascade import CascadeState
from ucq_jax.records.progress import ProgressCallback
from ucq_jax.scoring.apply import select_default_method
from ucq_jax.scoring.plausibility import validate_plausibility
from ucq_jax.settings import CalibrationSettings
from ucq_jax.stats.boundary import compute_min_sample_size
from ucq_jax.stats.drift import compute_entropy_histogram
from ucq_jax.storage.files import validate_output_path
from ucq_jax.tables.frames import DataFrame, is_dataframe

_LOG = logging.getLogger(__name__)
_DEFAULT_MAX_DISAGREEMENT = 0.05
_DEFAULTS = CalibrationSettings()
_PREDICTOR_SETTINGS = ("alpha", "method", "max_error", "by_subject", "by_class")
_LOCAL_SETTINGS = ("dtype", "scoring", "template")
_ENDPOINT_SETTINGS = (
    *("logprobs", "max_tokens", "request"),
    *("protocol", "constraint", "answer_pattern"),
)


def calibrate_cascade(
    primary: Evidence | Iterable[Question | str] | DataFrame | None = None,
    fallback: Evidence | DataFrame | str | None = None,
    max_disagreement: float | None = None,
    delta: float | None = None,
    *,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Cascade:
    """Returns a cascade whose answers differ from the fallback's on few questions.

    Args:
        primary: The small model's evidence, or the questions to run `models` and `fallback` on.
            Either may be a table. If None, `evidence` or `datasets` names the input file.
        fallback: The large model's evidence on the same questions, or its name. If None,
            `fallback_evidence` names its file.
        max_disagreement: The bound on the fraction of all new questions whose final answer differs
            from the fallback's. The default is 0.05.
        delta: The probability with which calibration may violate the bound. The default is 0.05.
        progress: Called as inference proceeds. The default shows a progress bar in a notebook.
        options: The flags of `ucq calibrate`. With `out`, the cascade is saved to that path and
            the models' results are cached in `{out}.work`, so a rerun repeats no inference.
    """
    has_fallback_input = isinstance(fallback, Evidence) or is_dataframe(fallback)
    primary_input: Any = primary
    fallback_input: Any = fallback if has_fallback_input else None
    options |= {"max_disagreement": max_disagreement, "delta": delta}
    # The settings describe a cascade only if they name a fallback.
    options["fallback"] = "evidence" if has_fallback_input else fallback
    settings = CalibrationSettings(**options)
    _validate_inputs(primary, has_fallback_input, settings)
    primary_resolved, fallback_resolved = _resolve_stages(settings)
    if settings.out:
        validate_output_path(Path(settings.out).expanduser(), primary_resolved.input_paths)
    if settings.models:  # Both models read the questions.
        primary_input = fallback_input = list(primary) if isinstance(primary, Iterator) else primary

    with contextlib.ExitStack() as stack:
        primary_evidence, primary_runner = stack.enter_context(
            open_calibration_evidence(primary_input, primary_resolved, progress)
        )
        try:
            fallback_evidence, fallback_runner = stack.enter_context(
                open_calibration_evidence(fallback_input, fallback_resolved, progress)
            )
        except InputError as error:
            raise make_fallback_error(error) from None
        rows = np.arange(len(primary_evidence))
        if not settings.models:  # Rows are matched before --limit and --subjects select them.
            selected = select_evidence_rows(
                primary_evidence, copy.replace(primary_resolved, settings=settings)
            )
            rows = np.flatnonzero(np.isin(primary_evidence.fingerprints, selected.fingerprints))
        matches = match_fallback_rows(primary_evidence, fallback_evidence, rows)
        state = fit_cascade_state(
            primary_evidence.take_rows(rows), fallback_evidence.take_rows(matches), settings
        )
        cascade = Cascade(state, primary_runner, fallback_runner)
        if settings.out:
            cascade.save(settings.out)
    return cascade


def fit_cascade_state(
    primary: Evidence, fallback: Evidence, settings: CalibrationSettings
) -> CascadeState:
    """Calibrates on two models' evidence, whose rows describe the same questions."""
    primary_labels, fallback_labels = (item.inference_config.labels for item in (primary, fallback))
    if primary_labels != fallback_labels:
        raise InputError(
            f"The primary's labels are {primary_labels!r:.200}, but the fallback's are "
            f"{fallback_labels!r:.200}. Both need the same labels in the same order: pass --labels."
        )
    primary_state, primary_scores = _build_stage(primary, settings)
    fallback_state, fallback_scores = _build_stage(fallback, settings)
    max_disagreement = settings.max_disagreement or _DEFAULT_MAX_DISAGREEMENT
    delta = settings.delta or DEFAULT_DELTA
    disagrees = primary_scores.answers != fallback_scores.answers
    threshold = select_escalation_threshold(
        primary_scores.uncertainty, disagrees, max_disagreement, delta
    )
    state = CascadeState(primary_state, fallback_state, max_disagreement, delta, threshold, ())
    answers = np.where(primary.answers == UNLABELED, fallback.answers, primary.answers)
    notes = _describe_cascade(state, primary_scores, fallback_scores.answers, answers)
    return copy.replace(state, notes=tuple(notes))


def _validate_inputs(
    primary: object, has_fallback_input: bool, settings: CalibrationSettings
) -> None:
    """Raises `InputError` unless the inputs are two evidence, or two models and their questions."""
    for name in _PREDICTOR_SETTINGS:
        if getattr(settings, name) != getattr(_DEFAULTS, name):
            raise InputError(
                f"--{name} applies to a predictor, not to a cascade, whose bound is "
                f"--max_disagreement. Remove --{name}."
            )
    if isinstance(primary, str | Path):
        raise InputError(
            f"primary={str(primary)!r} must be questions or evidence. "
            "Pass a path as datasets= or evidence=, and a model as models=."
        )
    num_inputs, has_evidence = classify_inputs(primary, settings)
    has_fallback_evidence = bool(settings.fallback_evidence) or has_fallback_input
    if (
        num_inputs != 1
        or not settings.is_cascade
        or has_evidence != has_fallback_evidence
        or len(settings.models) != (0 if has_evidence else 1)
    ):
        raise InputError(
            "A cascade needs either --evidence with --fallback_evidence, or one of --models and "
            "one of --datasets with --fallback."
        )


def _resolve_stages(settings: CalibrationSettings) -> tuple[ResolvedSettings, ResolvedSettings]:
    """Returns the settings of the primary and of the fallback, before either model is run."""
    if settings.models and settings.fallback:
        endpoint = settings.fallback_endpoint or settings.endpoint
        # The primary's key goes only to the primary's server.
        shared_key_env = settings.api_key_env if endpoint == settings.endpoint else None
        primary = _reset_flags_of_other_model(settings, endpoint)
        fallback = copy.replace(
            settings,
            models=(settings.fallback,),
            endpoint=endpoint,
            api_key_env=settings.fallback_api_key_env or shared_key_env,
        )
        fallback = _reset_flags_of_other_model(fallback, settings.endpoint)
    else:
        primary = copy.replace(settings, limit=None, subjects=())
        paths = [settings.fallback_evidence] if settings.fallback_evidence else []
        fallback = copy.replace(primary, evidence=tuple(paths))
    return _resolve_stage(primary, "primary"), _resolve_stage(fallback, "fallback")


def _reset_flags_of_other_model(
    settings: CalibrationSettings, other_endpoint: str | None
) -> CalibrationSettings:
    """If only one of the two models is served, resets the flags that apply only to the other."""
    if bool(settings.endpoint) == bool(other_endpoint):
        return settings
    names = _LOCAL_SETTINGS if settings.endpoint else _ENDPOINT_SETTINGS
    return copy.replace(settings, **{name: getattr(_DEFAULTS, name) for name in names})


def _resolve_stage(settings: CalibrationSettings, name: str) -> ResolvedSettings:
    work_directory = None
    if settings.out and settings.models:
        work_directory = Path(f"{settings.out}.work", name).expanduser()
    # Few-shot examples are drawn from the questions, and need their answers.
    requires_answers = bool(settings.models) and settings.shots > 0
    return copy.replace(
        resolve_settings(settings, work_directory), requires_answers=requires_answers
    )


def _build_stage(
    evidence: Evidence, settings: CalibrationSettings
) -> tuple[CalibrationState, RowScores]:
    """Returns how one model is run and scored, and its scores on the calibration questions."""
    if not settings.allow_implausible:
        validate_plausibility(evidence)
    method = select_default_method(evidence)
    state, evidence = build_uncalibrated_state(evidence, method, settings)
    scores = score_rows(state, method, evidence)
    return copy.replace(state, entropies=compute_entropy_histogram(scores.entropies)), scores


def _describe_cascade(
    state: CascadeState, primary: RowScores, fallback_answers: np.ndarray, answers: np.ndarray
) -> list[str]:
    """Returns notes on the guarantee, the calls avoided and, given any labels, the accuracy."""
    num_questions = len(answers)
    guarantee = (
        f"the final answers differ from the fallback's on at most {state.max_disagreement:g} of "
        f"all questions, with probability {1 - state.delta:.4g}"
    )
    if state.threshold == -np.inf:
        note = (
            f"Every question will be escalated. It takes at least "
            f"{compute_min_sample_size(state.max_disagreement, state.delta):,} questions, not "
            f"{num_questions:,}, to guarantee that {guarantee}. They need no labels."
        )
        _LOG.warning("%s", note)
        return [note]
    is_accepted = primary.uncertainty < state.threshold
    final_answers = np.where(is_accepted, primary.answers, fallback_answers)
    notes = [
        f"Calls to the fallback avoided: {is_accepted.mean():.0%} of {num_questions:,} calibration "
        f"questions. The models disagree on {(primary.answers != fallback_answers).mean():.1%} of "
        f"them, and the cascade on {(final_answers != fallback_answers).mean():.1%}.",
        f"On new questions, {guarantee}.",
    ]
    if num_without_answer := np.count_nonzero(fallback_answers == NO_ANSWER):
        notes.append(
            f"The fallback gave no answer to {num_without_answer:,} questions. "
            "Any answer of the primary to those counts as a disagreement."
        )
        _LOG.warning("%s", notes[-1])
    if (is_labeled := answers != UNLABELED).any():
        accuracies = [
            (column == answers)[is_labeled].mean()
            for column in (primary.answers, final_answers, fallback_answers)
        ]
        notes.append(
            "Accuracy on the {:,} labeled questions: primary {:.3f}, cascade {:.3f}, "
            "fallback {:.3f}.".format(is_labeled.sum(), *accuracies)
        )
    return notes
