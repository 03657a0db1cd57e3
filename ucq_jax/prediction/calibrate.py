"""Builds a `Predictor` from labeled questions or evidence."""

import contextlib
import copy
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ucq_jax.datasets.subsets import select_subset
from ucq_jax.errors import EndpointError, InputError
from ucq_jax.pipeline import collect, imported
from ucq_jax.pipeline.resolve import ResolvedSettings, resolve_settings
from ucq_jax.prediction.duplicates import build_calibration_requests, uses_server_sampling
from ucq_jax.prediction.fit import fit_calibration_state
from ucq_jax.prediction.inputs import replace_subjects, validate_answers, validate_questions
from ucq_jax.prediction.model_runner import ConnectionOptions, ModelRunner
from ucq_jax.prediction.predictor import Predictor
from ucq_jax.prediction.retry_cache import open_retry_cache
from ucq_jax.prediction.tables import read_calibration_table
from ucq_jax.progress import open_progress
from ucq_jax.records import Dataset, Evidence, InferenceConfig, Question, hash_json
from ucq_jax.records.progress import ProgressCallback
from ucq_jax.records.subjects import unify_subject_names
from ucq_jax.scoring.apply import resolve_methods, select_default_method, validate_methods
from ucq_jax.scoring.plausibility import validate_plausibility
from ucq_jax.settings import CalibrationSettings
from ucq_jax.storage.evidence import attach_labels
from ucq_jax.storage.files import lock_directory, validate_output_path
from ucq_jax.tables.frames import DataFrame, is_dataframe

_LOG = logging.getLogger(__name__)


def calibrate(
    labelled: Iterable[Question] | Evidence | DataFrame | None = None,
    *,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Predictor:
    """Returns a predictor calibrated on one model and one set of labeled questions.

    Args:
        labelled: Questions to run `models` on, or existing evidence. Either may be a pandas,
            Polars or Arrow table. If None, `datasets` or `evidence` names the input file.
        progress: Called as inference proceeds. The default shows a progress bar in a notebook.
        options: The flags of `launch.calibrate`. With `out`, the predictor is saved to that path
            and the model's results are cached in `{out}.work`, so a rerun repeats no inference.
    """
    settings = CalibrationSettings(**options)
    _validate_inputs(labelled, settings)
    output_path = Path(settings.out).expanduser() if settings.out else None
    work_directory = None
    if output_path and settings.models:
        work_directory = output_path.with_name(f"{output_path.name}.work")
    resolved = resolve_settings(settings, work_directory)
    if output_path:
        validate_output_path(output_path, resolved.input_paths)
    method = None if settings.method == "auto" else resolve_methods([settings.method])[0]
    if method:
        validate_methods([method], resolved.inference_configs.values())

    with open_calibration_evidence(labelled, resolved, progress) as (evidence, runner):
        if not settings.allow_implausible:
            validate_plausibility(evidence)
        method = method or select_default_method(evidence)
        state, warnings = fit_calibration_state(evidence, method, settings)
        predictor = Predictor(state, method, runner)
        if output_path:
            predictor.save(output_path)
    _log_warnings(warnings)
    return predictor


@contextlib.contextmanager
def open_calibration_evidence(
    labelled: Iterable[Question] | Evidence | DataFrame | None,
    resolved: ResolvedSettings,
    progress: ProgressCallback | None,
) -> Iterator[tuple[Evidence, ModelRunner]]:
    """Yields the selected rows' evidence and its model, and logs the notes of the evidence.

    The model's results remain cached if the body of the `with` statement raises.
    """
    settings = resolved.settings
    options = ConnectionOptions(
        settings.api_key_env, settings.concurrency, settings.request_timeout
    )
    if is_dataframe(labelled):
        labelled = read_calibration_table(labelled, resolved)
    elif isinstance(labelled, Evidence):
        _log_warnings(labelled.notes)
    if not settings.models:
        if isinstance(labelled, Evidence):
            evidence = _prepare_evidence(labelled, resolved)
        else:
            evidence = _load_evidence(resolved)
        _validate_served_models(evidence)
        yield evidence, ModelRunner(evidence.inference_config, options)
        return

    assert not isinstance(labelled, Evidence)
    [(model_name, config)] = resolved.inference_configs.items()
    dataset = _build_dataset(labelled, config, resolved)
    backend = collect.open_backend(config, *options)
    requests = build_calibration_requests(dataset.questions) if uses_server_sampling(config) else {}
    with contextlib.ExitStack() as stack:
        if resolved.output_directory:
            stack.enter_context(lock_directory(resolved.output_directory))
        if not resolved.cache_directory:
            key = hash_json([config.endpoint, config.model, config.prompt, config.labels])
            resolved = copy.replace(
                resolved, cache_directory=stack.enter_context(open_retry_cache(key))
            )
        with open_progress(progress) as report_progress:
            evidence = collect.collect_run_evidence(
                backend, dataset, model_name, resolved, report_progress, **requests
            )
        _log_warnings(note for note in evidence.notes if note not in dataset.notes)
        _validate_served_models(evidence)
        yield evidence, ModelRunner(evidence.inference_config, options, backend)


def classify_inputs(labelled: object, settings: CalibrationSettings) -> tuple[int, bool]:
    """Returns the number of inputs, and whether they are evidence rather than questions."""
    # Several evidence files, with or without the file of their questions, can form one run.
    num_inputs = (bool(settings.evidence) or len(settings.datasets)) + (labelled is not None)
    is_evidence_table = is_dataframe(labelled) and not settings.models
    return num_inputs, bool(settings.evidence) or isinstance(
        labelled, Evidence
    ) or is_evidence_table


def _validate_inputs(labelled: object, settings: CalibrationSettings) -> None:
    """Raises `InputError` unless there is one input, and a model exactly if it is not evidence."""
    if isinstance(labelled, str | Path):
        raise InputError(
            f"labelled={str(labelled)!r} is a path, but it must be questions or evidence. "
            "Pass a path as datasets= or evidence=."
        )
    if settings.is_cascade:
        raise InputError(
            "`fallback` and `fallback_evidence` define a cascade. Call calibrate_cascade."
        )
    num_inputs, has_evidence = classify_inputs(labelled, settings)
    if num_inputs != 1 or len(settings.models) != (0 if has_evidence else 1):
        raise InputError(
            "Specify one of --models with one of --datasets, or one --evidence file. "
            f"Got {len(settings.models)} model(s) and {num_inputs} input(s)."
        )


def _prepare_evidence(evidence: Evidence, resolved: ResolvedSettings) -> Evidence:
    """Applies the label, sampling and row selection settings to in-memory `evidence`."""
    evidence = attach_labels(evidence, resolved.labels, "The evidence")
    evidence = imported.apply_sampling_settings(evidence, resolved.settings, "the evidence")
    evidence = imported.select_evidence_rows(evidence, resolved)
    if resolved.requires_answers:
        validate_answers(evidence)
    return evidence


def _load_evidence(resolved: ResolvedSettings) -> Evidence:
    runs = imported.load_evidence_files(resolved)
    if len(runs) > 1:
        raise InputError(
            f"--evidence={','.join(resolved.settings.evidence)} contains {len(runs)} runs, by its "
            "files or its model and dataset columns, but a predictor is calibrated on one. "
            "Pass one --evidence file, with the rows of one run."
        )
    return imported.select_evidence_rows(runs[0], resolved)


def _build_dataset(
    questions: Iterable[Question] | None, config: InferenceConfig, resolved: ResolvedSettings
) -> Dataset:
    """Returns the selected subset of `questions`, or of `--datasets` if that is None."""
    if questions is None:
        return collect.load_datasets(resolved)[0]
    questions = validate_questions(questions, config, resolved.requires_answers)
    subjects = unify_subject_names([question.subject for question in questions])
    settings = resolved.settings
    dataset = select_subset(
        Dataset("questions", replace_subjects(questions, subjects)),
        settings.subjects,
        settings.limit,
        settings.shots,
        settings.seed,
        resolved.by_row_index,
    )
    _log_warnings(dataset.notes)
    return dataset


def _validate_served_models(evidence: Evidence) -> None:
    """Raises `EndpointError` if the server replaced its model while it answered the rows.

    A gateway that distributes requests over several models is a stationary mixture, to which the
    guarantee applies. Its model names alternate, whereas a replacement changes them about once.
    """
    if evidence.served_models is None:
        return
    names = evidence.served_models[evidence.served_models != ""]
    is_majority = names == evidence.served_model
    num_other = np.count_nonzero(~is_majority)
    expected_changes = 2 * num_other * is_majority.mean()  # For a random order of the rows.
    if np.count_nonzero(np.diff(is_majority)) < expected_changes / 2:
        raise EndpointError(
            f"The server changed its model during calibration: {len(names) - num_other:,} rows are "
            f"from {evidence.served_model!r}, and {num_other:,} from {names[~is_majority][0]!r}. "
            "Calibrate again with --models: the cached replies of the current model are reused."
        )


def _log_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        _LOG.warning("%s", message)
